algo: ppo
env: Hopper-v5
steps: 1000000
envs_per_worker: 16
unroll: 128
