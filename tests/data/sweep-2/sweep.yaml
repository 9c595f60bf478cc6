algo: ppo
env: examples/stock/shop.py:Shop
env_args: {years: [2021]}
env_files: [examples/stock/demand.csv]
eval:
  env_args: {years: [2022]}
  every_steps: 20_000
  episodes: 50
sweep:
  seeds: [0, 1]
  grid: {gamma: [0.8, 0.99]}
