# prorata on KubeRay. docs/ray.md says how to use it. It has not been run on Kubernetes.
# Replace IMAGE by an image of Ray in which prorata is installed.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: prorata-home
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: prorata-settings
data:
  prorata.yaml: |
    bind: 0.0.0.0
    # The head's service, whose name outlasts the head's pod.
    advertise: prorata-head-svc
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: prorata
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  # Without stored state, every worker's pod would end with the head's, and its tasks too.
  gcsFaultToleranceOptions:
    backend: rocksdb
    storage: {size: 1Gi}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 60

  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      labels: prorata.io/node=head
    template:
      spec:
        # Otherwise each new pod would open the tokens in the home to the group.
        securityContext: {fsGroup: 100, fsGroupChangePolicy: OnRootMismatch}
        containers:
          - name: ray-head
            image: IMAGE
            env:
              - {name: PRORATA_HOME, value: /prorata/home}
              - {name: RAY_worker_niceness, value: "0"}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: prorata-http, containerPort: 5050}
              - {name: prorata-grpc, containerPort: 5052}
            # Each new head starts the master again from the volume, and adopts what is running.
            # It runs in the background, because the hook starts before Ray does, and holds up the pod.
            lifecycle:
              postStart:
                exec:
                  command:
                    - bash
                    - -lc
                    - >-
                      (until prorata up --ray-address auto --config /etc/prorata/prorata.yaml;
                      do sleep 5; done) < /dev/null > /prorata/up.log 2>&1 &
            resources:
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts:
              - {name: home, mountPath: /prorata}
              - {name: settings, mountPath: /etc/prorata}
        volumes:
          - name: home
            persistentVolumeClaim: {claimName: prorata-home}
          - name: settings
            configMap: {name: prorata-settings}

  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 10
      rayStartParams: {}
      template:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          securityContext: {fsGroup: 100}
          containers:
            - name: ray-worker
              image: IMAGE
              env:
                - {name: RAY_worker_niceness, value: "0"}
                - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "3600"}
                # Otherwise the agent would offer the whole disk of the pod's machine.
                - name: PRORATA_DISK_LIMIT
                  valueFrom:
                    resourceFieldRef: {resource: limits.ephemeral-storage}
              resources:
                limits: {cpu: "8", memory: 32Gi, ephemeral-storage: 100Gi}
              # Agents work under the head's PRORATA_HOME.
              volumeMounts:
                - {name: work, mountPath: /prorata}
          volumes:
            - name: work
              emptyDir: {}
