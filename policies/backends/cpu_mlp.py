"""A bare MLP that is too wide or too deep for the C kernels, computed faster than by its `forward`.

numpy's tanh is up to eight times as fast as torch's, and wide products can take oneDNN or bf16.
Autograd can follow neither, so the whole stack is one node.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from policies.backends.compiled import Views, as_array, plain_mlp, second_derivative
from policies.config import Activation
from policies.networks.mlp import MLP

# From this many multiplications, oneDNN's product is up to twice as fast as the default one on
# AMD cores, and slower on Intel's. From twice as many, converting to bf16 pays.
_WIDE = 2**21
# Up to this many, a product costs less than torch's call of it, and numpy keeps to one thread.
_NARROW = 2**18
_CPU = Path("/proc/cpuinfo")
_ONEDNN = torch.backends.mkldnn.is_available() and _CPU.exists() and "AMD" in _CPU.read_text()


class FusedForward:
    """In place of the `forward` of `mlp`."""

    def __init__(self, mlp: MLP) -> None:
        self.mlp, self.views = mlp, Views(mlp.tensors)
        self.most_numpy_rows = _NARROW // max(map(Tensor.numel, mlp.tensors))

    def __call__(self, x: Tensor, frozen: bool = False) -> Tensor:
        mlp = self.mlp
        if x.dim() != 2:
            return MLP.forward(mlp, x, frozen)
        if torch.is_grad_enabled():
            tensors = [t.detach() for t in mlp.tensors] if frozen else mlp.tensors
            return FusedMLP.apply(x, (mlp.activation, mlp.bf16), *tensors)
        if x.shape[0] <= self.most_numpy_rows:
            return torch.from_numpy(_numpy_mlp(as_array(x), mlp.activation, self.views.arrays()))
        return _layer_outputs(x, mlp.activation, mlp.bf16, mlp.tensors)[-1]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, bf16: bool) -> Tensor:
    if x.shape[0] * weight.numel() < _WIDE or min(weight.shape) < 64 or x.dtype != torch.float32:
        return nn.functional.linear(x, weight, bias)
    if bf16 and x.shape[0] * weight.numel() >= 2 * _WIDE:
        half = None if bias is None else bias.bfloat16()
        return nn.functional.linear(x.bfloat16(), weight.bfloat16(), half).float()
    if _ONEDNN:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


def _layer_outputs(
    x: Tensor, activation: Activation, bf16: bool, tensors: Sequence[Tensor]
) -> list[Tensor]:
    """The input and every layer's output."""
    outputs = [x]
    for index in range(0, len(tensors) - 2, 2):
        weight, bias = tensors[index], tensors[index + 1]
        x = _linear(x, weight, bias, bf16)
        if activation == "relu":
            x.relu_()
        else:
            np.tanh(array := x.numpy(), out=array)
        outputs.append(x)
    outputs.append(nn.functional.linear(x, tensors[-2], tensors[-1]))
    return outputs


def _numpy_mlp(x: np.ndarray, activation: Activation, arrays: Sequence[np.ndarray]) -> np.ndarray:
    for index in range(0, len(arrays), 2):
        if index:
            x = np.tanh(x, out=x) if activation == "tanh" else np.maximum(x, 0, out=x)
        x = x.dot(arrays[index].T)
        x += arrays[index + 1]
    return x


class FusedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, how: tuple[Activation, bool], *tensors: Tensor) -> Tensor:
        """`how` is the activation, and whether to use bf16."""
        *inputs, output = _layer_outputs(x, *how, tensors)
        ctx.how = how
        ctx.save_for_backward(*inputs, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed, (activation, bf16) = ctx.saved_tensors, ctx.needs_input_grad, ctx.how
        depth = len(saved) // 3
        if torch.is_grad_enabled():
            output = plain_mlp(saved[0], activation, *saved[depth:])
            return second_derivative(output, saved[0], saved[depth:], needed, grad)
        grads: list[Tensor | None] = [None] * len(needed)
        for layer in reversed(range(depth)):
            x, weight = saved[layer], saved[depth + 2 * layer]
            if needed[2 + 2 * layer]:
                grads[2 + 2 * layer], grads[3 + 2 * layer] = _by_weight(grad, x, bf16), grad.sum(0)
            if layer or needed[0]:
                grad = _linear(grad, weight.t(), None, bf16)
            if layer and activation == "tanh":
                grad = torch.ops.aten.tanh_backward.default(grad, x)
            elif layer:
                grad = torch.ops.aten.threshold_backward.default(grad, x, 0)
            elif needed[0]:
                grads[0] = grad
        return tuple(grads)


def _by_weight(grad: Tensor, x: Tensor, bf16: bool) -> Tensor:
    if min(x.shape[1], grad.shape[1]) >= 128:
        return _linear(grad.t(), x.t(), None, bf16)
    # The product is several times faster with its narrow side first.
    return x.t().mm(grad).t() if x.shape[1] < grad.shape[1] else grad.t().mm(x)
