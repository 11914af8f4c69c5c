# Ray and prorata on machines of your own. Fill in the addresses and the user, and from this
# directory run:
#
#   ray get-auth-token --generate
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

# This checkout, with its prorata.yaml, and the token without which Ray does not start.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/prorata/source: .
rsync_exclude: ["**/.git", "**/.venv*", "**/.*_cache", "**/__pycache__"]

setup_commands:
  - python3 -m venv ~/prorata/venv
  - ~/prorata/venv/bin/pip install --quiet --constraint ~/prorata/source/constraints.txt ~/prorata/source
  # So that `ray attach`, `ray exec` and `ray down` find both programs.
  - grep -qs prorata/venv ~/.bashrc || echo 'export PATH=~/prorata/venv/bin:$PATH' >> ~/.bashrc

# Ray's default commands first stop every Ray process on the machine. These install a systemd unit
# and start it unless it is running, so launching again leaves tasks alone. The unit brings its
# machine back after a reboot, and gives tasks their cgroups.
head_start_ray_commands:
  - >-
    PATH=~/prorata/venv/bin:$PATH ~/prorata/source/systemd/start head
    PRORATA_CONFIG=$HOME/prorata/source/prorata.yaml
    "RAY_OPTIONS=--port=6379 --disable-usage-stats --autoscaling-config=$HOME/ray_bootstrap_config.yaml"
  # The unit runs `up` too. This waits for that, and applies what has changed since.
  - >-
    for _ in $(seq 100); do ~/prorata/venv/bin/prorata status > /dev/null 2>&1 && break; sleep 2; done;
    ~/prorata/venv/bin/prorata up --ray-address auto --bind 0.0.0.0
    --config ~/prorata/source/prorata.yaml

# A worker gets its agent when it has joined.
worker_start_ray_commands:
  - >-
    PATH=~/prorata/venv/bin:$PATH ~/prorata/source/systemd/start worker RAY_HEAD=$RAY_HEAD_IP:6379
