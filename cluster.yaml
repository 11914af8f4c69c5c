# Ray and prorata on machines of your own. Fill in the addresses and the user, and from this
# directory run:
#
#   RAY_UP_enable_autoscaler_v2=0 ray up cluster.yaml
#
# (With this provider, the newer autoscaler leaves one worker out.) Each machine needs SSH, rsync
# and Python 3.11 or newer. For a cloud, take `provider`, `auth` and the node types from Ray's
# example for it, and keep the rest. This is Ray's file: prorata's settings are in prorata.yaml.
cluster_name: prorata

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [FIRST_WORKER_ADDRESS, SECOND_WORKER_ADDRESS]

auth:
  ssh_user: ubuntu
  # ssh_private_key: ~/.ssh/id_ed25519

# This checkout, with its prorata.yaml.
file_mounts:
  ~/prorata/source: .
rsync_exclude: ["**/.git", "**/.venv*", "**/.*_cache", "**/__pycache__"]

setup_commands:
  - python3 -m venv ~/prorata/venv
  - ~/prorata/venv/bin/pip install --quiet --constraint ~/prorata/source/constraints.txt ~/prorata/source
  # So that `ray attach`, `ray exec` and `ray down` find both programs.
  - grep -qs prorata/venv ~/.bashrc || echo 'export PATH=~/prorata/venv/bin:$PATH' >> ~/.bashrc

# Ray's default commands first stop every Ray process on the machine. These start only what is not
# running, so launching again applies changed roles and leaves tasks alone.
# Workers get normal priority because the master and the agents are workers.
head_start_ray_commands:
  - >-
    (: < /dev/tcp/127.0.0.1/6379) 2> /dev/null || RAY_worker_niceness=0
    ~/prorata/venv/bin/ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - >-
    ~/prorata/venv/bin/prorata up --ray-address auto --bind 0.0.0.0
    --config ~/prorata/source/prorata.yaml

# The node holds the lock for as long as it runs. Its agent starts by itself.
worker_start_ray_commands:
  - >-
    RAY_worker_niceness=0 setsid --fork flock --nonblock ~/prorata/ray.lock
    ~/prorata/venv/bin/ray start --address=$RAY_HEAD_IP:6379 --block
    < /dev/null >> ~/prorata/ray.log 2>&1
