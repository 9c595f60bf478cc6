"""The maths of an action's continuous part: a Gaussian, which may be squashed."""

import math

import torch
from torch import Tensor, nn

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


def gaussian_log_prob(noise: Tensor, log_std: Tensor) -> Tensor:
    """The log-density of the point `noise` deviations from the mean, for each dimension."""
    return -0.5 * noise**2 - (log_std + HALF_LOG_TAU)


def gaussian_entropy(log_std: Tensor) -> Tensor:
    return log_std + (0.5 + HALF_LOG_TAU)


def squash(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A draw through tanh, and its log-density for each dimension (Haarnoja et al. 2018)."""
    raw = torch.addcmul(mean, log_std.exp(), noise)
    log_slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))
    return raw.tanh(), gaussian_log_prob(noise, log_std) - log_slope
