# Rollick run folder, format 2
algo: dqn
env: tests.data.walk:Walk
env_args:
  goal:
    $tuple:
    - 2
    - 0
  rules:
    $class: tests.data.walk:Rules
    ground:
      $name: tests.data.walk:Ground.ICY
    longest: 6
  costs:
    $array:
    - 0.10000000149011612
    - 0.20000000298023224
    dtype: float32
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
  memory_size: 64
  image_layout: auto
  clock: false
  share: true
  encoder: /no/such/folder/encoder.py:Encoder
  encoder_args:
    sizes:
      $tuple:
      - 8
  network: null
  network_args: {}
lr: 0.001
lr_final: 0.1
lr_schedule: linear
losses: []
minibatch: 24
max_grad_norm: 10.0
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
updates_per_step: 0.125
warmup: 20
replay_size: 200
save_replay: true
replay_on_device: false
n_step: 3
burn_in: 0
prioritized: true
priority_exponent: 0.6
priority_correction: 0.4
double: true
dueling: true
huber: false
lam: null
target_every: 200
exploration: epsilon
epsilon_start: 1.0
epsilon_end: 0.05
epsilon_steps: 10
temperature: 1.0
