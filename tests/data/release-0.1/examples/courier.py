"""A simulator of your own, with a mask, a time limit, a success flag and a picture.

    rollick check examples/courier.py:Courier
    rollick train ppo examples/courier.py:Courier --steps 100000 --out runs/courier
    rollick watch runs/courier --episodes 8 --out courier.gif

A courier fetches a parcel and takes it to a house. The mask forbids walking off the map.
"""

import gymnasium
import numpy as np
from gymnasium import spaces

MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])
GROUND, HOUSE, PARCEL, COURIER = (240, 238, 230), (70, 160, 110), (235, 165, 50), (60, 90, 190)
CELL = 32


class Courier(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, size=7, render_mode=None):
        self.size, self.render_mode = size, render_mode
        offset = spaces.Box(-size, size, (2,), np.float32)
        self.observation_space = spaces.Dict(parcel=offset, house=offset, laden=spaces.Discrete(2))
        self.action_space = spaces.Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cells = self.np_random.choice(self.size**2, 3, replace=False)
        self.courier, self.parcel, self.house = np.transpose(np.divmod(cells, self.size))
        self.time, self.laden = 0, False
        return self._look(success=False)

    def step(self, action):
        self.time += 1
        self.courier = self.courier + MOVES[action]
        fetched = not self.laden and np.array_equal(self.courier, self.parcel)
        self.laden = self.laden or fetched
        self.parcel = self.courier if self.laden else self.parcel
        success = np.array_equal(self.parcel, self.house)
        obs, info = self._look(success)
        return obs, 0.5 * (fetched + success) - 0.01, success, self.time == 8 * self.size, info

    def _look(self, success):
        obs = {"parcel": self.parcel - self.courier, "house": self.house - self.courier}
        obs = {name: x.astype(np.float32) for name, x in obs.items()} | {"laden": int(self.laden)}
        ahead = self.courier + MOVES
        return obs, {"action_mask": ((ahead >= 0) & (ahead < self.size)).all(1), "success": success}

    def render(self):
        picture = np.full((self.size, CELL, self.size, CELL, 3), GROUND, np.uint8)
        picture[:, 0] = picture[:, :, :, 0] = 255
        things = (self.house, HOUSE, 1), (self.courier, COURIER, 5), (self.parcel, PARCEL, 10)
        for (row, column), colour, margin in things:
            picture[row, margin:-margin, column, margin:-margin] = colour
        return picture.reshape(self.size * CELL, self.size * CELL, 3)
