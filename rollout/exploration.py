"""How a worker explores, as a function of the global step."""

from functools import partial

import numpy as np

from policies import action_selection
from policies.action_selection import Noise
from policies.config import Exploration
from rollout.inference import Select


def ladder_places(rank: int, workers: int, envs: int) -> np.ndarray:
    """Where one worker's `envs` stand, from 0 to 1, among those of the `workers` that exist."""
    return (rank * envs + np.arange(envs)) / max(workers * envs - 1, 1)


def selector(
    exploration: Exploration, steps: int, places: np.ndarray, noise: Noise, with_log_prob: bool
) -> Select:
    """The action selection for agents in the environments at `places [N]` on the ladder."""
    if steps < exploration.warmup:
        return lambda _, output: action_selection.uniform(output, noise)
    if exploration.kind == "greedy":
        return action_selection.greedy
    if exploration.kind == "gaussian":
        return partial(action_selection.noisy, noise=noise, deviation=exploration.noise)
    if exploration.kind == "softmax":
        return partial(
            action_selection.sample,
            noise=noise,
            temperature=exploration.temperature,
            with_log_prob=with_log_prob,
        )
    epsilon = exploration.epsilons(steps, places).astype(np.float32)[:, None]
    return partial(action_selection.epsilon_greedy, epsilon=epsilon, noise=noise)
