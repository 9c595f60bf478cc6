"""How a worker explores, as a function of the global step."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from policies import action_selection
from policies.action_selection import Choice
from policies.policy import Output, Policy
from rollout.inference import Select


def ladder_places(rank: int, workers: int, envs: int) -> np.ndarray:
    """Where one worker's `envs` stand, from 0 to 1, among those of the `workers` that exist."""
    return (rank * envs + np.arange(envs)) / max(workers * envs - 1, 1)


@dataclass(frozen=True)
class Exploration:
    """`softmax` draws from the policy. `epsilon` is epsilon-greedy on a schedule, and `ladder`
    with a fixed epsilon for each environment. Every action is uniform until the
    global step reaches `warmup`. `greedy` does not explore.
    """

    exploration: Literal["softmax", "epsilon", "ladder", "greedy"] = "softmax"
    temperature: float = 1.0
    epsilon_start: float = 1.0
    epsilon_end: float = 0.05
    epsilon_steps: int = 1
    warmup: int = 0

    def epsilons(self, steps: int, places: np.ndarray) -> np.ndarray:
        """The epsilon of the environments at `places` on the ladder, from 0 to 1."""
        if self.exploration == "ladder":  # Horgan et al. 2018
            return 0.4 ** (1 + 7 * places)
        epsilon = np.interp(steps, [0, self.epsilon_steps], [self.epsilon_start, self.epsilon_end])
        return np.full(len(places), epsilon)

    def selector(self, steps: int, places: np.ndarray, noise: action_selection.Noise) -> Select:
        """For agents that live in the environments at `places [N]`."""
        if steps < self.warmup:
            return lambda _, output: action_selection.uniform(output, noise)
        if self.exploration == "greedy":
            return action_selection.greedy
        if self.exploration == "softmax":
            return lambda policy, output: action_selection.sample(
                policy, output, noise, self.temperature
            )
        epsilon = self.epsilons(steps, places).astype(np.float32)[:, None]

        def select(_: Policy, output: Output) -> Choice:
            return action_selection.epsilon_greedy(output, epsilon, noise)

        return select
