"""What the tests of sweeps share. They copy this file, as a user's simulator."""

import json
import os
import time
from pathlib import Path

import gymnasium
from gymnasium import spaces

SETTINGS = """
algo: ppo
env: sim.py:Paid
envs_per_worker: 2
unroll: 16
minibatch: 32
epochs: 1
lr_schedule: constant
model.hidden: [4]
"""


class Paid(gymnasium.Env):
    """An episode is one step, and pays `pay`. It reads `pay.txt` to multiply that, if `reads`.

    A `pay` of -2 ends the process.
    """

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, pay=1.0, reads=False):
        self.pay, self.steps = pay * float(Path("pay.txt").read_text()) if reads else pay, 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.steps += 1
        if self.pay == -2 and self.steps > 10:
            os._exit(3)
        return 0, self.pay, True, False, {}


def trouble(line):
    """A callback that fails at one learning rate, and is slow at another while `slow` exists."""
    if line.get("lr") == 0.009:
        raise KeyError("the callback broke")
    if line.get("lr") == 0.002 and Path("slow").exists():
        time.sleep(1.5)


def prepare(folder, settings):
    """Writes `sim.py` and `sweep.yaml`, and returns the command's arguments but for `--out`."""
    folder.mkdir(exist_ok=True)
    (folder / "sim.py").write_text(Path(__file__).read_text())
    (folder / "sweep.yaml").write_text(SETTINGS + settings)
    return "sweep", "sweep.yaml"


def outcomes(out):
    """The trials, best first."""
    results = json.loads((out / "results.json").read_text())
    return [trial for candidate in results["candidates"] for trial in candidate["trials"]]
