algo: ppo
env: CartPole-v1
steps: 100000
