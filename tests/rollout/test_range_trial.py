"""The trial that finds how far actions are worth exploring."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rollout.envs.pool import Pool
from rollout.envs.probe import probe
from rollout.range_trial import Player, find_range


class Tank(gymnasium.Env):
    """The action adds to a level, less `demand`. The level's square is the cost.

    It ignores what lies beyond `cut`, moves by at most `rate`, and fails beyond `breaks`.
    """

    def __init__(self, low, high, demand=0.0, cut=None, rate=None, breaks=np.inf, cost=True):
        self.action_space = spaces.Box(np.float32(low), np.float32(high))
        self.observation_space = spaces.Box(-np.inf, np.inf, self.action_space.shape)
        self.demand, self.cut, self.rate, self.breaks, self.cost = demand, cut, rate, breaks, cost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = self.np_random.uniform(-1, 1, self.action_space.shape), 0
        return np.float32(self.level), {}

    def step(self, action):
        assert self.action_space.contains(action) and np.abs(action).max() <= self.breaks
        flow = np.clip(action, *self.cut) if self.cut else action
        if self.rate:  # the action is where the level is to go
            flow = np.clip(action - self.level, -self.rate, self.rate)
        self.level, self.time = self.level + flow - self.demand, self.time + 1
        reward = -float(self.level @ self.level) * self.cost
        return np.float32(self.level), reward, self.time == 10, False, {}


class Switch(Tank):
    def step(self, action):
        return super().step(np.sign(action))


class OnlyCosts(Tank):
    """As in a sparse task, whose prize random play does not find."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, -float(action @ action), *rest


def trial(make, steps=2000, is_cap=False, seed=0):
    with Pool("tank", make, 1) as pool:
        player = Player(pool, probe("tank", make), seed)
        return find_range(player, steps, is_cap), player


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tank([-1], [1]),
        lambda: Tank([0], [4], demand=1),
        lambda: Tank([-np.inf], [np.inf]),
        lambda: Switch([-1], [1]),
        lambda: OnlyCosts([-1], [1]),
        lambda: Tank([-100], [100], rate=2, cost=False),
        lambda: gymnasium.make("Pendulum-v1"),
        lambda: gymnasium.make("MountainCarContinuous-v0"),
    ],
)
def test_right_bounds_stay(make):
    ends, player = trial(make)
    np.testing.assert_array_equal(ends, player.spec.range)
    assert player.steps <= 2000


@pytest.mark.parametrize("cut", [(-2, 2), (295, 302)])
def test_what_the_environment_cuts_off_is_left_out(cut):
    ends, _ = trial(lambda: Tank([-2000], [2000], cut=cut, cost=False))
    room = np.diff(cut)[0] / 2
    assert cut[0] - room < ends[0, 0] < cut[0] and cut[1] < ends[1, 0] < cut[1] + room


@pytest.mark.parametrize(
    ("low", "high", "demand", "more"),
    [
        (-1000, 1000, 0, {}),
        (-1000, 1000, 0, {"breaks": 20}),
        (0, 2000, 1, {}),
        (-2000, 0, -1, {}),
        (0, 2000, 1000, {}),
    ],
)
def test_what_ruins_the_return_is_left_out(low, high, demand, more):
    """The best actions lie within 1 of the demand."""
    (least, most), player = trial(lambda: Tank([low], [high], demand, **more))
    assert demand - 3 < least < demand - 0.2 and demand + 0.2 < most < demand + 3
    assert player.steps < 2200


def test_a_cap_is_twice_as_wide():
    free, cap = (trial(lambda: Tank([0], [2000], 1), is_cap=one)[0] for one in (False, True))
    np.testing.assert_allclose(cap, 2 * free)


def test_a_dimension_with_right_bounds_keeps_most_of_them():
    ends, _ = trial(lambda: Tank([-1000, -1], [1000, 1]), 4000)
    assert (ends[1] > 0.1).all() and (ends[1] < 3).all()


def test_too_few_steps_make_no_trial():
    assert trial(lambda: Tank([-1000], [1000]), 200)[1].steps == 0
