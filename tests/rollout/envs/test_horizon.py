"""A time limit that is reported as `terminated` is named, unless the time can be seen."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.classic.tictactoe.tictactoe import raw_env as tictactoe

from rollick.loading.environments import find_env
from rollick.tools.check import EnvCheck
from tests.helpers import parts, train

CLOCKS = {
    "none": lambda time: [],
    "count": lambda time: [time],
    "remaining": lambda time: [1 - time / 30],
    "circle": lambda time: [np.sin(time / 3), np.cos(time / 3)],
}


class Walk(gymnasium.Env):
    """A random walk of 30 steps, which at each step ends early with the chance `early`."""

    action_space = spaces.Discrete(2)

    def __init__(self, clock="none", ending="terminated", early=0.0):
        self.clock, self.ending, self.early = CLOCKS[clock], ending, early
        self.observation_space = spaces.Box(-np.inf, np.inf, (2 + len(self.clock(0)),))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.place = 0, self.np_random.normal(size=2)
        return [*self.place, *self.clock(0)], {}

    def step(self, action):
        self.time, self.place = self.time + 1, self.place + self.np_random.normal(size=2)
        fell, late = self.np_random.random() < self.early, self.time == 30
        flags = fell or (late and self.ending != "truncated"), late and self.ending != "terminated"
        return [*self.place, *self.clock(self.time)], 0.0, *flags, {}


def notices(env, **settings):
    worker, learner = parts("ppo", env, envs_per_worker=12, unroll=100, **settings)
    receipts = [worker.collect(learner.weights())[1] for _ in range(2)]
    return [message for rollout_stats in receipts for _, message in rollout_stats.notices]


@pytest.mark.parametrize("env", [Walk, partial(Walk, ending="both"), partial(Walk, early=0.02)])
def test_a_hidden_horizon_is_named_once_with_both_fixes(env):
    (said,) = notices(env)
    assert "ends with `terminated` at step 30" in said
    assert "`truncated`" in said and "`model.clock: true`" in said


@pytest.mark.parametrize(
    "env",
    [
        *(partial(Walk, clock) for clock in ("count", "remaining", "circle")),
        partial(Walk, ending="truncated"),
        "CartPole-v1",
        tictactoe,
    ],
)
def test_there_is_no_false_alarm(env):
    assert not notices(env)


def test_model_clock_ends_the_warning():
    assert not notices(Walk, model__clock=True)


def test_check_and_the_training_log_name_it(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("rollick.tools.check.MOST_STEPS", 1000)
    (note,) = EnvCheck(find_env(Walk, {})).run().notes
    assert note.startswith("Every episode ends with `terminated` at step 30")
    assert not EnvCheck(find_env(Walk, {"clock": "count"})).run().notes
    train(tmp_path, "ppo", Walk, 1000)
    assert caplog.text.count(note) == 1
