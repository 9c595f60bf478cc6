"""Means of the numbers that gradient steps report."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# By name, a value for each sample, `[N]`, or one number.
Stats = Mapping[str, Tensor]
# Values are added up in bulk, which is far cheaper than at every step, once this many are waiting.
MOST_WAITING = 64
NO_GROUP = ""
# Values that are added up together: their group, whether they are single numbers, and their names.
Key = tuple[Any, ...]


class Statistics:
    """Sums stay on the device. A value counts only where its sample is live."""

    def __init__(self) -> None:
        self._waiting: dict[Key, list[tuple[list[Tensor], Tensor | None]]] = {}
        self._sums: dict[Key, Tensor] = {}
        self._totals: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)

    def add(self, group: str, stats: Stats, live: Tensor | None = None) -> None:
        """The tensors must not be written to afterwards."""
        if not stats:
            return
        key = group, live is None, *stats
        waiting = self._waiting.setdefault(key, [])
        waiting.append(([value.detach() for value in stats.values()], live))
        if len(waiting) >= MOST_WAITING:
            self._add_up(key)

    def add_sums(self, group: str, sums: Mapping[str, float], count: float) -> None:
        """For values that have been added up already, over `count` live samples."""
        for name, total in sums.items():
            before = self._totals[name].get(group, (0.0, 0.0))
            self._totals[name][group] = before[0] + total, before[1] + count

    def _add_up(self, key: Key) -> None:
        values, lives = zip(*self._waiting.pop(key), strict=True)
        if lives[0] is None:
            table = torch.stack([torch.stack(column) for column in zip(*values, strict=True)])
            live = torch.ones_like(table[0], dtype=torch.bool)
        else:
            table = torch.stack([_joined(column, lives) for column in zip(*values, strict=True)])
            live = torch.cat(lives)
        sums = torch.cat([torch.where(live, table, 0).sum(1), live.sum(0, keepdim=True)])
        self._sums[key] = self._sums[key] + sums if key in self._sums else sums

    def take(self) -> dict[str, dict[str, tuple[float, float]]]:
        """By name and group, the sum and the count since the last call. It reads the device."""
        for key in list(self._waiting):
            self._add_up(key)
        numbers = iter(torch.cat(list(self._sums.values())).tolist() if self._sums else ())
        for group, _, *names in self._sums:
            *sums, count = (next(numbers) for _ in range(len(names) + 1))
            self.add_sums(group, dict(zip(names, sums, strict=True)), count)
        totals, self._totals, self._sums = self._totals, defaultdict(dict), {}
        return totals


def _joined(values: tuple[Tensor, ...], lives: tuple[Tensor, ...]) -> Tensor:
    if not values[0].dim():
        values = tuple(value.expand_as(live) for value, live in zip(values, lives, strict=True))
    return torch.cat(values).float()
