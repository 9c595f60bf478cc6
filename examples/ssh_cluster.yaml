# Your own machines, over SSH. Each needs rsync and Python 3.11 or later, in the same version.
# With a C compiler and Python's headers, it also gets the compiled back end.
# Put in their addresses and your login. Then, from the top of the checkout:
#
#   ray up examples/ssh_cluster.yaml
#   ray submit examples/ssh_cluster.yaml examples/submit.py -- algo=ppo env=CartPole-v1 workers=8
#   ray down examples/ssh_cluster.yaml
cluster_name: rollick-ssh
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: me
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  ~/checkout: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - python3 -m venv ~/rollick-venv
  - grep -q rollick-venv ~/.bashrc || echo 'PATH=~/rollick-venv/bin:$PATH' >>~/.bashrc
  - cd ~/checkout && ~/rollick-venv/bin/pip install --constraint constraints.txt
    '.[cluster,storage]'

# SSH_CONNECTION's third word is the address at which a machine was reached.
# `ray start` fails if its agents take over 15 seconds to load, so it gets three attempts.
head_start_ray_commands:
  - ray stop
  - python ~/checkout/examples/prepare_head.py ~/ray_bootstrap_config.yaml
  - for attempt in 1 2 3; do
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
    --autoscaling-config=~/ray_bootstrap_config.yaml
    && exit; ray stop; done; exit 1
worker_start_ray_commands:
  - ray stop
  - for attempt in 1 2 3; do
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
    --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
    && exit; ray stop; done; exit 1
