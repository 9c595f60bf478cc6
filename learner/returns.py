"""Return estimates, as pure functions of `[T, ...]` tensors.

`discount[t]` is gamma, or 0 where step `t` terminated. A row that is not `live` holds a final
observation or padding: it can be bootstrapped from, and nothing passes through it.
"""

import torch
from torch import Tensor

from policies import data_parallel

Lambda = float | Tensor


def gae(reward: Tensor, discount: Tensor, value: Tensor, live: Tensor, lam: Lambda) -> Tensor:
    """Generalised advantages (Schulman et al. 2016). `value` has `T + 1` rows.

    Adding `value[:-1]` gives TD(lambda) targets, and with `lam = 1` n-step returns.
    """
    delta = reward + discount * value[1:] - value[:-1]
    return _trace(torch.where(live, delta, 0), torch.where(live, discount * lam, 0))


def vtrace(
    reward: Tensor, discount: Tensor, value: Tensor, live: Tensor, ratio: Tensor, lam: Lambda
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al. 2018) with both truncation levels at 1.

    `ratio` is the learner's probability of each action over the actor's. Returns the value
    targets, and the advantages before their importance weight.
    """
    rho = ratio.clamp(max=1)
    delta = reward + discount * value[1:] - value[:-1]
    error = _trace(torch.where(live, rho * delta, 0), torch.where(live, discount * lam * rho, 0))
    onward = torch.cat([error[1:], torch.zeros_like(error[:1])])
    return value[:-1] + error, torch.where(live, delta + discount * lam * onward, 0)


def value_offset(reward: Tensor, discount: Tensor, value: Tensor, live: Tensor) -> Tensor:
    """For `[T, B, A, S]`, what to add to each stream's values so that the TD errors sum to 0.

    Bootstrapping alone finds that level slowly where episodes are short and never terminate.
    Meanwhile states that look late seem better than they are, and the policy is drawn to them.
    The same cure is reward centring (Naik et al. 2024).
    """
    delta = torch.where(live, reward + discount * value[1:] - value[:-1], 0)
    sums = delta.sum((0, 1, 2)), torch.where(live, 1 - discount, 0).sum((0, 1, 2))
    errors, endings = data_parallel.total("the level of values", *sums)
    return errors / endings.clamp(min=1)


def across_episodes(
    reward: Tensor, discount: Tensor, value: Tensor, live: Tensor, lam: Lambda, bridges: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The arguments of `gae`, changed so that value flows through the rows that are `bridges`.

    Those are final observations. Each gets reward 0, discount 1 and the value of the next
    episode's first row, so it is as if it were not there.
    """
    value = torch.cat([torch.where(bridges, value[1:], value[:-1]), value[-1:]])
    reward, discount = torch.where(bridges, 0, reward), torch.where(bridges, 1, discount)
    return reward, discount, value, live | bridges, torch.where(bridges, 1.0, lam)


def n_step(
    reward: Tensor, discount: Tensor, live: Tensor, n: int, length: int
) -> tuple[Tensor, Tensor, Tensor]:
    """From each of the first `length` rows, follows up to `n` live steps.

    Returns their discounted rewards, the discount after them, and the row reached. The n-step
    return is the first, plus the second times the value at the third.
    """
    if (short := length + n - 1 - len(live)) > 0:
        reward, discount, live = (
            torch.cat([x, x.new_zeros(short, *x.shape[1:])]) for x in (reward, discount, live)
        )
    going = live[:length]
    total, onward = torch.where(going, reward[:length], 0), torch.where(going, discount[:length], 0)
    end = going + torch.arange(length, device=live.device).view(-1, *[1] * (live.dim() - 1))
    for k in range(1, n):
        going = going & live[k : k + length]
        total = torch.where(going, total + onward * reward[k : k + length], total)
        onward = torch.where(going, onward * discount[k : k + length], onward)
        end = end + going
    return total, onward, end


def _trace(delta: Tensor, decay: Tensor) -> Tensor:
    """`out[t] = delta[t] + decay[t] * out[t + 1]`"""
    total, out = torch.zeros_like(delta[0]), []
    for step, weight in zip(delta.unbind()[::-1], decay.unbind()[::-1], strict=True):
        total = torch.addcmul(step, weight, total)
        out.append(total)
    return torch.stack(out[::-1])
