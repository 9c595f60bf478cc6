algo: ppo
env: LunarLander-v3
steps: 1000000
gamma: 0.995
lam: 0.98
envs_per_worker: 16
unroll: 128
