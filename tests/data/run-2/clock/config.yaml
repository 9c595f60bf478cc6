# Rollick run folder, format 2
algo: a2c
env: Pendulum-v1
env_args:
  max_episode_steps: 10
wrappers: []
callback: null
steps: 100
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
  - 16
  activation: tanh
  memory: none
  memory_size: 64
  image_layout: auto
  clock: true
  share: true
  encoder: null
  encoder_args: {}
  network: null
  network_args: {}
lr: 0.002
lr_final: 0.0
lr_schedule: cosine
losses:
- examples.own_loss:Habit
minibatch: 24
max_grad_norm: 0.5
normalize_observations: true
observation_statistics: update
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
normalize_rewards: true
self_play: false
self_play_pool: 12
self_play_every_steps: null
rewards:
  env:
    weight: 1.0
    gamma: null
batch: 24
epochs: 1
overlap: true
max_lag: 20
lam: 1.0
value_clip: null
value_weight: 0.5
std_start: 1.0
normalize_advantages: false
center_values: false
target_kl: null
clip: null
clip_final: 1.0
clip_each_part: false
entropy_weight: 0.01
entropy_final: 0.0
