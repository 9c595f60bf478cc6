"""An MLP with batch norm as one autograd node, computed by the C kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from policies.backends import compiled
from policies.backends.compiled import Views, as_array, empty
from policies.backends.cpu_mlp import second_derivative

# As the kernels take it: the layers, whether the activation is tanh, and the norms.
Network = tuple[tuple[np.ndarray, ...], bool, Any]


class BatchNormed(NamedTuple):
    """`layers` and `norms` have each one's weight and bias in turn, and `running` each norm's mean
    and variance. Those follow the `live` rows' by `momentum`, or without `live` standardise.
    `plain(x)` is the plain form.
    """

    layers: Views
    norms: Views
    running: Sequence[Tensor]
    live: Tensor | None
    tanh: bool
    momentum: float
    epsilon: float
    plain: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, frozen: bool) -> Tensor:
        if not torch.is_grad_enabled():
            return self.forward(x, self.described())[0]
        tensors = [*self.layers.tensors, *self.norms.tensors]
        return _Node.apply(x, self, *(() if frozen else tensors))

    def described(self) -> Network:
        live = None if self.live is None else as_array(self.live)
        running = tuple(tensor.numpy() for tensor in self.running)
        norms = self.norms.arrays(), running, live, self.momentum, self.epsilon
        return self.layers.arrays(), self.tanh, norms

    def forward(self, x: Tensor, network: Network) -> tuple[Tensor, np.ndarray]:
        output = empty(len(x), len(self.layers.tensors[-1]))
        saved = empty(int(compiled.kernels.normed_size(network[0], len(x))))
        compiled.kernels.normed_forward(
            *network, as_array(x), output, saved, torch.get_num_threads()
        )
        return torch.from_numpy(output), saved


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, normed: BatchNormed, *tensors: Tensor) -> Tensor:
        ctx.plain, ctx.network = normed.plain, normed.described()
        output, saved = normed.forward(x, ctx.network)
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
