"""Adam on one flat tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# On a GPU each parameter starts at a multiple of this many floats, 16 bytes. The fast matrix and
# convolution kernels need that.
ALIGNMENT = {"cuda": 4}


class Adam:
    """Clips the gradient's norm and takes an Adam step, or none if anything is not finite.

    One tensor and torch's fused kernel halve the cost of a small network's step, and decide
    whether to skip it on the device. `torch.optim` would also add seconds of imports to a start.
    """

    def __init__(self, module: nn.Module, max_grad_norm: float, eps: float = 1e-5) -> None:
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._tensors: list[Tensor] = list(self.parameters.values())
        self._module, first = module, self._tensors[0]
        alignment = ALIGNMENT.get(first.device.type, 1)
        self._padding = [first.new_zeros(-p.numel() % alignment) for p in self._tensors]
        self._padded = any(map(len, self._padding))
        self.flat = self._joined([parameter.detach() for parameter in self._tensors])
        for parameter, view in zip(self._tensors, self._pieces(self.flat), strict=True):
            parameter.data = view.view_as(parameter)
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

    def tensors(self) -> list[Tensor]:
        """All that a gradient step may change."""
        frozen = [p for p in self._module.parameters() if not p.requires_grad]
        return [self.flat, self.grad_norm, *self.state.values(), *frozen, *self._module.buffers()]

    def gradients(self, loss: Tensor) -> Sequence[Tensor]:
        """Zeros for an unused parameter. torch 2.9's `materialize_grads` has them require grad."""
        found = torch.autograd.grad(loss, self._tensors, allow_unused=True)
        pairs = zip(found, self._tensors, strict=True)
        return [torch.zeros_like(p) if gradient is None else gradient for gradient, p in pairs]

    def apply(self, gradients: Sequence[Tensor], lr: Any, loss: Tensor | None = None) -> None:
        state = self.state
        flat = self._joined(gradients)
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
        """Without the padding, so that they load on any device."""
        state = {k: torch.cat(self._pieces(t)) if t.dim() else t for k, t in self.state.items()}
        return {name: tensor.cpu().numpy().copy() for name, tensor in state.items()}

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        sizes = [parameter.numel() for parameter in self._tensors]
        for name, tensor in self.state.items():
            saved = torch.tensor(arrays[name]).to(tensor)
            tensor.copy_(self._joined(saved.split(sizes)) if tensor.dim() else saved)

    def _joined(self, pieces: Sequence[Tensor]) -> Tensor:
        """One piece for each parameter, laid out as `flat` is."""
        if self._padded:
            pieces = [tensor for pair in zip(pieces, self._padding, strict=True) for tensor in pair]
        return torch._C._nn.flatten_dense_tensors(list(pieces))

    def _pieces(self, flat: Tensor) -> tuple[Tensor, ...]:
        sizes = [t.numel() for pair in zip(self._tensors, self._padding, strict=True) for t in pair]
        return flat.split(sizes)[::2]
