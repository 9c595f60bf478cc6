"""Adam on one flat tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def flatten_parameters(parameters: Sequence[Tensor]) -> Tensor:
    """Makes the parameters views of one new tensor, and returns it."""
    flat = torch.cat([parameter.detach().flatten() for parameter in parameters])
    for parameter, view in zip(
        parameters, flat.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.data = view.view_as(parameter)
    return flat


class Adam:
    """Clips the gradient's norm and takes an Adam step, or none if anything is not finite.

    One tensor and torch's fused kernel halve the cost of a small network's step, and decide
    whether to skip it on the device. `torch.optim` would also add seconds of imports to a start.
    """

    def __init__(self, module: nn.Module, max_grad_norm: float, eps: float = 1e-5) -> None:
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._tensors: list[Tensor] = list(self.parameters.values())
        self.flat = flatten_parameters(self._tensors)
        # An operation on a Python number first makes a tensor of it, at twice its own cost.
        self._one, self.max_grad_norm = self.flat.new_tensor([1, max_grad_norm])
        self.eps = eps
        self.state = {
            "mean": torch.zeros_like(self.flat),
            "square": torch.zeros_like(self.flat),
            "step": self.flat.new_zeros(()),
            "skipped": self.flat.new_zeros(()),
        }
        self.grad_norm = self.flat.new_zeros(())

    def gradients(self, loss: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(loss, self._tensors, materialize_grads=True)

    def apply(self, gradients: Sequence[Tensor], lr: Any, loss: Tensor | None = None) -> None:
        state = self.state
        flat = torch._C._nn.flatten_dense_tensors(list(gradients))
        torch.sqrt(flat.dot(flat), out=self.grad_norm)
        suspect = self.grad_norm if loss is None else self.grad_norm + loss.detach()
        skip = (suspect - suspect).nan_to_num_(1)  # 0, or 1 for NaN and infinity
        state["step"] += self._one - skip
        state["skipped"] += skip
        torch._fused_adam_(
            [self.flat], [flat], [state["mean"]], [state["square"]], [], [state["step"]],
            lr=lr, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=self.eps,
            amsgrad=False, maximize=False,
            grad_scale=(self.grad_norm / self.max_grad_norm).clamp_(self._one), found_inf=skip,
        )  # fmt: skip

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.state.items()}

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(torch.tensor(arrays[name]))
