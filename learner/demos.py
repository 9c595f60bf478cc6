"""Draws from one group's demonstrations."""

import torch
from torch import Tensor

from policies.policy import Inputs
from rollout.batch import Demos, map_arrays


class DemoSampler:
    def __init__(self, demos: Demos, device: torch.device) -> None:
        self.all = map_arrays(lambda array: torch.tensor(array, device=device), demos)
        self._chosen = torch.tensor(demos.live.nonzero()[0], device=device)

    def joined(self, other: "DemoSampler") -> "DemoSampler":
        both = map_arrays(lambda *parts: torch.cat(parts).cpu().numpy(), self.all, other.all)
        return DemoSampler(both, self._chosen.device)

    def rows(self, count: int) -> Demos:
        """`[count, ...]`, drawn with replacement, so that a small set serves too."""
        return self._at(self._starts(count))

    def windows(self, count: int, length: int, memory_size: int) -> tuple[Inputs, Demos]:
        """`count` runs of `length` rows, as `[length * count, ...]`, from a blank memory.

        A row stays live if its episode began inside the window, or half the window has warmed
        the memory.
        """
        row = torch.arange(length, device=self._chosen.device).unsqueeze(1)
        index = self._starts(count) + (row - length // 2)
        shown = self._at(index.flatten() % len(self.all.live))
        before = (index.flatten() - 1) % len(self.all.live)
        previous = self.all.continuous[before], self.all.discrete[before]
        warm = (shown.first.view(length, count).cumsum(0) > 0) | (row >= length // 2)
        memory = shown.continuous.new_zeros(count, memory_size)
        inputs = Inputs(shown.obs, shown.mask, shown.first, *previous, memory)
        return inputs, shown._replace(live=shown.live & warm.flatten())

    def _starts(self, count: int) -> Tensor:
        return self._chosen[torch.randint(len(self._chosen), (count,), device=self._chosen.device)]

    def _at(self, index: Tensor) -> Demos:
        return map_arrays(lambda tensor: tensor.index_select(0, index), self.all)
