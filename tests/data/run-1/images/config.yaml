# Rollick run folder, format 1
algo: ppo
env: tests.data.pictures:Pictures
env_args: {}
wrappers: []
callback: null
steps: 200
stop_return: null
seed: 0
workers: 0
max_workers: null
step_timeout_s: 300.0
wait_timeout_s: 900.0
address: null
envs_per_worker: 3
unroll: 8
vectorize: auto
device: auto
precision: auto
graphs: true
threads: null
model:
  hidden:
  - 8
  activation: tanh
  memory: none
  memory_size: 4
  image_layout: auto
  share: true
  encoder: null
  encoder_args: {}
  network: null
  network_args: {}
lr: 0.01
lr_final: 0.0
minibatch: 24
max_grad_norm: 0.5
normalize_observations: true
start_from: null
bc:
  demos: null
  sequence: 32
  weight: 1.0
  steps: null
  minibatch: 128
eval:
  every_steps: null
  episodes: 20
  longest: 100000
checkpoint_every_s: 60.0
checkpoint_every_steps: null
gamma: 0.99
reward_clip: null
self_play: false
self_play_pool: 12
self_play_every_steps: null
rewards:
  env:
    weight: 1.0
    gamma: null
batch: 24
epochs: 6
overlap: true
max_lag: 20
lam: 0.95
clip: 0.2
clip_final: 1.0
clip_each_part: false
value_clip: null
value_weight: 0.5
entropy_weight: 0.01
entropy_final: 0.0
std_start: 1.0
normalize_advantages: true
normalize_rewards: true
center_values: false
