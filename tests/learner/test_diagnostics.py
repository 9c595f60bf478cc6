"""The numbers that people debug with, and the settings that act on them."""

from functools import partial

import numpy as np
import pytest
import torch

from learner.inputs import flat, policy_inputs
from learner.statistics import Statistics
from rollick import UsageError
from tests.envs import Counter, Crowd, Strict
from tests.helpers import parts, rounds, tensors

WHOLE = {"minibatch": 24, "overlap": False, "normalize_observations": False}


def learned(worker, learner):
    """One round's rollout, and the statistics of that round alone."""
    rollout, _ = worker.collect(learner.weights())
    _, report = learner.learn(rollout)
    return rollout, learner.statistics() | report.statistics


def test_approx_kl_and_clip_fraction_are_means_over_the_live_samples_of_all_epochs():
    make = partial(parts, "ppo", partial(Strict, "discrete", "info"), lr=0.2, clip=0.05, **WHOLE)
    worker, after_one = make(epochs=1)
    rollout, first = learned(worker, after_one)
    assert (first["approx_kl"], first["clip_fraction"]) == pytest.approx((0, 0), abs=1e-7)

    batch, policy = tensors(rollout).groups["group_0"], after_one.model.policies["group_0"]
    with torch.no_grad():
        scores = policy.forward(flat(policy_inputs(batch))).scores.view(*batch.mask.shape)
    log_prob = scores[:-1].log_softmax(3).gather(3, batch.discrete)
    log_ratio = (log_prob - batch.log_prob)[batch.live]
    _, both = learned(*make(epochs=2))
    kl, clipped = log_ratio.expm1() - log_ratio, log_ratio.expm1().abs() > 0.05
    assert both["approx_kl"] == pytest.approx(kl.mean().item() / 2, rel=1e-3)
    assert both["clip_fraction"] == pytest.approx(clipped.float().mean().item() / 2)
    assert clipped.any()


def test_explained_variance_rises_from_0_to_1_as_the_critic_learns():
    worker, learner = parts("ppo", Counter, lr=0.01, lam=1, unroll=32)
    shares = [learned(worker, learner)[1]["explained_variance"] for _ in range(12)]
    assert shares[0] < 0.3 and 0.97 < shares[-1] <= 1


def test_the_deviation_of_the_actions_is_reported_by_group():
    _, stats = learned(*parts("ppo", partial(Crowd, "box"), std_start=0.3, epochs=1, **WHOLE))
    for key in ("action_std", "group_0/action_std", "group_1/action_std"):
        assert stats[key] == pytest.approx(0.3)


def test_statistics_count_live_samples_since_the_last_call():
    statistics = Statistics()
    for value in range(100):
        stats = {"each": torch.tensor([value, torch.nan]), "one": torch.tensor(2.0)}
        statistics.add("group", stats, live=torch.tensor([True, False]))
    assert statistics.take() == {"each": {"group": (4950, 100)}, "one": {"group": (200, 100)}}
    assert not statistics.take()


@pytest.mark.parametrize(("target_kl", "updates"), [(1e-6, 2), (100, 6)])
def test_target_kl_leaves_out_the_remaining_epochs(target_kl, updates):
    worker, learner = parts("ppo", Strict, lr=0.05, epochs=6, target_kl=target_kl, **WHOLE)
    rounds(worker, learner, 1)
    assert learner.updates == updates


@pytest.mark.parametrize(
    ("schedule", "share"), [("linear", 0.75), ("constant", 1), ("cosine", (1 + 0.5**0.5) / 2)]
)
def test_the_rate_a_quarter_of_the_way(schedule, share):
    final = {} if schedule == "constant" else {"lr_final": 0}
    _, learner = parts("dqn", Strict, lr=0.01, steps=400, lr_schedule=schedule, **final)
    learner.steps = 100
    assert learner.statistics()["lr"] == pytest.approx(0.01 * share)


@pytest.mark.parametrize(("target_kl", "factor"), [(1e-9, 1.5**-3), (10, 1.5**3)])
def test_an_adaptive_rate_follows_the_target_and_is_saved(target_kl, factor):
    make = partial(parts, "ppo", Strict, lr=0.01, lr_schedule="adaptive", target_kl=target_kl)
    (worker, learner), (_, restored) = make(**WHOLE), make(**WHOLE)
    rounds(worker, learner, 3)
    restored.restore(learner.state())
    np.testing.assert_allclose([learner.lr, restored.lr], 0.01 * factor)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_an_adaptive_rate_needs_a_target(algo):
    with pytest.raises(UsageError, match="target_kl"):
        parts(algo, Strict, lr_schedule="adaptive")
