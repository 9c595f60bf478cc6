algo: ppo
env: Pendulum-v1
steps: 100000
gamma: 0.9
envs_per_worker: 16
lr: 0.002
