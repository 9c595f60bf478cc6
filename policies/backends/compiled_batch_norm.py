"""An MLP with batch norm as one autograd node, computed by the C kernels."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from policies.backends import compiled
from policies.backends.compiled import Views, as_array, empty, second_derivative
from policies.networks.layers import EPSILON, MOMENTUM
from policies.networks.mlp import MLP

# As the kernels take it: the layers, whether the activation is tanh, and the norms.
Network = tuple[tuple[np.ndarray, ...], bool, Any]


class BatchNormedForward:
    """In place of the `forward` of `mlp`."""

    def __init__(self, mlp: MLP) -> None:
        self.mlp = mlp
        self.norms: list[Any] = [mlp.first, *mlp.norms]
        self.layer_views = Views(mlp.tensors)
        self.norm_views = Views([t for norm in self.norms for t in (norm.weight, norm.bias)])

    def __call__(self, x: Tensor, frozen: bool = False, live: Tensor | None = None) -> Tensor:
        if x.dim() != 2 or x.dtype is not torch.float32:
            return MLP.forward(self.mlp, x, frozen, live)
        if not torch.is_grad_enabled():
            return _forward(x, self._described(live, momentum=0.0))[0]
        plain = partial(MLP.forward, self.mlp, frozen=frozen, live=live, again=True)
        tensors = [] if frozen else [*self.layer_views.tensors, *self.norm_views.tensors]
        return _Node.apply(x, (self._described(live, MOMENTUM), plain), *tensors)

    def _described(self, live: Tensor | None, momentum: float) -> Network:
        """The running statistics follow the `live` rows' by `momentum`."""
        rows = None if live is None else as_array(live)
        running = tuple(t.numpy() for norm in self.norms for t in (norm.mean, norm.variance))
        norms = self.norm_views.arrays(), running, rows, momentum, EPSILON
        return self.layer_views.arrays(), self.mlp.activation == "tanh", norms


def _forward(x: Tensor, network: Network) -> tuple[Tensor, np.ndarray]:
    """The output, and what the backward pass needs."""
    layers = network[0]
    output = empty(len(x), len(layers[-1]))
    saved = empty(int(compiled.kernels.normed_size(layers, len(x))))
    compiled.kernels.normed_forward(*network, as_array(x), output, saved, torch.get_num_threads())
    return torch.from_numpy(output), saved


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, how: tuple[Network, Any], *tensors: Tensor) -> Tensor:
        """`how` is the network, and the function of its plain form."""
        ctx.network, ctx.plain = how
        output, saved = _forward(x, ctx.network)
        ctx.save_for_backward(torch.from_numpy(saved), x, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed, (saved, x, *tensors) = ctx.needs_input_grad, ctx.saved_tensors
        if torch.is_grad_enabled():
            return second_derivative(ctx.plain(x), x, tensors, needed, grad)
        found = tuple(empty(*tensor.shape) for tensor in tensors)
        by_layers, by_norms = found[: len(found) // 2] or None, found[len(found) // 2 :] or None
        by_input = empty(*x.shape) if needed[0] else None
        network: Network = ctx.network
        threads = torch.get_num_threads()
        compiled.kernels.normed_backward(
            *network, saved.numpy(), as_array(grad), by_layers, by_norms, by_input, threads
        )
        return tuple(None if a is None else torch.from_numpy(a) for a in (by_input, None, *found))
