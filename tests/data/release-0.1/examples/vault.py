"""A tiny task that needs pixels, memory, masks and a hybrid action, all at once.

    rollick train ppo examples/vault.py:Vault --set model.memory=gru --steps 200000

The first picture shows which of three vaults holds the prize, and the next two are dark. On the
third step the agent picks a door and sets a dial. Each vault has two doors, and only the mask
says which one is unlocked. The dial should match a number that is always in view.

The best return is 1. Without pixels or memory it is a third, without the mask a half, and with
the dial left alone three quarters.
"""

import gymnasium
import numpy as np
from gymnasium import spaces

VAULTS = 3
LENGTH = 3
SIDE = 12


class Vault(gymnasium.Env):
    def __init__(self, pixels=True, dial=True):
        self.pixels, self.dial = pixels, dial
        picture = spaces.Box(0, 255, (SIDE, SIDE, 1), np.uint8)
        number, doors = spaces.Box(-1, 1, (1,), np.float32), spaces.Discrete(2 * VAULTS)
        cue = picture if pixels else spaces.Discrete(VAULTS + 1)
        self.observation_space = spaces.Dict({"cue": cue, "combination": number})
        self.action_space = spaces.Dict({"door": doors, "dial": number}) if dial else doors

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.prize = int(self.np_random.integers(VAULTS))
        self.combination = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self._look()

    def step(self, action):
        door = action["door"] if self.dial else action
        if not self.unlocked[door]:
            raise ValueError(f"door {door} is locked")
        self.time += 1
        reward = 0.0
        if self.time == LENGTH and door // 2 == self.prize:
            miss = abs(action["dial"][0] - self.combination[0]) if self.dial else 0.0
            reward = 1 - float(miss) / 2
        obs, info = self._look()
        return obs, reward, self.time == LENGTH, False, info

    def _look(self):
        self.unlocked = np.arange(2 * VAULTS) % 2 == (self.np_random.random() < 0.5)
        cue = self.prize if self.time == 0 else VAULTS
        if self.pixels:
            picture, width = np.zeros((SIDE, SIDE, 1), np.uint8), SIDE // VAULTS
            picture[:, cue * width : (cue + 1) * width] = 255
            cue = picture
        return {"cue": cue, "combination": self.combination}, {"action_mask": self.unlocked}
