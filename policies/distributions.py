"""The maths of an action: a Gaussian over its continuous part, a softmax over each branch.

Scores over choices are laid out `[choices, N, K]`, for `K` branches padded to the widest. On a
CPU, a softmax or a maximum over a short first axis is several times faster than over a last one.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

# The score of an illegal choice. Its probability is exactly zero, and unlike -inf it gives no NaN
# when multiplied by that zero.
ILLEGAL = -1e30
HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)

Array = TypeVar("Array", Tensor, np.ndarray)


class Branches(nn.Module):
    """Moves between joined branches, `[N, M]`, and `[choices, N, K]`."""

    index: Tensor
    real: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.count, self.widest = len(sizes), max(sizes, default=1)
        self.even = len(set(sizes)) <= 1
        choice = torch.arange(self.widest)
        real = choice < torch.tensor(sizes, dtype=torch.long).unsqueeze(1)
        starts = torch.tensor([0, *accumulate(sizes)][:-1], dtype=torch.long).unsqueeze(1)
        self.register_buffer("index", torch.where(real, starts + choice, 0).flatten(), False)
        self.register_buffer("real", real, False)

    def split(self, joined: Tensor) -> Tensor:
        """Padding repeats a real entry; `legal` says where."""
        padded = joined if self.even else joined.index_select(1, self.index)
        return padded.view(joined.shape[0], self.count, self.widest).permute(2, 0, 1)

    def legal(self, mask: Tensor | None) -> Tensor | None:
        """Which choices may be taken, or None if all may."""
        real = None if self.even else self.real.t().unsqueeze(1)
        if mask is None:
            return real
        return self.split(mask) if real is None else self.split(mask) & real

    def join(self, scores: Tensor) -> Tensor:
        return scores.permute(1, 2, 0)[:, self.real]


def masked(scores: Tensor, legal: Tensor | None) -> Tensor:
    return scores if legal is None else torch.where(legal, scores, ILLEGAL)


def chosen(scores: Tensor, discrete: Tensor) -> Tensor:
    """`[N, K]`: the entries of `scores` at the choices `discrete [N, K]`."""
    return scores.gather(0, discrete.unsqueeze(0)).squeeze(0)


def best(scores: Tensor) -> Tensor:
    """`[N, K]`: the highest-scoring choice in each branch."""
    return scores.max(0).indices


def categorical_entropy(log_probs: Tensor) -> Tensor:
    """`[N, K]`"""
    return -(log_probs.exp() * log_probs).sum(0)


def gaussian_log_prob(noise: Array, log_std: Array) -> Array:
    """The log-density of the point `noise` deviations from the mean, for each dimension."""
    return -0.5 * noise**2 - (log_std + HALF_LOG_TAU)


def gaussian_entropy(log_std: Tensor) -> Tensor:
    return log_std + (0.5 + HALF_LOG_TAU)


def squash(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A draw through tanh, and its log-density for each dimension (Haarnoja et al. 2018)."""
    raw = torch.addcmul(mean, log_std.exp(), noise)
    log_slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))
    return raw.tanh(), gaussian_log_prob(noise, log_std) - log_slope
