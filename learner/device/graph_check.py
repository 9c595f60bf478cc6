"""Compares the replay of a recorded step with the plain step, from the same state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# Shares of the largest change that the step makes to a tensor. Some GPU kernels add in any order,
# so a replay may also differ by a multiple of what two plain steps differ by, up to a limit.
TOLERANCE, LARGEST_TOLERANCE = 1e-4, 2e-2
NOISE_FACTOR = 8


class Snapshot:
    """Copies on the CPU of `tensors`, and of the random state of the CPU and of their GPU."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self.values = tensors, _copies(tensors)
        gpus = {tensor.get_device() for tensor in tensors if tensor.is_cuda}
        self.generators = [torch.default_generator]
        self.generators += [torch.cuda.default_generators[gpu] for gpu in gpus]
        self.random = [generator.get_state() for generator in self.generators]

    def restore(self) -> None:
        for tensor, value in zip(self.tensors, self.values, strict=True):
            tensor.detach().copy_(value)
        for generator, state in zip(self.generators, self.random, strict=True):
            generator.set_state(state)


def varied(tensor: Tensor) -> Tensor:
    """Other values of the same kind. Rows move together, so each action stays within its mask."""
    tensor = tensor.roll(1, 0) if tensor.dim() else tensor
    return 0.75 * tensor + 2**-7 if tensor.is_floating_point() else tensor


def compare(plain: Callable[[], Any], replay: Callable[[], Any], start: Snapshot) -> Any:
    """Runs each from `start`, and raises if they differ. Keeps the replay's state and result."""
    ends, results = [], []
    for step in (plain, plain, replay):
        start.restore()
        result = step()
        results.append(_copies([x for x in tree_leaves(result) if isinstance(x, Tensor)]))
        ends.append(Snapshot(start.tensors))
    if not all(map(torch.equal, ends[0].random, ends[2].random)):
        raise RuntimeError("its replay does not draw the plain step's random numbers.")
    if len(results[0]) != len(results[2]) or not all(map(_agree, *results)):
        raise RuntimeError("its replay does not give the plain step's results.")
    if not all(map(_agree, *(end.values for end in ends), start.values)):
        raise RuntimeError("its replay does not make the plain step's update.")
    return result


def _agree(plain: Tensor, again: Tensor, replayed: Tensor, start: Tensor | int = 0) -> bool:
    if plain.shape != replayed.shape or not (plain.is_floating_point() and plain.numel()):
        return torch.equal(plain, replayed)
    change, noise = (float((plain - x).nan_to_num(0, 0, 0).abs().max()) for x in (start, again))
    allowed = min(TOLERANCE * change + NOISE_FACTOR * noise, LARGEST_TOLERANCE * change)
    rounding = 2 * torch.finfo(plain.dtype).eps
    return torch.allclose(replayed, plain, rounding, allowed, equal_nan=True)


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]
