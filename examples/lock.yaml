algo: ppo
env: examples/lock.py:Lock
steps: 200_000
curriculum:
  - {env_args: {dials: 3}, until: {return_mean: 0.7}}
  - {env_args: {dials: 6}, until: {return_mean: 0.7}}
  - {env_args: {dials: 9}, until: {return_mean: 0.7}}
  - {env_args: {dials: 12}}
