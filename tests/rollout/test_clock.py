"""What the worker adds for the learner alone: the episode's step count, and the global state."""

import dataclasses
from functools import partial

import numpy as np
import pytest

from policies.config import Weights
from policies.model import acting_tensors
from policies.spec import CLOCK_PART
from rollick.algorithms import resolve
from rollick.config.nested import merge
from rollick.training.plan import make_plan
from tests.envs import Counter, Faulty, Relay, Turns
from tests.helpers import only, parts, small


def clocked(algo, env, count=3, **settings):
    builder = make_plan(
        resolve.check(merge(small(algo, **settings), {"algo": algo})), env
    ).builder()
    model_config = dataclasses.replace(builder.model_config, clock=True)
    worker = dataclasses.replace(builder, model_config=model_config).worker()
    size = sum(tensor.numel() for tensor in acting_tensors(worker.policies.values()))
    rollouts = [worker.collect(Weights(0, 0, np.ones(size, np.float32)))[0] for _ in range(count)]
    worker.close()
    return rollouts


@pytest.mark.parametrize("env", [Counter, partial(Faulty, "raise", 12), Turns])
def test_the_clock_is_the_time_that_these_environments_show(env):
    for batch in map(only, clocked("ppo", env, workers=1, unroll=7, minibatch=7)):
        assert batch.obs[CLOCK_PART].dtype == np.float32
        np.testing.assert_array_equal(batch.obs[CLOCK_PART], batch.obs["observation"])


def test_the_clock_runs_in_a_native_vector_form():
    settings = {"vectorize": "native", "env_args.max_episode_steps": 3}
    (rollout,) = clocked("ppo", "CartPole-v1", 1, **settings)
    assert only(rollout).obs[CLOCK_PART][:, 0, 0, 0].tolist() == [0, 1, 2, 3] * 2 + [0]


def test_a_late_joiner_and_the_state_get_the_environments_clock():
    (rollout,) = clocked("mappo", Relay, 1)
    expected = [0, 1, 2, 3, 4, 0, 1, 2, 3]
    assert only(rollout).obs[CLOCK_PART][:, 0, :, 0].T.tolist() == [expected] * 3
    assert rollout.rows.state[CLOCK_PART][:, 0, 0].tolist() == expected


@pytest.mark.parametrize("algo", ["ppo", "vdn"])
def test_a_state_that_no_network_reads_is_not_fetched(algo, monkeypatch):
    worker, learner = parts(algo, Relay)
    monkeypatch.delattr(Relay, "state")
    assert worker.env_spec.state and worker.collect(learner.weights())[0].rows.state == {}
