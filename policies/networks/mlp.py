"""The dense stack that every network here is built from."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from policies.backends import compiled, cpu_mlp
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
        self.dense: compiled.Dense | None = None

    def use_kernels(self) -> None:
        if compiled.can_compute(self._tensors):
            self.dense = compiled.Dense(self._tensors, self.activation)

    def only_acts(self) -> None:
        """From now on no gradient is taken, and the weights change only in place."""
        arrays = [tensor.detach().numpy() for tensor in self._tensors]
        self._arrays = [(w.T, b) for w, b in zip(arrays[::2], arrays[1::2], strict=True)]
        self._most_rows = cpu_mlp.NARROW // max(array.size for array in arrays)

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """With `frozen`, gradients reach the input but not the weights."""
        dense = self.dense if x.dtype is torch.float32 and x.dim() == 2 else None
        if dense and not torch.is_grad_enabled():
            return torch.from_numpy(dense(compiled.as_array(x)))
        if self._arrays and x.shape[0] <= self._most_rows:
            return torch.from_numpy(cpu_mlp.numpy_mlp(x.numpy(), self.activation, self._arrays))
        tensors = [t.detach() for t in self._tensors] if frozen else self._tensors
        if dense:
            return compiled.CompiledMLP.apply(x, (dense, plain_mlp), *tensors)
        if not x.is_cpu or torch.compiler.is_compiling():
            return plain_mlp(x, self.activation, *tensors)
        if torch.is_grad_enabled():
            return cpu_mlp.FusedMLP.apply(x, (self.activation, self.bf16, plain_mlp), *tensors)
        return cpu_mlp.layer_outputs(x, self.activation, self.bf16, tensors)[-1]

    def plain(self, x: Tensor) -> Tensor:
        """Faster than `forward` where the gradient will be differentiated again."""
        return plain_mlp(x, self.activation, *self._tensors)


def plain_mlp(x: Tensor, activation: Activation, *tensors: Tensor) -> Tensor:
    """What an MLP computes. `tensors` are each layer's weight and bias in turn."""
    for weight, bias in zip(tensors[:-2:2], tensors[1:-2:2], strict=True):
        x = nn.functional.linear(x, weight, bias)
        x = x.tanh() if activation == "tanh" else x.relu()
    return nn.functional.linear(x, *tensors[-2:])
