algo: ppo
env: Acrobot-v1
steps: 1000000
epochs: 4
minibatch: 512
