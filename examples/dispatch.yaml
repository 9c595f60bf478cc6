# rollick train examples/dispatch.yaml --out runs/dispatch
# rollick compare runs/dispatch examples/dispatch.py:apparent_cost --episodes 1000
algo: ppo
env: examples/dispatch.py:Dispatch
steps: 1000000
model:
  pick: jobs
  max_items: 20
