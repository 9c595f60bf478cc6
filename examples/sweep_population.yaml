# rollick sweep examples/sweep_population.yaml --out runs/population
algo: ppo
env: CartPole-v1
steps: 200000
seed: 0
eval: {every_steps: 10000, episodes: 10}
sweep:
  grid:
    lr: [1e-5]  # every member starts from a rate that is too low to solve the task in these steps
  random:
    lr: {log_uniform: [1e-5, 1e-2]}
  population: {size: 4, every_steps: 10000, resample: 0.5}
