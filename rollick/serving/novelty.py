"""Tells where an observation is unlike those that a policy was trained on."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from policies.errors import UsageError
from policies.parts import Part, all_true
from policies.policy import Policy
from policies.table import Table, is_named, values_of
from rollick.serving.messages import LONGEST_NAME


class Range(NamedTuple):
    """`mean` and `reach` have an entry for each number of a vector, or each feature of a set."""

    part: Part
    mean: np.ndarray
    reach: np.ndarray


class Ranges:
    """Up to `far` standard deviations from training's mean, by the policy's own normalisers.

    Of an environment's categories, it holds those that training saw. A table lists its own.
    Images are not looked at: their statistics are by channel, where any small object is far.
    """

    def __init__(self, policy: Policy, far: float) -> None:
        self._ranges: list[Range] = []
        self._table = policy.spec.table
        self._categories: list[tuple[Part, list[np.ndarray]]] = []
        for part in () if self._table else policy.spec.seen:
            if (seen := policy.encoder.seen_of(part)) is not None and seen.any():
                self._categories.append((part, [one.numpy() for one in seen.split(part.sizes)]))
        for part in policy.spec.seen if math.isfinite(far) else ():
            normalizer = policy.encoder.normalizer_of(part)
            if normalizer is None or part.kind == "image":
                continue
            if normalizer.count < 2:
                raise UsageError(
                    f"This run has no statistics of {part.name}, so --fallback cannot tell what is "
                    "far from them. Train with `normalize_observations`, or give --far inf."
                )
            mean, variance = normalizer.mean.numpy(), normalizer.variance.numpy()
            rounding = normalizer.rounding().numpy()
            self._ranges.append(Range(part, mean, far * np.sqrt(variance + rounding)))

    def exceeded_by(self, obs: Mapping[str, np.ndarray]) -> str | None:
        """Says which number of one encoded observation is outside, if any is."""
        for part, seen in self._categories:
            for at, value in enumerate(obs[part.name][0].tolist()):
                if not seen[at][value]:
                    name = self._name(part, at) if seen[1:] else part.name
                    return f"{name} is {value + part.start[at]}, which training did not see."
        for part, mean, reach in self._ranges:
            rows = obs[part.name]
            if part.kind == "set":
                flags = obs[part.present] != 0 if part.present else rows.any(2)
                rows = rows[flags]
            if not all_true(within := np.abs(rows - mean) <= reach):
                row, at = np.argwhere(~within)[0]
                return (
                    f"{self._name(part, at)} is {rows[row, at]:.6g}, far from what training saw: "
                    f"outside {mean[at] - reach[at]:.6g} to {mean[at] + reach[at]:.6g}."
                )
        return None

    def _name(self, part: Part, at: int) -> str:
        if self._table:
            numbers = [column for column in self._table.observation if not column.values]
            return f"The column `{numbers[at].name}`"
        return f"{'Feature' if part.kind == 'set' else 'Entry'} {at} of {part.name}"


def with_known_categories(table: Table, row: Any) -> tuple[Any, dict[str, Any]]:
    """The row with a known category in place of each new one, and the new ones by column.

    So the rest of it can be checked as usual. What is no category at all is left in, and refused.
    """
    values, new = list(values_of(row, table.observation)), {}
    for at, column in enumerate(table.observation):
        if column.values and _is_category(values[at]):
            try:
                column.index(values[at])
            except UsageError:
                new[column.name], values[at] = values[at], column.values[0]
    if not is_named(row):
        return values, new
    keys = values_of({key: key for key in row}, table.observation)
    return row | dict(zip(keys, values, strict=True)), new


def _is_category(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip()) and len(value) <= LONGEST_NAME
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
