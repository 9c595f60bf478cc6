"""A coach line sets a fare on each of the three days before a trip. docs/loop.md serves it."""

import gymnasium
import numpy as np
from gymnasium import spaces

DAYS, SEATS = 3, 12
FARES = 10, 20, 35
# The mean number of buyers in a day at each fare, for an ordinary trip and on a holiday.
BUYERS = (5.0, 1.2, 0.3), (9.0, 6.0, 4.0)


class Trip(gymnasium.Env):
    """The reward is the day's takings. An episode ends when the coach leaves or is full."""

    action_space = spaces.Discrete(len(FARES))
    observation_space = spaces.Dict(
        days=spaces.Discrete(DAYS + 1),
        seats=spaces.Box(0, SEATS, (1,)),
        holiday=spaces.Discrete(2),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.days, self.seats, self.holiday = DAYS, SEATS, int(self.np_random.integers(2))
        return self._observe(), {}

    def step(self, fare):
        sold = min(self.seats, int(self.np_random.poisson(BUYERS[self.holiday][fare])))
        self.days, self.seats = self.days - 1, self.seats - sold
        return self._observe(), FARES[fare] * sold, not (self.days and self.seats), False, {}

    def _observe(self):
        return {"days": self.days, "seats": np.float32([self.seats]), "holiday": self.holiday}


def last_minute_sale(obs):
    """The rule in use: the middle fare, and the lowest on the last day."""
    return 0 if obs["days"] == 1 else 1
