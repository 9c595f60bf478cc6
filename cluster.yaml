# A GPU head for the learner and spot CPU machines for the workers, on AWS. From this folder:
#
#   ray up cluster.yaml
#   ray submit cluster.yaml examples/submit.py -- algo=appo env=CartPole-v1 max_workers=32
#   ray down cluster.yaml
#
# Ray's validator accepts this file, but it has not been launched on a cloud. See docs/cluster.md.
cluster_name: rollick
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  head_image: rayproject/ray:2.61.0-py311-gpu
  worker_image: rayproject/ray:2.61.0-py311-cpu
  container_name: rollick

head_node_type: learner
available_node_types:
  learner:
    # It offers no CPU, which keeps workers off the learner's cores.
    resources: {CPU: 0, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  workers:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8}
    node_config:
      InstanceType: c7a.2xlarge
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  ~/checkout: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

# Left out, these would default to a nightly Ray and a dashboard on every interface.
setup_commands: []
head_setup_commands:
  - cd ~/checkout && pip install --constraint constraints.txt '.[cluster]' boto3
worker_setup_commands:
  - cd ~/checkout && pip install --constraint constraints.txt
    --extra-index-url https://download.pytorch.org/whl/cpu '.[cluster]'
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
