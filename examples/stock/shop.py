"""A shop orders one fresh product each evening. docs/tutorial.md trains it."""

import csv
import datetime
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

PRICE, COST = 2.0, 1.0
SPOILS = 0.5  # of what is left each night
CRATE, MOST_CRATES = 3, 15
DAYS, WEEK = 28, 7
# The order-up-to level with the highest profit in the year of training.
LEVEL = 11


class Shop(gymnasium.Env):
    """An episode is four weeks from a random day of `years`. The reward is the day's profit."""

    action_space = spaces.Discrete(MOST_CRATES + 1)
    observation_space = spaces.Dict(
        stock=spaces.Box(0, np.inf, (1,)),
        recent_demand=spaces.Box(0, np.inf, (1,)),
        weekday=spaces.Discrete(WEEK),
        promotion=spaces.Discrete(2),
    )

    def __init__(self, years=(2021,)):
        with Path(__file__).with_name("demand.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if int(row["date"][:4]) in years]
        self.weekday = [datetime.date.fromisoformat(row["date"]).weekday() for row in rows]
        self.promotion = [int(row["promotion"]) for row in rows]
        self.demand = [int(row["demand"]) for row in rows]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = int(self.np_random.integers(WEEK, len(self.demand) - DAYS))
        self.last_day, self.stock, self.missed = self.day + DAYS, 0, 0
        return self._observe(), {}

    def step(self, crates):
        self.stock += CRATE * crates
        sold = min(self.stock, self.demand[self.day])
        self.missed += self.demand[self.day] - sold
        self.stock = int((self.stock - sold) * (1 - SPOILS))
        self.day += 1
        profit = PRICE * sold - COST * CRATE * crates
        return self._observe(), profit, False, self.day == self.last_day, {"missed": self.missed}

    def _observe(self):
        """Tomorrow's weekday and promotion are known. Its demand is not."""
        return {
            "stock": np.float32([self.stock]),
            "recent_demand": np.float32([sum(self.demand[self.day - WEEK : self.day]) / WEEK]),
            "weekday": self.weekday[self.day],
            "promotion": self.promotion[self.day],
        }


def order_up_to(obs, mask):
    """The usual rule: fill the shelf to a fixed level, and to twice that for a promotion."""
    missing = LEVEL * (1 + obs["promotion"]) - obs["stock"][0]
    return int(np.clip(round(missing / CRATE), 0, MOST_CRATES))
