algo: ppo
env: HalfCheetah-v5
steps: 1000000
gamma: 0.98
lam: 0.92
envs_per_worker: 16
unroll: 128
