"""`model.clock`: critics see the episode's step count, and the policy does not."""

from functools import partial

import numpy as np
import pytest

import rollick
from tests.envs import Counter, Crowd
from tests.helpers import DISTINCT, ON_POLICY, parts, rounds, train


@pytest.mark.parametrize("algo", [algo for algo in DISTINCT if algo not in ("qmix", "rainbow")])
def test_values_fall_as_an_unseen_horizon_nears(algo, tmp_path):
    settings = {"model.clock": True, "model.memory": "none", "gamma": 1, "lr": 0.02}
    if algo == "sac":
        settings |= {"entropy_weight": 1e-6, "tau": 0.5}
    if algo not in ON_POLICY:
        settings |= {"n_step": 3, "updates_per_step": 0.2}
    elif algo in ("ppo", "mappo", "poca", "nashpg"):
        settings |= {"epochs": 2}
    train(tmp_path, algo, partial(Counter, 3, blind=True), 1200, **settings)
    agent = rollick.load(tmp_path)
    assert [agent.value([0], step=n) for n in range(3)] == pytest.approx([3, 2, 1], abs=0.25)
    assert agent.value([0]) == agent.value([0], step=0)


@pytest.mark.parametrize("algo", ["ppo", "mappo", "dqn", "qmix", "sac"])
def test_only_critics_read_it(algo):
    env = partial(Crowd, "branches", "info")
    sizes = [len(parts(algo, env, model__clock=on)[1].weights().vector) for on in (False, True)]
    assert sizes[0] == sizes[1]
    worker, learner = parts(algo, env, model__clock=True, rewards__curiosity={})
    rollout = rounds(worker, learner, 3)
    before = learner.compute_gradients(rollout)
    for arrays in (rollout.rows.state, *(batch.obs for batch in rollout.rows.groups.values())):
        if "#clock" in arrays:
            arrays["#clock"] += 2
    after = learner.compute_gradients(rollout)
    assert any(not np.allclose(before[k], after[k]) for k in before if not k.startswith("policy"))
