"""A simulator that runs its own loop."""

import threading

import psutil
import pytest
from gymnasium import spaces

import rollick
from tests.helpers import ROOT, train


def external(simulate):
    return rollick.ExternalEnv(simulate, spaces.Discrete(9), spaces.Discrete(2))


def test_each_decision_is_one_step_and_an_abandoned_episode_is_unwound():
    ends, threads = [], threading.active_count()

    def simulate(decide, seed):
        try:
            action = decide(1, mask=[0, 1])
            return 3, 7.0 + decide(2, 5.0 + action), True, False, {}
        finally:
            ends.append(seed)

    env = external(simulate)
    assert env.reset(seed=0) == (1, {"action_mask": [0, 1]})
    assert env.step(1) == (2, 6.0, False, False, {}) and env.step(0) == (3, 7.0, True, False, {})
    env.reset(seed=0)
    env.close()
    assert ends == ends[:1] * 2 and threading.active_count() == threads


@pytest.mark.parametrize(
    ("simulate", "message"),
    [
        (lambda decide, seed: decide(0) / 0, "by zero"),
        (lambda decide, seed: decide(0), "must return"),
    ],
)
def test_a_failure_in_its_loop_ends_the_run_with_the_cause(simulate, message, tmp_path):
    with pytest.raises(rollick.RunError, match=message):
        train(tmp_path, "ppo", lambda: external(simulate))


def test_the_example_trains_in_other_processes_and_ends_them(tmp_path):
    before = psutil.Process().children()
    last = train(tmp_path, "ppo", f"{ROOT}/examples/external.py:make_env", 200).metrics
    assert last["length_mean"] == 50 and psutil.Process().children() == before
