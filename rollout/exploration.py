"""How a worker explores, as a function of the global step."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from policies import selectors
from policies.policy import Output, Policy
from policies.selectors import Choice
from rollout.actor import Select


@dataclass(frozen=True)
class Exploration:
    """`softmax` draws from the policy. `epsilon` is epsilon-greedy on a schedule, and `ladder`
    with a fixed epsilon for each of `all_envs` environments. Every action is uniform until the
    global step reaches `warmup`. `greedy` does not explore.
    """

    exploration: Literal["softmax", "epsilon", "ladder", "greedy"] = "softmax"
    temperature: float = 1.0
    epsilon_start: float = 1.0
    epsilon_end: float = 0.05
    epsilon_steps: int = 1
    warmup: int = 0
    all_envs: int = 1

    def epsilons(self, steps: int, slots: np.ndarray) -> np.ndarray:
        """The epsilon of the environments at `slots` among all of the run's."""
        if self.exploration == "ladder":  # Horgan et al. 2018
            return 0.4 ** (1 + 7 * slots / max(self.all_envs - 1, 1))
        epsilon = np.interp(steps, [0, self.epsilon_steps], [self.epsilon_start, self.epsilon_end])
        return np.full(len(slots), epsilon)

    def selector(self, steps: int, slots: np.ndarray, noise: selectors.Noise) -> Select:
        """For agents that live in the environments at `slots [N]`."""
        if steps < self.warmup:
            return lambda _, output: selectors.uniform(output, noise)
        if self.exploration == "greedy":
            return selectors.greedy
        if self.exploration == "softmax":
            return lambda policy, output: selectors.sample(policy, output, noise, self.temperature)
        epsilon = self.epsilons(steps, slots).astype(np.float32)[:, None]

        def select(_: Policy, output: Output) -> Choice:
            return selectors.epsilon_greedy(output, epsilon, noise)

        return select
