algo: dqn
env: CartPole-v1
steps: 50000
lr_final: 0
