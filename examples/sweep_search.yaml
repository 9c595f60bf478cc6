# rollick sweep examples/sweep_search.yaml --out runs/search
algo: ppo
env: CartPole-v1
steps: 120000
seed: 0
lr: 1e-5  # too low to solve the task in these steps; the sweep replaces it
eval: {every_steps: 15000, episodes: 10}
sweep:
  random:
    lr: {log_uniform: [1e-5, 1e-2]}
  samples: 8
  early_stopping: true
