algo: dqn
env: minatar.gym:BaseEnv
env_args: {game: breakout, use_minimal_action_set: true}
steps: 1000000
