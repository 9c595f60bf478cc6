"""Adam on flat tensors, one for each group of parameters."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from policies import data_parallel
from policies.backends import compiled

# On a GPU each parameter starts at a multiple of this many floats, 16 bytes. The fast matrix and
# convolution kernels need that.
ALIGNMENT = {"cuda": 4}
EPSILON = 1e-5
MAIN, ADDED = "main", "losses"


@dataclass(frozen=True)
class ParameterGroup:
    """Modules or parameters that step together.

    `lr` is their rate at the start, by default the run's, and follows its schedule. `weight_decay`
    is decoupled from the gradient (Loshchilov and Hutter 2019).
    """

    members: Iterable[nn.Module | Tensor] = ()
    lr: float | None = None
    weight_decay: float = 0.0

    def tensors(self) -> list[Tensor]:
        members = [self.members] if isinstance(self.members, nn.Module) else self.members
        found = (m.parameters() if isinstance(m, nn.Module) else [m] for m in members)
        return list({id(p): p for own in found for p in own if p.requires_grad}.values())


def gradients_of(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Zeros for an unused parameter. torch 2.9's `materialize_grads` has them require grad."""
    pairs = zip(torch.autograd.grad(loss, parameters, allow_unused=True), parameters, strict=True)
    return [torch.zeros_like(p) if gradient is None else gradient for gradient, p in pairs]


class Adam:
    """Clips the gradient's norm and takes an Adam step, or none if anything is not finite.

    One tensor and torch's fused kernel halve the cost of a small network's step, and decide
    whether to skip it on the device. `torch.optim` would also add seconds of imports to a start.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], max_grad_norm: float, weight_decay: float = 0.0
    ) -> None:
        self.parameters, self.weight_decay = parameters, weight_decay
        self._tensors: list[Tensor] = list(self.parameters.values())
        first = self._tensors[0]
        alignment = ALIGNMENT.get(first.device.type, 1)
        self._padding = [first.new_zeros(-p.numel() % alignment) for p in self._tensors]
        self._padded = any(map(len, self._padding))
        self.flat = self._joined([parameter.detach() for parameter in self._tensors])
        self._views = self.views(self.flat)
        for parameter, view in zip(self._tensors, self._views, strict=True):
            parameter.data = view
        self._addresses = list(map(Tensor.data_ptr, self._views))
        # An operation on a Python number first makes a tensor of it, at twice its own cost.
        self._one, self.max_grad_norm = self.flat.new_tensor([1, max_grad_norm])
        self.state = {
            "mean": torch.zeros_like(self.flat),
            "square": torch.zeros_like(self.flat),
            "step": self.flat.new_zeros(()),
            "skipped": self.flat.new_zeros(()),
        }
        self._arrays: tuple[np.ndarray, ...] = ()
        self._max_norm = max_grad_norm

    def use_kernels(self) -> None:
        self._arrays = tuple(tensor.numpy() for tensor in (self.flat, *self.state.values()))

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's part of a tensor that is laid out as `flat` is."""
        pairs = zip(self._pieces(flat), self._tensors, strict=True)
        return [piece.view_as(parameter) for piece, parameter in pairs]

    def reclaim(self) -> None:
        """Brings back parameters that a module has moved, as by assigning to their `data`.

        Outside `flat` they would stop learning.
        """
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            for parameter, view in zip(self._tensors, self._views, strict=True):
                parameter.data = view.copy_(parameter.detach())

    def apply(self, gradients: Sequence[Tensor], lr: Any, loss: Tensor | None = None) -> Tensor:
        """Returns the gradient's norm before the clip. Several learners step on their sum."""
        self.reclaim()
        state, flat = self.state, self._joined(gradients)
        if group := data_parallel.current():
            group.add_up_gradient(flat, 0.0 if loss is None else loss.detach())
            loss = None
        if self._arrays:
            number = 0.0 if loss is None else loss.item()
            return torch.scalar_tensor(self.compiled_step(flat.numpy(), lr, number))
        norm = flat.dot(flat).sqrt_()
        suspect = norm if loss is None else norm + loss.detach()
        skip = (suspect - suspect).nan_to_num_(1)  # 0, or 1 for NaN and infinity
        state["step"] += self._one - skip
        state["skipped"] += skip
        torch._fused_adamw_(
            [self.flat], [flat], [state["mean"]], [state["square"]], [], [state["step"]],
            lr=lr, beta1=0.9, beta2=0.999, weight_decay=self.weight_decay, eps=EPSILON,
            amsgrad=False, maximize=False,
            grad_scale=(norm / self.max_grad_norm).clamp_(self._one), found_inf=skip,
        )  # fmt: skip
        return norm

    def compiled_step(self, gradient: np.ndarray, lr: float, loss: float) -> float:
        """`apply` by the kernels, on a gradient that is laid out as `flat` is."""
        return compiled.kernels.adam(self.for_kernels(gradient, lr), loss, torch.get_num_threads())

    def for_kernels(self, gradient: np.ndarray, lr: float) -> tuple[Any, ...]:
        return self._arrays, gradient, lr, self.weight_decay, self._max_norm, EPSILON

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


class Optimizer:
    """An Adam for each named group of parameters. Each clips its own gradient.

    The group `main` has every parameter of the model and the update that no other group names.
    Those of the `added` losses move at every step.
    """

    def __init__(
        self,
        model: nn.Module,
        update: nn.Module,
        added: nn.Module,
        groups: Mapping[str, ParameterGroup],
        lr: float,
        max_grad_norm: float,
    ) -> None:
        self._modules = model, update, added
        # By `id`, so that a parameter counts once even if the user's module refers to it too.
        names: dict[int, str] = {}
        for prefix, module in zip(("", "update", "losses"), self._modules, strict=True):
            for name, parameter in module.named_parameters(prefix):
                names.setdefault(id(parameter), name)
        own = {names[id(p)]: p for m in self._modules for p in m.parameters() if p.requires_grad}
        owners = {name: ADDED if name.startswith("losses.") else MAIN for name in own}
        for group_name, group in groups.items():
            for tensor in group.tensors():
                if owners.get(name := names.get(id(tensor), "")) != MAIN:
                    raise ValueError(
                        f"a parameter of the group {group_name!r} is in another group too, is "
                        "frozen, or belongs to neither the model nor an attribute of the update"
                    )
                owners[name] = group_name
        self.parameters, self.device = own, next(iter(own.values())).device
        self.groups: dict[str, Adam] = {}
        self._rates: dict[str, float] = {}
        for group_name in dict.fromkeys([MAIN, *groups, ADDED]):
            group = groups.get(group_name, ParameterGroup())
            if members := {name: p for name, p in own.items() if owners[name] == group_name}:
                self.groups[group_name] = Adam(members, max_grad_norm, group.weight_decay)
                self._rates[group_name] = 1.0 if group.lr is None else group.lr / lr

    def stepping(self, groups: Collection[str] | None) -> tuple[str, ...]:
        """The groups that move in a step for which `groups` were asked."""
        if groups is None:
            return tuple(self.groups)
        asked = {groups} if isinstance(groups, str) else set(groups)
        if not asked or not asked <= self.groups.keys():
            raise ValueError(f"the parameter groups are {list(self.groups)}, not {groups!r}")
        return tuple(name for name in self.groups if name in asked or name == ADDED)

    def minimize(self, loss: Tensor, lr: Any, groups: Sequence[str]) -> Tensor:
        """Steps `groups` on the gradient of `loss`, and returns that gradient's norm."""
        parameters = [p for name in groups for p in self.groups[name].parameters.values()]
        found, norms = iter(gradients_of(loss, parameters)), []
        for name in groups:
            adam = self.groups[name]
            own = list(islice(found, len(adam.parameters)))
            norms.append(adam.apply(own, self._lr(name, lr), loss))
        return norms[0] if len(norms) == 1 else torch.stack(norms).norm()

    def gradients(self, loss: Tensor) -> dict[str, Tensor]:
        found = gradients_of(loss, list(self.parameters.values()))
        return dict(zip(self.parameters, found, strict=True))

    def apply(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        for name, adam in self.groups.items():
            adam.apply([gradients[key] for key in adam.parameters], self._lr(name, lr))

    def reclaim(self) -> None:
        for adam in self.groups.values():
            adam.reclaim()

    def _lr(self, group: str, lr: Any) -> Any:
        return lr if self._rates[group] == 1 else lr * self._rates[group]

    def counts(self) -> list[float]:
        """The steps taken and those skipped, by the group that has the most of each."""
        pairs = [torch.stack([a.state["step"], a.state["skipped"]]) for a in self.groups.values()]
        return torch.stack(pairs).amax(0).tolist()

    def moments(self) -> list[Tensor]:
        return [tensor for adam in self.groups.values() for tensor in adam.state.values()]

    def tensors(self) -> list[Tensor]:
        """All that a gradient step may change."""
        own = [*(adam.flat for adam in self.groups.values()), *self.moments()]
        frozen = [p for m in self._modules for p in m.parameters() if not p.requires_grad]
        return [*own, *frozen, *(buffer for module in self._modules for buffer in module.buffers())]

    def to_arrays(self) -> dict[str, Any]:
        """The state of `main` is at the top, as in checkpoints of version 1."""
        others = {name: adam.to_arrays() for name, adam in self.groups.items()}
        return others.pop(MAIN, {}) | {"groups": others}

    def load_arrays(self, arrays: Mapping[str, Any]) -> None:
        """A group that is new, or has other parameters now, starts afresh."""
        for name, adam in self.groups.items():
            saved = arrays if name == MAIN else arrays.get("groups", {}).get(name, {})
            if np.size(saved.get("mean", ())) == sum(p.numel() for p in adam.parameters.values()):
                adam.load_arrays(saved)
