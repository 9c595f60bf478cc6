"""Each formula against a slow, obvious loop."""

import pytest
import torch
from torch.testing import assert_close

from learner.losses import clipped_surrogate
from learner.returns import gae, n_step, value_offset, vtrace

T, B, GAMMA = 12, 30, 0.9


@pytest.fixture
def rows():
    live = torch.rand(T, B) > 0.2
    discount = torch.where((torch.rand(T, B) < 0.5) & ~live.roll(-1, 0), 0, GAMMA)
    junk = torch.where(live, 0, torch.nan)
    return torch.randn(T, B) + junk, discount + junk, torch.randn(T + 1, B), live


def onward(live, t, b):
    while t < T and live[t, b]:
        yield t
        t += 1


def weighted_errors(rows, ratio, lam):
    reward, discount, value, live = rows
    total = torch.zeros(T + 1, B)
    for t, b in live.nonzero().tolist():
        weight = 1.0
        for k in onward(live, t, b):
            rho = min(ratio[k, b], 1)
            total[t, b] += (
                weight * rho * (reward[k, b] + discount[k, b] * value[k + 1, b] - value[k, b])
            )
            weight = weight * discount[k, b] * lam * rho
    return total


@pytest.mark.parametrize("lam", [0, 0.8, 1])
def test_gae(rows, lam):
    assert_close(gae(*rows, lam), weighted_errors(rows, torch.ones(T, B), lam)[:-1])


def test_vtrace(rows):
    reward, discount, value, live = rows
    ratio = torch.randn(T, B).exp()
    expected = value + weighted_errors(rows, ratio, 1)
    target, advantage = vtrace(*rows, ratio, 1)
    assert_close(target, expected[:-1])
    assert_close(advantage, torch.where(live, reward + discount * expected[1:] - value[:-1], 0))


def test_vtrace_on_policy_is_gae(rows):
    assert_close(vtrace(*rows, torch.ones(T, B), 0.8)[1], gae(*rows, 0.8))


@pytest.mark.parametrize(("n", "length"), [(1, T), (3, T), (T, 1), (20, 5)])
def test_n_step(rows, n, length):
    reward, discount, _, live = rows
    total, after, end = n_step(reward, discount, live, n, length)
    assert total.isfinite().all() and after.isfinite().all() and end.max() <= T
    for t, b in live[:length].nonzero().tolist():
        steps = list(onward(live, t, b))[:n]
        rewards = sum(GAMMA ** (k - t) * float(reward[k, b]) for k in steps)
        assert float(total[t, b]) == pytest.approx(rewards, abs=1e-5)
        goes_on = bool(discount[steps[-1], b])
        assert float(after[t, b]) == pytest.approx(GAMMA ** len(steps) * goes_on)
        assert end[t, b] == t + len(steps)


def test_the_clipped_surrogate_is_the_papers():
    log_ratio, advantage = torch.randn(500, requires_grad=True), torch.randn(500)
    ratio = log_ratio.exp()
    paper = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    ours = -clipped_surrogate(log_ratio, advantage, 0.2)
    assert_close(ours, paper)
    assert_close(*(torch.autograd.grad(gain.sum(), log_ratio) for gain in (ours, paper)))


def test_values_lifted_by_their_shortfall_have_no_mean_error(rows):
    reward, discount, value, live = (x[:, :, None, None] for x in rows)
    reward = reward + torch.tensor([5.0, -2.0])
    lifted = value + value_offset(reward, discount, value, live)
    errors = gae(reward, discount, lifted, live, lam=0)
    assert_close(errors.mean((0, 1, 2)), torch.zeros(2), atol=1e-5, rtol=0)
