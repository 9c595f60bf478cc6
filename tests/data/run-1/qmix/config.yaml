# Rollick run folder, format 1
algo: qmix
env: examples.two_step:TwoStep
env_args: {}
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
threads: null
model:
  hidden:
  - 16
  activation: relu
  memory: gru
  memory_size: 8
  image_layout: auto
  share: true
lr: 0.001
lr_final: 0.1
minibatch: 24
max_grad_norm: 10.0
normalize_observations: true
start_from: null
bc:
  demos: null
  sequence: 32
  weight: 1.0
  steps: null
  minibatch: 128
checkpoint_every_s: 60.0
checkpoint_every_steps: null
gamma: 0.99
reward_clip: null
rewards:
  env:
    weight: 1.0
    gamma: null
updates_per_step: 0.125
warmup: 20
replay_size: 200
save_replay: false
n_step: 3
burn_in: 0
prioritized: false
priority_exponent: 0.6
priority_correction: 0.4
double: true
dueling: true
huber: false
lam: null
target_every: 50
exploration: epsilon
epsilon_start: 1.0
epsilon_end: 0.05
epsilon_steps: 10
temperature: 1.0
