# A GPU head for the learner and spot CPU machines for the workers, on AWS. From this folder:
#
#   ray up cluster.yaml
#   ray submit cluster.yaml examples/submit.py -- algo=appo env=CartPole-v1 max_workers=32 \
#     out=s3://my-bucket/night resume=true
#   ray down cluster.yaml
#
# docs/launching.md says what the tests prove of this file, and what only AWS itself can.
cluster_name: rollick
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: learner
available_node_types:
  learner:
    # It offers no CPU, which keeps workers off the learner's cores.
    resources: {CPU: 0, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      # AWS points this name at its newest Ubuntu 24.04 with NVIDIA's driver, in each region.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, DeleteOnTermination: true}}
  workers:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8}
    node_config:
      InstanceType: c7a.2xlarge
      ImageId: *image  # so they have the head's Python
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  ~/checkout: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

# Left out, these would default to a nightly Ray and a dashboard on every interface.
setup_commands:
  # A machine that has just booted may be updating itself, and then holds apt's locks.
  - sudo timeout --foreground 600 sh -c 'until apt-get update -qq &&
    DEBIAN_FRONTEND=noninteractive apt-get install -qqy gcc libc6-dev python3-dev python3-venv;
    do sleep 5; done'
  - python3 -m venv ~/rollick-venv
  - grep -q rollick-venv ~/.bashrc || echo 'PATH=~/rollick-venv/bin:$PATH' >>~/.bashrc
head_setup_commands:
  - cd ~/checkout && ~/rollick-venv/bin/pip install --constraint constraints.txt
    '.[cluster,storage]'
worker_setup_commands:
  - cd ~/checkout && ~/rollick-venv/bin/pip install --constraint constraints.txt
    --extra-index-url https://download.pytorch.org/whl/cpu '.[cluster]'

# `ray start` fails if its agents take over 15 seconds to load, so it gets three attempts.
head_start_ray_commands:
  - ray stop
  - python ~/checkout/examples/prepare_head.py ~/ray_bootstrap_config.yaml
  - ulimit -n hard; for attempt in 1 2 3; do
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
    && exit; ray stop; done; exit 1
worker_start_ray_commands:
  - ray stop
  - ulimit -n hard; for attempt in 1 2 3; do
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
    && exit; ray stop; done; exit 1
