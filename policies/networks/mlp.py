"""The dense stack that every network here is built from."""

from collections.abc import Sequence
from itertools import compress, pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from policies.config import Activation

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)
HIDDEN_GAIN = 2**0.5


def initialized(layer: Layer, gain: float = HIDDEN_GAIN) -> Layer:
    """Orthogonal weights and zero biases (Engstrom et al. 2020)."""
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class MLP(nn.Module):
    """Linear layers with an activation between them: `[N, inputs]` to `[N, outputs]`."""

    def __init__(
        self, inputs: int, hidden: Sequence[int], outputs: int, activation: Activation, gain: float
    ) -> None:
        super().__init__()
        self.activation, self.bf16 = activation, False
        layers = [initialized(nn.Linear(*sizes)) for sizes in pairwise([inputs, *hidden])]
        self.last = initialized(nn.Linear([inputs, *hidden][-1], outputs), gain)
        self.hidden = nn.ModuleList(layers)
        self._tensors = [t for layer in [*layers, self.last] for t in (layer.weight, layer.bias)]
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._most_rows = -1

    def only_acts(self) -> None:
        """From now on no gradient is taken, and the weights change only in place."""
        arrays = [tensor.detach().numpy() for tensor in self._tensors]
        self._arrays = [(w.T, b) for w, b in zip(arrays[::2], arrays[1::2], strict=True)]
        self._most_rows = _NARROW // max(array.size for array in arrays)

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """With `frozen`, gradients reach the input but not the weights."""
        if self._arrays and x.shape[0] <= self._most_rows:
            return torch.from_numpy(_run_small(x.numpy(), self.activation, self._arrays))
        tensors = [t.detach() for t in self._tensors] if frozen else self._tensors
        if not x.is_cpu or torch.compiler.is_compiling():
            return plain_mlp(x, self.activation, *tensors)
        if torch.is_grad_enabled():
            return _FusedMLP.apply(x, (self.activation, self.bf16), *tensors)
        return _run(x, self.activation, self.bf16, tensors)[-1]

    def plain(self, x: Tensor) -> Tensor:
        """Faster than `forward` where the gradient will be differentiated again."""
        return plain_mlp(x, self.activation, *self._tensors)


def plain_mlp(x: Tensor, activation: Activation, *tensors: Tensor) -> Tensor:
    """What an MLP computes. `tensors` are each layer's weight and bias in turn."""
    for weight, bias in zip(tensors[:-2:2], tensors[1:-2:2], strict=True):
        x = nn.functional.linear(x, weight, bias)
        x = x.tanh() if activation == "tanh" else x.relu()
    return nn.functional.linear(x, *tensors[-2:])


# The same on a CPU, faster. numpy's tanh is up to eight times as fast as torch's, and a small
# network spends as long in autograd's bookkeeping as in arithmetic, so the whole stack is one node.
# Tests hold it to `plain_mlp`.

# From this many multiplications, oneDNN's product is up to twice as fast as the default one on
# AMD cores, and slower on Intel's. From twice as many, converting to bf16 pays.
_WIDE = 2**21
# Up to this many, a product costs less than torch's call of it, and numpy keeps to one thread.
_NARROW = 2**18
_CPU = Path("/proc/cpuinfo")
_ONEDNN = torch.backends.mkldnn.is_available() and _CPU.exists() and "AMD" in _CPU.read_text()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, bf16: bool) -> Tensor:
    if x.shape[0] * weight.numel() < _WIDE or min(weight.shape) < 64 or x.dtype != torch.float32:
        return nn.functional.linear(x, weight, bias)
    if bf16 and x.shape[0] * weight.numel() >= 2 * _WIDE:
        half = None if bias is None else bias.bfloat16()
        return nn.functional.linear(x.bfloat16(), weight.bfloat16(), half).float()
    if _ONEDNN:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


def _run(x: Tensor, activation: Activation, bf16: bool, tensors: Sequence[Tensor]) -> list[Tensor]:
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


def _run_small(
    x: np.ndarray, activation: Activation, layers: Sequence[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    for depth, (weight, bias) in enumerate(layers):
        if depth:
            x = np.tanh(x, out=x) if activation == "tanh" else np.maximum(x, 0, out=x)
        x = x.dot(weight)
        x += bias
    return x


class _FusedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, how: tuple[Activation, bool], *tensors: Tensor) -> Tensor:
        *inputs, output = _run(x, *how, tensors)
        ctx.how = how
        ctx.save_for_backward(*inputs, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed, (activation, bf16) = ctx.saved_tensors, ctx.needs_input_grad, ctx.how
        depth = len(saved) // 3
        if torch.is_grad_enabled():  # for a second derivative, which the code below would miss
            sources: list[Any] = [saved[0], None, *saved[depth:]]
            output = plain_mlp(saved[0], activation, *saved[depth:])
            wanted = list(compress(sources, needed))
            found = iter(torch.autograd.grad(output, wanted, grad, create_graph=True))
            return tuple(next(found) if need else None for need in needed)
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
