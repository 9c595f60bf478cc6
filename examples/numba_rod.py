"""One simulator in three forms: plain Python, its inner loop compiled, and all copies in one call.

It needs `numba`. `rollick check` gives the steps a second of each:

rollick check examples/numba_rod.py:Rod
rollick check examples/numba_rod.py:CompiledRod
rollick check examples/numba_rod.py:Rods --set envs_per_worker=64
rollick train ppo examples/numba_rod.py:Rods --steps 200000
"""

import gymnasium
import numba
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

CELLS, SUBSTEPS, LIMIT = 24, 40, 100
CONDUCTION, COOLING, HEATING, MELTING = 0.25, 0.001, 0.03, 1.0
TARGETS = 0.3, 0.6
SENSORS = slice(0, CELLS, 6)
OBSERVATIONS = spaces.Box(0, 2, (5,))  # four temperatures, and the target
ACTIONS = spaces.Box(0, 1, (1,))  # the heater's power


def advance(heat, power, target):
    """Heats one end of a rod, whose middle should be at `target`. It changes `heat` in place, and
    returns the reward and whether the rod has melted. numba compiles such loops as they are.
    """
    for _ in range(SUBSTEPS):
        inflow = HEATING * power
        for cell in range(CELLS):
            outflow = CONDUCTION * (heat[cell] - heat[cell + 1]) if cell + 1 < CELLS else 0.0
            heat[cell] += inflow - outflow - COOLING * heat[cell]
            inflow = outflow
    return 1 - abs(heat[CELLS // 2] - target) / target, heat[0] > MELTING


class Rod(gymnasium.Env):
    """Before: a Gymnasium environment that spends nearly all its time in `advance`."""

    observation_space, action_space = OBSERVATIONS, ACTIONS
    advance = staticmethod(advance)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.heat, self.target, self.steps = np.zeros(CELLS), self.np_random.uniform(*TARGETS), 0
        return self.observe(), {}

    def step(self, action):
        reward, melted = self.advance(self.heat, float(action[0]), self.target)
        self.steps += 1
        return self.observe(), reward, melted, self.steps == LIMIT, {}

    def observe(self):
        return np.append(self.heat[SENSORS], self.target).astype(np.float32)


compiled_advance = numba.njit(advance)


class CompiledRod(Rod):
    """The first change: the same function, compiled."""

    advance = staticmethod(compiled_advance)


@numba.njit
def advance_all(heat, power, target, playing, reward, melted):
    for copy in range(len(heat)):
        if playing[copy]:
            reward[copy], melted[copy] = compiled_advance(heat[copy], power[copy], target[copy])


class Rods(gymnasium.vector.VectorEnv):
    """The second change: each attribute has a row for each copy, so Python runs once for all.

    A copy that has ended is reset in the next step, which ignores its action and pays nothing.
    """

    single_observation_space, single_action_space = OBSERVATIONS, ACTIONS

    def __init__(self, num_envs):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.heat, self.steps = np.zeros((self.num_envs, CELLS)), np.zeros(self.num_envs, int)
        self.target = self.np_random.uniform(*TARGETS, self.num_envs)
        self.ended = np.zeros(self.num_envs, bool)
        return self.observe(), {}

    def step(self, actions):
        reward, melted = np.zeros(self.num_envs), np.zeros(self.num_envs, bool)
        advance_all(self.heat, actions[:, 0], self.target, ~self.ended, reward, melted)
        self.steps += 1
        if self.ended.any():
            self.heat[self.ended], self.steps[self.ended] = 0, 0
            self.target[self.ended] = self.np_random.uniform(*TARGETS, self.ended.sum())
        truncated = self.steps == LIMIT
        self.ended = melted | truncated
        return self.observe(), reward, melted, truncated, {}

    def observe(self):
        return np.column_stack([self.heat[:, SENSORS], self.target]).astype(np.float32)
