# rollick train examples/mountaincar.yaml
#
# Every step costs 1 until the car first reaches the flag, which random play never does. The RND
# stream pays for reaching new places.
algo: dqn
env: MountainCar-v0
steps: 300000
gamma: 0.98
n_step: 5
lr: 0.002
epsilon_steps: 10000
epsilon_end: 0.02
target_every: 100
rewards.rnd.weight: 0.3
