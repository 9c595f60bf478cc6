"""A dense stack that runs layer by layer, so that its layers can be normalised or noisy."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from policies.backends import compiled
from policies.backends.compiled_batch_norm import BatchNormed
from policies.config import Activation
from policies.networks.mlp import HIDDEN_GAIN, initialized, plain_mlp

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


class Layer(nn.Linear):
    """With `noise`, its weights have factorised Gaussian noise (Fortunato et al. 2018)."""

    def __init__(self, inputs: int, outputs: int, gain: float, noise: float = 0.0) -> None:
        super().__init__(inputs, outputs)
        initialized(self, gain)
        self.noise, self.compiled = noise, False
        if noise:
            self.weight_std = nn.Parameter(torch.full_like(self.weight, noise / inputs**0.5))
            self.bias_std = nn.Parameter(torch.full_like(self.bias, noise / inputs**0.5))

    def use_kernels(self) -> None:
        self.compiled = self.weight.numel() <= compiled.LARGEST_LAYER

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """With `frozen`, gradients reach the input but not the weights."""
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if self.noise and _mode.is_noisy:
            normal = torch.randn(sum(weight.shape), device=weight.device, dtype=weight.dtype)
            outer, inner = normal.abs().sqrt_().copysign_(normal).split(list(weight.shape))
            weight = weight.addcmul(self.weight_std, outer.outer(inner))
            bias = bias.addcmul(self.bias_std, outer)
        if frozen:
            weight, bias = weight.detach(), bias.detach()
        if not (self.compiled and x.dim() == 2 and x.dtype is torch.float32):
            return nn.functional.linear(x, weight, bias)
        dense = compiled.Dense([weight, bias], "relu")
        return compiled.CompiledMLP.apply(x, (dense, plain_mlp), weight, bias)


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


class LayeredMLP(nn.Module):
    """An MLP with a `norm` before each activation. Batch norm is applied to the input too."""

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Activation,
        gain: float,
        norm: Literal["none", "layer", "batch"],
        noise: float = 0.0,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.first = Norm(sizes[0], by_batch=True) if norm == "batch" else None
        self.layers = [Layer(*pair, HIDDEN_GAIN, noise) for pair in pairwise(sizes[:-1])]
        self.hidden = nn.ModuleList(self.layers)
        normed = sizes[1:-1] if norm != "none" else ()
        self.norms = nn.ModuleList(Norm(size, norm == "batch") for size in normed)
        self.last = Layer(sizes[-2], sizes[-1], gain, noise)
        self._views: list[compiled.Views] = []

    def use_kernels(self) -> None:
        """With batch norm and no noise the whole stack is one node, and otherwise each layer."""
        layers = [t for layer in (*self.layers, self.last) for t in (layer.weight, layer.bias)]
        if self.first and not self.last.noise and compiled.can_compute(layers):
            self._norms: list[Any] = [self.first, *self.norms]
            norms = [t for norm in self._norms for t in (norm.weight, norm.bias)]
            self._views = [compiled.Views(layers), compiled.Views(norms)]

    def forward(self, x: Tensor, frozen: bool = False, live: Tensor | None = None) -> Tensor:
        """With `frozen`, gradients reach the input but not the weights."""
        if not (self._views and x.dim() == 2 and x.dtype is torch.float32):
            return self.by_layers(x, frozen, live)
        layers, norms = self._views
        running = [t for norm in self._norms for t in (norm.mean, norm.variance)]
        momentum = MOMENTUM if torch.is_grad_enabled() else 0.0
        tanh = self.activation == "tanh"
        plain = partial(self.by_layers, frozen=frozen, live=live, again=True)
        return BatchNormed(layers, norms, running, live, tanh, momentum, EPSILON, plain)(x, frozen)

    def by_layers(
        self, x: Tensor, frozen: bool = False, live: Tensor | None = None, again: bool = False
    ) -> Tensor:
        if self.first:
            x = self.first.forward(x, frozen, live, again)
        for index, layer in enumerate(self.layers):
            x = layer.forward(x, frozen)
            if self.norms:
                x = self.norms[index].forward(x, frozen, live, again)
            x = x.tanh() if self.activation == "tanh" else x.relu()
        return self.last.forward(x, frozen)

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Rescales each unit's weights to length 1."""
        for layer in (*self.layers, self.last):
            layer.weight.div_(layer.weight.norm(dim=1, keepdim=True).clamp_(min=1e-12))
