"""The dense stack that every network here is built from."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from policies.design import Activation

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)
HIDDEN_GAIN = 2**0.5


def initialized(layer: Layer, gain: float = HIDDEN_GAIN) -> Layer:
    """Orthogonal weights and zero biases (Engstrom et al. 2020)."""
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class Tower(nn.Module):
    """Linear layers with an activation between them: `[N, inputs]` to `[N, outputs]`."""

    def __init__(
        self, inputs: int, hidden: Sequence[int], outputs: int, activation: Activation, gain: float
    ) -> None:
        super().__init__()
        self.activation = activation
        layers = [initialized(nn.Linear(*sizes)) for sizes in pairwise([inputs, *hidden])]
        self.last = initialized(nn.Linear([inputs, *hidden][-1], outputs), gain)
        self.hidden = nn.ModuleList(layers)
        self._tensors = [t for layer in [*layers, self.last] for t in (layer.weight, layer.bias)]

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """With `frozen`, gradients reach the input but not the weights."""
        tensors = [t.detach() for t in self._tensors] if frozen else self._tensors
        if not x.is_cpu or torch.compiler.is_compiling():
            return plain_tower(x, self.activation, *tensors)
        if torch.is_grad_enabled():
            return _FusedTower.apply(x, self.activation, *tensors)
        return _run(x, self.activation, tensors)[-1]

    def plain(self, x: Tensor) -> Tensor:
        """Slower on a CPU, but its gradient can be differentiated again."""
        return plain_tower(x, self.activation, *self._tensors)


def plain_tower(x: Tensor, activation: Activation, *tensors: Tensor) -> Tensor:
    """What a Tower computes. `tensors` are each layer's weight and bias in turn."""
    for weight, bias in zip(tensors[:-2:2], tensors[1:-2:2], strict=True):
        x = nn.functional.linear(x, weight, bias)
        x = x.tanh() if activation == "tanh" else x.relu()
    return nn.functional.linear(x, *tensors[-2:])


# The same on a CPU, faster. torch's tanh costs nearly four of its sigmoids, so we use
# tanh(x) = 2 sigmoid(2x) - 1, and a small network spends as long in autograd's bookkeeping as in
# arithmetic, so the whole stack is one node. Tests hold it to `plain_tower`.

_MINUS_ONE = torch.tensor(-1.0)
_WORTH_THE_SIGMOID = 4096


def _run(x: Tensor, activation: Activation, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The input and every layer's output."""
    outputs = [x]
    for index in range(0, len(tensors) - 2, 2):
        weight, bias = tensors[index], tensors[index + 1]
        if activation == "relu":
            x = nn.functional.linear(x, weight, bias).relu_()
        elif x.shape[0] * bias.shape[0] < _WORTH_THE_SIGMOID:
            x = nn.functional.linear(x, weight, bias).tanh_()
        else:
            x = torch.addmm(bias, x, weight.t(), beta=2, alpha=2).sigmoid_()
            torch.add(_MINUS_ONE, x, alpha=2, out=x)
        outputs.append(x)
    outputs.append(nn.functional.linear(x, tensors[-2], tensors[-1]))
    return outputs


class _FusedTower(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation, *tensors: Tensor) -> Tensor:
        *inputs, output = _run(x, activation, tensors)
        ctx.activation = activation
        ctx.save_for_backward(*inputs, *tensors[::2])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        depth = len(saved) // 2
        grads: list[Tensor | None] = [None] * len(needed)
        for layer in reversed(range(depth)):
            x, weight = saved[layer], saved[depth + layer]
            if needed[2 + 2 * layer]:
                # The product is several times faster with its narrow side first.
                narrow = x.shape[1] < grad.shape[1]
                grads[2 + 2 * layer] = x.t().mm(grad).t() if narrow else grad.t().mm(x)
                grads[3 + 2 * layer] = grad.sum(0)
            if layer and ctx.activation == "tanh":
                grad = torch.ops.aten.tanh_backward.default(grad.mm(weight), x)
            elif layer:
                grad = torch.ops.aten.threshold_backward.default(grad.mm(weight), x, 0)
            elif needed[0]:
                grads[0] = grad.mm(weight)
        return tuple(grads)
