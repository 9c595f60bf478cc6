"""Fits the user's own modules into our networks.

They run in evaluation mode, so that acting and learning compute the same thing. One with
`training_mode = True` is in training mode during a gradient step, where the algorithm allows it.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from policies.config import ModelConfig
from policies.errors import UsageError
from policies.networks.layers import Layer
from policies.networks.mlp import MLP

TRIAL_ROWS = 3


class CustomModule(nn.Module):
    """`make(given)`, tried on `example`, from which it learns its `size`."""

    def __init__(self, key: str, make: Callable[[Any], Any], given: Any, example: Any) -> None:
        super().__init__()
        try:
            self.module = make(given).eval()
            with torch.no_grad():
                shape = tuple(self.module(example).shape)
        except Exception as error:
            raise UsageError(
                f"`{key}` must be a torch module that is made from {given}, and turns such inputs "
                f"into one tensor. It gave {type(error).__name__}: {error}"
            ) from error
        if len(shape) != 2 or shape[0] != TRIAL_ROWS:
            raise UsageError(
                f"`{key}` must return [N, features]. For N = {TRIAL_ROWS} it returned {shape}."
            )
        self.size = shape[1]

    def forward(self, x: Any) -> Tensor:
        return self.module(x)


def custom_encoder(
    make: Callable[[Any], Any], shapes: Mapping[str, tuple[int, ...]]
) -> CustomModule:
    example = {name: torch.zeros(TRIAL_ROWS, *shape) for name, shape in shapes.items()}
    return CustomModule("model.encoder", make, dict(shapes), example)


class CustomMLP(nn.Module):
    """An MLP whose hidden layers are the user's."""

    def __init__(
        self, make: Callable[[Any], Any], inputs: int, outputs: int, gain: float, noise: float
    ) -> None:
        super().__init__()
        self.hidden = CustomModule("model.network", make, inputs, torch.zeros(TRIAL_ROWS, inputs))
        self.last = Layer(self.hidden.size, outputs, gain, noise)

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        if frozen:
            detached = {name: tensor.detach() for name, tensor in self.named_parameters()}
            return torch.func.functional_call(self, detached, (x,))
        return self.last(self.hidden(x))


def make_mlp(config: ModelConfig, inputs: int, outputs: int, gain: float) -> MLP | CustomMLP:
    """The layers from features to a policy's or a critic's outputs."""
    if config.custom.network:
        return CustomMLP(config.custom.network, inputs, outputs, gain, config.weight_noise)
    norm: Literal["layer", "none"] = "layer" if config.layer_norm else "none"
    return MLP(inputs, config.hidden, outputs, config.activation, gain, norm, config.weight_noise)
