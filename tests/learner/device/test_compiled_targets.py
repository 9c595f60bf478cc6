"""The compiled targets against each update's own, in plain torch."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from learner.algorithms.off_policy import _weighted
from learner.inputs import split_columns
from tests.envs import Crowd, Strict
from tests.helpers import assert_near, parts, rounds, tensors

BOX, BRANCHES = spaces.Box(-1, 1, (3,)), spaces.MultiDiscrete([3, 1, 18])
DISCRETE = [spaces.Discrete(2), BRANCHES]
ACTIONS = [*DISCRETE, BOX, spaces.Tuple((BOX, BRANCHES))]
EITHER = [False, True]
ON_POLICY = dict.fromkeys(["center_values", "normalize_advantages", "model.clock"], EITHER)
CHOICES = {
    "ppo": ON_POLICY,
    "impala": ON_POLICY,
    "dqn": {"dueling": EITHER, "double": EITHER, "n_step": [1, 3]},
    "sac": {"model.clock": EITHER, "n_step": [1, 3]},
}


def random_case(algo, seed):
    """A worker, and a compiled learner and a plain one in the same state, which have learned."""
    rng = np.random.default_rng([seed, *algo.encode()])

    def pick(options):
        return options[rng.integers(len(options))]

    actions = DISCRETE if algo == "dqn" else ACTIONS
    action = actions[seed % len(actions)]
    mask = None if isinstance(action, spaces.Box) else pick([None, "info"])
    kind, seen = pick([Strict, Crowd]), pick([None, spaces.Discrete(9)])
    settings = {key: pick(options) for key, options in CHOICES[algo].items()}
    settings |= {"normalize_rewards": seed != 0, "lr": 0.03}
    settings |= {"save_replay": True} if algo in ("dqn", "sac") else {}
    (worker, fast), (_, plain) = (
        parts(algo, lambda: kind(action, mask, seen), backend=backend, **settings)
        for backend in ("compiled", "torch")
    )
    if seed != 1 or algo in ("dqn", "sac"):  # a critic's first batch is a case of its own
        rounds(worker, fast, 3)
    plain.restore(fast.state())
    return worker, fast, plain


def assert_same_state(one, other):
    found, wanted = one.state_dict(), other.state_dict()
    assert_near([found[name].double() for name in wanted], [t.double() for t in wanted.values()])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("algo", ["ppo", "impala"])
def test_advantages_value_targets_and_the_critics_scale(algo, seed):
    worker, fast, plain = random_case(algo, seed)
    weights = fast.weights()
    other = weights.vector + np.float32(0.05) * np.sin(np.arange(len(weights.vector)))
    rows = tensors(worker.collect(weights._replace(vector=other))[0])  # so that ratios differ
    fast.update.statistics.take()
    found, wanted = fast.step.compiled_targets(rows), plain.update.with_targets(rows, adapt=True)
    for group, samples in wanted.items():
        assert not samples.live.all()
        for name in ("advantage", "target", "value", "log_prob"):
            pair = [[getattr(one, name)[samples.live]] for one in (found[group], samples)]
            assert_near(*pair, floor=1e-5)
    assert_same_state(fast.model, plain.model)
    explained = (one.update.statistics.take()["explained_variance"] for one in (fast, plain))
    for one, other in zip(*(by_group.values() for by_group in explained), strict=True):
        assert one == pytest.approx(other, abs=1e-4)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("algo", ["dqn", "sac"])
def test_td_targets_their_weights_and_the_unit_of_q(algo, seed):
    _, fast, plain = random_case(algo, seed)
    rows, weight = fast.update.replay.draw(60).rows, torch.rand(1, 60, 1)
    for batch in rows.groups.values():
        batch.reward.mul_(3)  # so that the unit changes
    torch.manual_seed(1)
    found = fast.step.targets(rows, weight, 4)
    torch.manual_seed(1)
    with torch.no_grad():
        batch = plain.update.targets(plain.update._as_learned(rows, adapt=True)[0], 1)
    for group, samples in _weighted(batch, weight, partial(split_columns, count=4)).items():
        for name in ("target", "weight", "live", "continuous", "discrete"):
            wanted = getattr(samples, name).flatten(0, 1).float()
            assert_near([torch.from_numpy(getattr(found[group], name)).float()], [wanted], 1e-6)
    assert_same_state(fast.model, plain.model)
    assert_same_state(fast.update.target, plain.update.target)
