# rollick train examples/cartpole.yaml
algo: ppo
env: CartPole-v1
steps: 500000
stop_return: 475
