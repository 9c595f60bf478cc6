"""`rollick check`."""

import logging
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from examples.courier import Courier
from rollick.algorithms.resolve import check_for_env
from rollick.loading.environments import find_env
from rollick.tools import check
from rollick.tools.check import EnvCheck
from tests.costly import Drivers
from tests.envs import Counter, Crowd, Faulty, Pair, Strict, Turns
from tests.helpers import ENVS, ROOT, cli

TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi-"))


class Overflowing(Counter):
    observation_space = spaces.Box(0, 2, (1,), np.float32)


class Unseeded(Counter):
    def __init__(self, seed):
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def reset(self, **kwargs):
        return super().reset()[0] + self.rng.random(), {}


class Narrowing(Counter):
    def step(self, action):
        self.action_space = spaces.Discrete(1)
        return super().step(action)


class InTheClass(Counter):
    total = 0

    def reset(self, **kwargs):
        InTheClass.total = 0
        return super().reset(**kwargs)

    def step(self, action):
        self.reward = InTheClass.total = InTheClass.total + 1
        return super().step(action)


class Global(Counter):
    def step(self, action):
        self.reward = np.random.rand()
        return super().step(action)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr("rollick.tools.check.MOST_STEPS", 2000)
    monkeypatch.setattr("rollick.tools.check.MOST_S", 100)


@pytest.mark.parametrize(
    "env",
    [
        "Pendulum-v1",
        TAXI,
        Courier,
        partial(Strict, "hybrid", "method"),
        Crowd,
        Pair,
        Turns,
        Global,
        "CartPole-v1",
    ],
)
def test_a_sound_environment_has_no_fault(env):
    found = EnvCheck(find_env(env, {})).run()
    assert not found.faults and any(fact.startswith("Speed") for fact in found.facts)


@pytest.mark.parametrize(
    ("env", "fault"),
    [
        (Overflowing, "observation was 3, outside its space of 0 to 2"),
        (partial(Faulty, "nan"), "observation holds NaN"),
        (partial(Faulty, "reward"), "the reward is NaN"),
        (partial(Faulty, "shape"), "has shape (2,)"),
        (partial(Faulty, "no-legal"), "the action mask allows nothing"),
        (partial(Faulty, "raise"), 'raise KeyError("the simulator broke")'),
        (partial(Unseeded, None), "The seed is ignored: the same one gave other episodes"),
        (partial(Unseeded, 7), "The seed is ignored: two gave the same episodes"),
        (Narrowing, "`action_space` changed to Discrete(1) during play"),
        (InTheClass, "Its copies affect each other"),
        (partial(Counter, 10**9), "No time limit: no episode ended"),
    ],
)
def test_each_fault_is_named_once(env, fault):
    (found,) = EnvCheck(find_env(env, {})).run().faults.values()
    assert fault in found


def test_check_prints_what_it_sees_and_fails_on_a_fault():
    sound = cli("check", f"{ROOT}/examples/courier.py:Courier", "--set", "env_args.size=4")
    assert sound.returncode == 0 and "Masks: in info" in sound.stdout
    assert "observation['house'], vector of shape (2,)" in sound.stdout
    assert "observation['laden'], a whole number from 0 to 1" in sound.stdout
    assert "Chooses action, a whole number from 0 to 3" in sound.stdout
    faulty = cli("check", f"{ENVS}:Faulty", "--set", "env_args.fault=nan")
    assert faulty.returncode == 1 and "Fault: observation holds NaN" in faulty.stdout


class Costly(Counter):
    """Each of its three steps costs 2, but for the one that it `skips`."""

    def __init__(self, skips=None):
        super().__init__()
        self.skips, self.steps = skips, 0

    def step(self, action):
        self.steps += 1
        return *super().step(action)[:4], {} if self.steps == self.skips else {"cost": 2}


def batch_of_costly(num_envs):
    return gymnasium.vector.SyncVectorEnv([Costly] * num_envs)


def checked_with(env, **settings):
    return EnvCheck(find_env(env, {}), check_for_env(settings)).run()


@pytest.mark.parametrize("env", [Costly, batch_of_costly, Drivers])
def test_a_constraint_gets_the_cost_of_random_play_and_a_misspelt_one_is_a_fault(env):
    found = checked_with(env, constraints={"cost": 1.5})
    assert not found.faults
    assert "Random play: cost_mean 6, where the limit is 1.5." in found.facts
    (fault,) = checked_with(env, constraints={"costs": 1.5}).faults.values()
    assert "info['costs'] is missing" in fault


@pytest.mark.parametrize(
    ("env", "settings", "fault"),
    [
        (partial(Costly, 50), {"constraints": {"cost": 1}}, "info['cost'] is missing"),
        (Costly, {"algo": "ppo", "info": ["load"]}, "info['load'] is missing"),
        (Costly, {"algo": "dqn", "constraints": {"cost": 1}}, "dqn cannot keep `constraints`"),
    ],
)
def test_what_training_would_refuse_of_info_is_a_fault(env, settings, fault):
    (found,) = checked_with(env, **settings).faults.values()
    assert fault in found


class Warns(Counter):
    def __init__(self):
        super().__init__()
        gymnasium.logger.warn("Mind the gap.")


def test_a_warning_of_gymnasium_is_printed_plainly():
    done = cli("eval", "random", "--env", f"{__file__}:Warns", "--episodes", 1)
    assert "Warning: Mind the gap.\n" in done.stderr


def timed_check(monkeypatch, step_s, compiling_s=0.0, length=3):
    """On a clock that only the simulator moves. Returns the report, and the seconds it took."""
    now = [0.0]

    class Slow(Counter):
        is_compiled = False

        def step(self, action):
            now[0] += step_s + compiling_s * (not self.is_compiled)
            self.is_compiled = True
            return super().step(action)

    clock = SimpleNamespace(monotonic=lambda: now[0], perf_counter=lambda: now[0])
    monkeypatch.setattr(check, "time", clock)
    monkeypatch.setattr(check, "MOST_S", 5.0)
    return EnvCheck(find_env(partial(Slow, length), {})).run().report(), now[0]


def test_a_slow_simulator_is_checked_in_time_and_what_was_left_out_is_said(monkeypatch, caplog):
    with caplog.at_level(logging.INFO, "rollick"):
        report, seconds = timed_check(monkeypatch, step_s=0.1, length=100)
    assert seconds < 11 and caplog.text.count("Steps so far") == 2
    assert "Speed: 10" in report and "Not checked: how an episode ends" in report
    assert "Not checked: its seeds and copies beyond" in report and "No fault was" not in report


def test_the_time_to_compile_is_not_taken_from_the_time_to_play(monkeypatch):
    report, seconds = timed_check(monkeypatch, step_s=0.001, compiling_s=5)
    assert seconds < 13 and "over 666 episodes" in report
    assert "Not checked: whether it follows its seed" in report
