# rollick train examples/mountaincar.yaml
#
# Every step costs 1 until the car first reaches the flag, which random play never does. Values
# start at 0 and fall wherever the car has been, so the greedy policy itself seeks out new places.
algo: dqn
env: MountainCar-v0
steps: 300000
gamma: 0.98
n_step: 5
lr: 0.002
epsilon_steps: 10000
epsilon_end: 0.02
target_every: 100
