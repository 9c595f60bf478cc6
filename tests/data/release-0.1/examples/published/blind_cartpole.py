"""CartPole without its two velocities, so that only a policy with memory can balance it."""

import gymnasium
import numpy as np


def make():
    env = gymnasium.make("CartPole-v1", disable_env_checker=True)
    space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[::2], space)
