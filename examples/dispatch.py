"""One machine and 6 to 20 jobs. Each step picks the next job, and late ones cost their weight."""

import gymnasium
import numpy as np
from gymnasium import spaces

MOST_JOBS, FAMILIES, SETUP = 20, 3, 0.5


class Dispatch(gymnasium.Env):
    """A job is its duration, the time until it is due, its weight, the setup that it would need
    now, and its family, one-hot. Changing the family takes a setup.
    """

    observation_space = spaces.Dict(
        jobs=spaces.Sequence(spaces.Box(-np.inf, np.inf, (4 + FAMILIES,)), stack=True)
    )
    action_space = spaces.Discrete(MOST_JOBS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        count = rng.integers(6, MOST_JOBS + 1)
        self.jobs = np.zeros((count, 4 + FAMILIES), np.float32)
        self.jobs[:, 0] = rng.uniform(0.2, 1.8, count)
        self.jobs[:, 1] = rng.uniform(0.2, 1.0, count) * self.jobs[:, 0].sum()
        self.jobs[:, 2] = rng.uniform(0.5, 3.0, count)
        self.jobs[np.arange(count), 4 + rng.integers(FAMILIES, size=count)] = 1
        return self.observe()

    def step(self, action):
        """Lateness is charged as it grows, for every job that waits."""
        job, late = self.jobs[action].copy(), self.lateness()
        self.jobs[:, 1] -= job[0] + job[3]
        cost = self.lateness() - late
        self.jobs = np.delete(self.jobs, action, axis=0)
        self.jobs[:, 3] = SETUP * (1 - self.jobs[:, 4:] @ job[4:])
        obs, info = self.observe()
        return obs, -cost, not len(self.jobs), False, info

    def lateness(self):
        return float(np.maximum(-self.jobs[:, 1], 0) @ self.jobs[:, 2])

    def observe(self):
        return {"jobs": self.jobs}, {"action_mask": np.arange(MOST_JOBS) < len(self.jobs)}


def apparent_cost(obs, mask, look_ahead=2.0, setup_scale=1.0):
    """Apparent tardiness cost with setups (Lee, Bhaskaran and Pinedo 1997)."""
    duration, due, weight, setup = obs["jobs"][:, :4].T
    slack = np.maximum(due - duration, 0) / (look_ahead * duration.mean())
    return int((weight / duration * np.exp(-slack - setup / (setup_scale * SETUP))).argmax())
