# Rollick run folder, format 1
algo: sac
env: tests.envs:Strict
env_args:
  action: box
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
  activation: relu
  memory: none
  memory_size: 8
  image_layout: auto
  share: true
  encoder: null
  encoder_args: {}
  network: null
  network_args: {}
lr: 0.001
lr_final: 0.1
minibatch: 24
max_grad_norm: 100.0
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
updates_per_step: 0.125
warmup: 20
replay_size: 200
save_replay: true
replay_on_device: false
n_step: 1
burn_in: 0
prioritized: false
priority_exponent: 0.6
priority_correction: 0.4
tau: 0.01
entropy_weight: 0.2
entropy_share: 0.3
