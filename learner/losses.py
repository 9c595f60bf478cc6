"""Losses as pure functions of tensors. Each gives one value for each sample."""

import torch
from torch import Tensor
from torch.nn import functional

from policies import data_parallel

# A larger log-ratio would overflow, and is far past any clip.
LARGEST_LOG_RATIO = 20


def policy_gradient(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """REINFORCE with a baseline (Williams 1992). All are `[N, ...]`."""
    return -log_prob * advantage


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip: Tensor | float) -> Tensor:
    """PPO's loss (Schulman et al. 2017, equation 7). All are `[N, ...]`.

    min(r A, clip(r) A) equals r A capped at A + clip |A|, which is cheaper to differentiate.
    """
    cap = advantage + clip * advantage.abs()
    return -(log_ratio.clamp(max=LARGEST_LOG_RATIO).exp() * advantage).clamp(max=cap)


def value_loss(value: Tensor, target: Tensor, before: Tensor, clip: float | None) -> Tensor:
    """The squared error, `[N, ...]`. With `clip`, moving further than that from `before` gains
    nothing (Engstrom et al. 2020).
    """
    error = functional.mse_loss(value, target, reduction="none")
    if clip is None:
        return error
    near = before + (value - before).clamp(-clip, clip)
    return torch.maximum(error, (near - target).square())


def baseline_loss(
    baseline: Tensor, target: Tensor, before: Tensor, chose: Tensor, clip: float | None
) -> Tensor:
    """`value_loss` from each agent's `baseline [N, A, S]` to the team's `target [N, S]`, as a mean
    over the agents that `chose [N, A]`: `[N, S]` (Cohen et al. 2022).
    """
    each = value_loss(baseline, target.unsqueeze(1).expand_as(baseline), before, clip)
    return torch.where(chose.unsqueeze(2), each, 0).sum(1) / chose.sum(1, keepdim=True).clamp(min=1)


def categorical_kl(log_probs: Tensor, others: Tensor) -> Tensor:
    """KL(p, q) from the log-probabilities `[N, M]` of all choices, summed over the branches."""
    return (log_probs.exp() * (log_probs - others)).sum(1)


def gaussian_kl(mean: Tensor, log_std: Tensor, other_mean: Tensor, other_log_std: Tensor) -> Tensor:
    """KL(p, q) between Gaussians `[N, C]`, summed over the dimensions."""
    log_ratio, distance = log_std - other_log_std, (mean - other_mean) / other_log_std.exp()
    return (((2 * log_ratio).expm1() + distance.square()) / 2 - log_ratio).sum(1)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(old, new) that is never negative, from `log(new / old)` (Schulman 2020)."""
    return log_ratio.clamp(max=LARGEST_LOG_RATIO).expm1() - log_ratio


def td_loss(q: Tensor, target: Tensor, huber: bool) -> Tensor:
    """The squared TD error, or its Huber loss (Mnih et al. 2015). All are `[N]`."""
    return (functional.huber_loss if huber else functional.mse_loss)(q, target, reduction="none")


def soft_q_loss(q: Tensor, target: Tensor) -> Tensor:
    """Half the squared error of `q [critics, N]`, summed over the critics (Haarnoja et al. 2018,
    equation 5).
    """
    return 0.5 * (q - target).square().sum(0)


def centered_bonus(bonus: Tensor, discount: Tensor) -> Tensor:
    """An entropy bonus less its mean over the steps, of all learners, that go on to it.

    The mean would be a wage for not terminating, and can outweigh a reward at the end.
    """
    total, weight = data_parallel.total("the mean bonus", (discount * bonus).sum(), discount.sum())
    return bonus - total / weight.clamp(min=1e-8)


def temperature_loss(log_temperature: Tensor, entropy: Tensor, target_entropy: Tensor) -> Tensor:
    """Raises each of `log_temperature [parts]` while its `entropy [N, parts]` is below the target
    (Haarnoja et al. 2018, equation 18).
    """
    return (entropy.detach() - target_entropy) @ log_temperature


def negative_log_likelihood(log_prob: Tensor) -> Tensor:
    """Behavioural cloning (Pomerleau 1989), from `log_prob [N, parts]` of the shown actions."""
    return -log_prob.sum(1)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """From `logits [..., bins]` to the probabilities `target` (Bellemare et al. 2017)."""
    return -(target * logits.log_softmax(-1)).sum(-1)


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """The squared `error [N]`, target less estimate, weighted by `expectile` where it is positive
    and by the rest where not (Kostrikov et al. 2022, equation 5).
    """
    return torch.where(error > 0, expectile, 1 - expectile) * error.square()
