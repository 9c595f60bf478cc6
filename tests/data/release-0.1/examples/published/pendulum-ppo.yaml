algo: ppo
env: Pendulum-v1
steps: 100000
gamma: 0.95
envs_per_worker: 16
minibatch: 128
entropy_weight: 0.01
