algo: ppo
env: examples/stock/shop.py:Shop
env_args: {years: [2021]}
env_files: [examples/stock/demand.csv]
steps: 200_000
gamma: 0.8
eval:
  env_args: {years: [2022]}
  every_steps: 20_000
  episodes: 50
