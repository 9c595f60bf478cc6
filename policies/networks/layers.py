"""The layers of a dense stack: linear ones, which can be noisy, and norms."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

Weighted = TypeVar("Weighted", nn.Linear, nn.Conv2d)
HIDDEN_GAIN = 2**0.5
EPSILON = 1e-5
# The share of a minibatch in batch norm's running statistics.
MOMENTUM = 0.01


class _Mode(threading.local):
    """By thread, because threads may share an agent."""

    is_noisy = False


_mode = _Mode()


@contextmanager
def noisy_weights() -> Iterator[None]:
    """Inside, noisy layers draw their weights anew at each call. Outside they use the means."""
    _mode.is_noisy = True
    try:
        yield
    finally:
        _mode.is_noisy = False


def initialized(layer: Weighted, gain: float = HIDDEN_GAIN) -> Weighted:
    """Orthogonal weights and zero biases (Engstrom et al. 2020)."""
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class Layer(nn.Linear):
    """With `noise`, its weights have factorised Gaussian noise (Fortunato et al. 2018)."""

    def __init__(self, inputs: int, outputs: int, gain: float, noise: float = 0.0) -> None:
        super().__init__(inputs, outputs)
        initialized(self, gain)
        self.noise = noise
        if noise:
            self.weight_std = nn.Parameter(torch.full_like(self.weight, noise / inputs**0.5))
            self.bias_std = nn.Parameter(torch.full_like(self.bias, noise / inputs**0.5))

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """With `frozen`, gradients reach the input but not the weights."""
        return nn.functional.linear(x, *self.weight_and_bias(frozen))

    def weight_and_bias(self, frozen: bool) -> tuple[Tensor, Tensor]:
        """Those of one call, with its noise."""
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if self.noise and _mode.is_noisy:
            normal = torch.randn(sum(weight.shape), device=weight.device, dtype=weight.dtype)
            outer, inner = normal.abs().sqrt_().copysign_(normal).split(list(weight.shape))
            weight = weight.addcmul(self.weight_std, outer.outer(inner))
            bias = bias.addcmul(self.bias_std, outer)
        return (weight.detach(), bias.detach()) if frozen else (weight, bias)


class Norm(nn.Module):
    """A learned scale and shift after standardising: each row over its entries (Ba et al. 2016),
    or `by_batch` each entry over the live rows (Ioffe and Szegedy 2015).
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, size: int, by_batch: bool = False) -> None:
        super().__init__()
        self.by_batch = by_batch
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        if by_batch:
            self.register_buffer("mean", torch.zeros(size))
            self.register_buffer("variance", torch.ones(size))

    def forward(
        self, x: Tensor, frozen: bool = False, live: Tensor | None = None, again: bool = False
    ) -> Tensor:
        """Batch norm uses its running statistics unless `live [N]` is given. They follow the
        batch's where a gradient is being taken, but not when a batch is computed `again`.
        """
        weight, bias = (t.detach() if frozen else t for t in (self.weight, self.bias))
        if not self.by_batch:
            return nn.functional.layer_norm(x, weight.shape, weight, bias, EPSILON)
        if live is None:
            scale = weight * self.variance.rsqrt()
            return torch.addcmul(bias - self.mean * scale, x, scale)
        counts, count = live.unsqueeze(1), live.sum().clamp(min=1)
        mean = x.where(counts, 0).sum(0) / count
        centered = (x - mean).where(counts, 0)
        scale = (centered.square().sum(0) / count + EPSILON).rsqrt()
        if torch.is_grad_enabled() and not again:
            for running, new in (self.mean, mean.detach()), (self.variance, scale.detach() ** -2):
                running.lerp_(new.where(new.isfinite(), running), MOMENTUM)
        return torch.addcmul(bias, centered, scale * weight)
