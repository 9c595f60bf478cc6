"""A time limit that the observation shows ends the values. Any other is bootstrapped."""

import numpy as np
import pytest

import rollick
from tests.envs import Counter
from tests.helpers import only, parts, rounds, train

CUT = {"env_args.ending": "truncated"}


@pytest.mark.parametrize(("blind", "values"), [(False, [2.44, 1.8, 1]), (True, [5, 5, 5])])
def test_values(blind, values, tmp_path):
    given = {"env_args.blind": blind, "gamma": 0.8, "lr": 1e-2, "epochs": 4}
    train(tmp_path / "run", "ppo", Counter, 1000, **CUT, **given)
    agent = rollick.load(tmp_path / "run")
    found = [agent.value(np.float32([time * (not blind)])) for time in range(3)]
    assert found == pytest.approx(values, abs=0.1)


def test_a_limit_that_has_moved_ends_no_episode_early():
    worker, learner = parts("ppo", Counter, **CUT)
    rollout = rounds(worker, learner, 5)
    assert only(rollout._replace(rows=learner.shown_limit.ended(rollout.rows))).terminated.any()
    for env in worker.pool.envs:
        env.length = 1000
    rollout = rounds(worker, learner, 1)
    assert not only(rollout._replace(rows=learner.shown_limit.ended(rollout.rows))).terminated.any()
