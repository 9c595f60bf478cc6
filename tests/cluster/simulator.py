"""A user's simulator that goes wrong on request. Tests also copy this file into a job's folder."""

import os
import time
from pathlib import Path

import gymnasium
from gymnasium import spaces

LENGTH = 5


class Simulator(gymnasium.Env):
    """Pays 1 for repeating the cue, five times. So a whole episode has length 5, and at best 5.

    Each one that a worker seeds leaves a file `PID-SEED-NODE` in `folder`. One of them takes
    away a file named `exit`, `hang` or `slow` that appears there, and does as it says.
    """

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, folder, delay=0.0, raises=0.0):
        self.folder, self.delay, self.raises = Path(folder), delay, raises

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed:
            node = os.environ.get("TEST_NODE", "here")
            (self.folder / f"{os.getpid()}-{seed}-{node}").touch()
        self.time, self.cue = 0, int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        if self.np_random.random() < self.raises:
            raise KeyError("the simulator broke")
        if self.time == 2:
            if self._asked("exit"):
                os._exit(3)
            if self._asked("hang"):
                time.sleep(3600)
            if self._asked("slow"):
                self.delay = 10
        if self.delay:
            time.sleep(self.delay)
        reward, self.cue = float(action == self.cue), int(self.np_random.integers(2))
        self.time += 1
        return self.cue, reward, self.time == LENGTH, False, {}

    def _asked(self, name):
        try:
            (self.folder / name).unlink()
        except FileNotFoundError:
            return False
        return True
