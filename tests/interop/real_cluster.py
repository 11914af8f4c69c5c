"""A cluster started by `prorata up`, in the shape that the tests' Mesos client expects."""

from prorata_cluster.scratch import ScratchCluster
from tests.ports import spare_port


class RealCluster(ScratchCluster):
    def __init__(self, settings):
        ports = {"http_port": spare_port(), "grpc_port": 0}
        super().__init__(ports | settings, nodes=2, resources="cpus:2;mem:4GiB;disk:4GiB")
        self.http_port = ports["http_port"]

    def token(self, principal):
        return self.endpoint(None if principal == "admin" else principal).token
