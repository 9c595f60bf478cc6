"""Caution and doubt follow how many logged steps show an action, and not its share of them."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollick
from learner.coverage import Coverage
from policies.spaces import read_spec
from policies.spec import EnvSpec
from rollick.demos import file, fitting
from tests.helpers import train

STEPS, SEGMENTS = 30_000, [[0, 0], [1, 0], [2, 0]]
SETTINGS = {"lr": 0.01, "minibatch": 512, "model.hidden": [32]}


def write(path, seen, actions, rewards, space, length=1):
    """Episodes of `length` steps that terminate. `actions` are on the scale of -1 to 1."""
    spec = read_spec((None,), spaces.Box(-9, 9, seen.shape[1:]), space)
    ends = np.arange(length, len(seen) + 1, length)
    obs = {"observation": np.insert(np.float32(seen), ends, 0, axis=0)}
    continuous = np.float32(actions)[:, None][:, : spec.continuous]
    discrete = np.int64(actions)[:, None][:, : len(spec.branches)]
    arrays = continuous, discrete, np.float32(rewards), np.ones(len(ends), bool)
    appender = file.Appender(path, EnvSpec("single", {"group_0": spec}))
    appender.append([file.Track(None, obs, None, *arrays, np.full(len(ends), length))])
    appender.finish()
    return str(path)


def offers(path):
    """No offer pays 0.5. Offers 1 and 2 pay 0.7 in segments 0 and 1, and 0.3 elsewhere. Offer 3
    was lucky four times, and offer 4 was never made. The second number observed is noise.
    """
    rng = np.random.default_rng(0)
    segment, offer = rng.integers(3, size=STEPS), rng.choice(3, STEPS, p=[0.9, 0.05, 0.05])
    paid = rng.random(STEPS) < np.select([offer == 0, offer == segment + 1], [0.5, 0.7], 0.3)
    offer[:4], paid[:4], segment[:4] = 3, True, 2
    seen = np.stack([segment, rng.normal(size=STEPS)], axis=1)
    return write(path, seen, offer, paid, spaces.Discrete(5))


@pytest.mark.parametrize("algo", ["cql", "offline_iql"])
def test_a_rare_action_wins_where_many_steps_show_that_it_pays(algo, tmp_path):
    data = offers(tmp_path / "data")
    train(tmp_path / "run", algo, None, 500, data=data, **SETTINGS)
    agent = rollick.load(tmp_path / "run")
    assert agent.act_batch(SEGMENTS)[0] == [1, 2, 0]
    if algo == "cql":
        expected = [[0.5, 0.7, 0.3, 0, 0], [0.5, 0.3, 0.7, 0, 0], [0.5, 0.3, 0.3, 0, 0]]
        np.testing.assert_allclose(list(map(agent.logits, SEGMENTS)), expected, atol=0.1)
        found = rollick.evaluate(tmp_path / "run")
        assert found["return_mean"] == pytest.approx(1.9 / 3, abs=0.04) and not found["doubts"]
        assert found["agreement"] < 0.4


def test_a_rare_amount_wins_too(tmp_path):
    rng = np.random.default_rng(0)
    price = np.where(rng.random(STEPS) < 0.9, 0, rng.uniform(-1, 1, STEPS))
    paid = rng.random(STEPS) < 0.7 - 0.8 * (price - 0.5) ** 2
    data = write(tmp_path / "data", np.zeros((STEPS, 1)), price, paid, spaces.Box(-1, 1, (1,)))
    train(tmp_path / "run", "offline_iql", None, 400, data=data, **SETTINGS)
    assert rollick.load(tmp_path / "run").act([0])[0] == pytest.approx(0.5, abs=0.2)


def counts(tmp_path, seen, actions, action, has_memory=False, length=1):
    """At each step, the number of similar ones that show `action`."""
    data = write(tmp_path / "data", seen, actions, actions, spaces.Discrete(2), length)
    env_spec = fitting.spaces_of(data)
    demos = fitting.load(data, env_spec)["group_0"]
    coverage = Coverage(demos, env_spec.spec_of(None), 1, has_memory)
    share, similar = coverage.forward(torch.from_numpy(coverage.part))
    return (share[:, action] * similar).numpy()[demos.live]


@pytest.mark.parametrize("rule", ["threshold", "both", "either but not both"])
def test_an_action_is_not_covered_where_a_rule_kept_it_from_being_taken(rule, tmp_path):
    rng = np.random.default_rng(0)
    seen = rng.normal(size=(8000, 3)) if rule == "threshold" else rng.integers(2, size=(8000, 2))
    allowed = {
        "threshold": seen[:, 0] > np.quantile(seen[:, 0], 0.75),
        "both": seen.all(1),
        "either but not both": seen.sum(1) == 1,
    }[rule]
    found = counts(tmp_path, seen, allowed & (rng.random(8000) < 0.1), 1)
    assert np.quantile(found[~allowed], 0.95) == 0 and np.quantile(found[allowed], 0.05) > 150


def test_a_rare_situation_does_not_borrow_the_steps_of_others(tmp_path):
    rng = np.random.default_rng(0)
    seen = np.stack([np.arange(8000) < 20, rng.normal(size=8000)], axis=1)
    found = counts(tmp_path, seen, rng.random(8000) < 0.1, 1)
    assert found[:20].max() < 5 and found[20:].min() > 700


def test_with_memory_equal_observations_after_other_cues_are_not_similar(tmp_path):
    cue = np.arange(200) % 2
    seen, actions = np.outer(cue + 1, [1, 0, 0]).reshape(-1, 1), np.outer(cue, [0, 0, 1]).ravel()
    found = counts(tmp_path, seen, actions, 1, has_memory=True, length=3)
    assert found[2::3].tolist() == (100 * cue).tolist()
