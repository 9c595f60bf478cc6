# rollick train examples/tours.yaml --out runs/tours
# rollick compare runs/tours examples/tours.py:nearest_neighbour --set env_args.points=30
algo: ppo
env: examples/tours.py:Tours
steps: 1000000
model:
  sets: {points: unvisited}
  pick: points
