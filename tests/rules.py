"""Scripted policies and environments for the tests of serving."""

import gymnasium
import numpy as np
from gymnasium import spaces


def first_legal(obs, mask):
    return 0 if mask is None else int(mask.argmax())


def nothing(row):
    return "nothing"


def by_season(row):
    return {"order": {"summer": "box", "winter": "pallet"}.get(row["season"], "nothing")}


def sign(obs):
    return int(obs.sum() > 0)


def wrong(obs):
    return 1 // int(obs[0]) + 5


def of_nested(obs):
    """It works only on arrays, tuples and whole numbers as the environment gives them."""
    box, choice = obs["rest"]
    assert type(obs["rest"]) is tuple and isinstance(choice, np.integer) and box.shape == (2, 2)
    assert obs["picture"].dtype == np.uint8 and obs["picture"].shape == (12, 12, 3)
    return choice


def last_item(obs, mask):
    return len(obs) - 1 if obs[0, 0] > 0 else len(obs)


def seven(row):
    return {"price": row["cost"] + 7, "size": "big"}


def push(obs):
    return [0.1 if obs[0] > 0 else 99]


class Counting:
    def __init__(self):
        self.seen = -1

    def __call__(self, obs):
        self.seen += 1
        return self.seen % 3


class Three(gymnasium.Env):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {}


class Orders(gymnasium.Env):
    """The right answer needs an index, and all digits of an id and of a price."""

    observation_space = spaces.Dict(
        {
            "ids": spaces.Box(0, 2**62, (2,), np.int64),
            "open": spaces.Box(0, 1, (1,), bool),
            "price": spaces.Box(0, 1, (1,), np.float64),
        }
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        ids, is_open = self.np_random.integers(3, size=2), self.np_random.random(1) < 0.8
        self.obs = {"ids": ids, "open": is_open, "price": self.np_random.choice([0.1, 0.2], 1)}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == by_id(self.obs)), True, False, {}


def by_id(obs):
    if (~obs["open"] | (obs["price"] > np.array([0.1]))).any():
        return 0
    return [1, 2, 2][obs["ids"][0] % 3]


class Items(gymnasium.Env):
    """One of three rows is picked, or with the last action none."""

    observation_space, action_space = spaces.Box(-9, 9, (3, 2)), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(1, 2, (3, 2)).astype(np.float32), {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}
