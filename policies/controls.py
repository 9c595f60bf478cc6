"""One leaf of an action, and its conversion between our arrays and the environment's values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from policies.parts import Part, Path, name_of

# Of float64's 16 digits, those that survive the way to our scale and back.
EXACT_DIGITS = 14


@dataclass(frozen=True)
class Control:
    """One leaf of an action: discrete if it has `sizes`, else continuous from `low` to `high`.

    `plain` marks a `Discrete`, which an environment receives as a Python int. `range` has the
    lowest and highest values that are -1 and 1 on our scale, where those are not the bounds.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: str
    sizes: tuple[int, ...] = ()
    start: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    plain: bool = False
    range: tuple[tuple[float, ...], ...] = field(default=(), compare=False)

    @cached_property
    def scaling(self) -> np.ndarray:
        """`[4, C]`: centre, half-width and the two bounds. Unless bounded, the half-width is 1."""
        low, high = np.array(self.range or (self.low, self.high))
        bounded = np.isfinite(low) & np.isfinite(high)
        lower, upper = np.where(np.isfinite(low), low, 0), np.where(np.isfinite(high), high, 0)
        centre = np.where(bounded, (lower + upper) / 2, lower + upper)
        half = np.where(bounded & (upper > lower), (upper - lower) / 2, 1)
        return np.stack([centre, half, self.low, self.high])

    @cached_property
    def _scaling_rows(self) -> tuple[np.ndarray, ...]:
        return tuple(self.scaling)

    def decode(self, values: np.ndarray) -> list[Any]:
        """Our `[N, size]` values as the `N` that the environment takes."""
        if self.plain:
            choices: list[int] = values.ravel().tolist()
            return [choice + self.start[0] for choice in choices] if self.start[0] else choices
        array = self.decode_batch(values)
        return [array[index, ...] for index in range(len(array))]

    def decode_batch(self, values: np.ndarray) -> np.ndarray:
        """The same as one array, `[N, *shape]`.

        Values of float64 are a script's. Its 7 must arrive as 7, since a simulator may round down.
        """
        if self.sizes:
            values = values + self.start if any(self.start) else values
        else:
            centre, half, low, high = self._scaling_rows
            amounts = centre + half * values
            if values.dtype == np.float64:
                amounts = _without_rounding_error(amounts, centre)
            values = np.minimum(np.maximum(amounts, low), high)
        return values.astype(self.dtype).reshape(len(values), *self.shape)

    def encode(self, actions: Sequence[Any], dtype: str = "float32") -> np.ndarray:
        """The reverse of `decode`, from whole actions. Continuous values are cut to the bounds."""
        kind: Any = "category" if self.sizes else "vector"
        dtype = "int64" if self.sizes else dtype
        part = Part("the action", self.path, kind, self.shape, dtype, self.sizes, self.start)
        if self.sizes:
            return part.encode(actions)
        centre, half, low, high = self.scaling
        return (part.encode(actions).clip(low, high) - centre) / half

    def __str__(self) -> str:
        place = name_of("action", self.path)
        if self.sizes:
            return f"{place}, {list(self.sizes)} choices from {list(self.start)}"
        return f"{place}, shape {self.shape} from {list(self.low)} to {list(self.high)}"


def _without_rounding_error(amounts: np.ndarray, centre: np.ndarray) -> np.ndarray:
    size = np.maximum(np.abs(amounts), np.abs(centre)).clip(min=1e-200)
    shift = 10 ** (EXACT_DIGITS - np.ceil(np.log10(size))).clip(min=0)
    rounded: np.ndarray = np.rint(amounts * shift) / shift
    return rounded


Decode = Callable[[Control, Any], Any]


def ranged(controls: Sequence[Control], ends: np.ndarray | None) -> tuple[Control, ...]:
    """Each with its part of the range `ends [2, C]`, or with None its bounds."""
    found, start = [], 0
    for control in controls:
        own = () if ends is None else ends[:, start : (start := start + len(control.low))]
        pair = tuple(tuple(map(float, side)) for side in own)
        found.append(replace(control, range=() if pair == (control.low, control.high) else pair))
    return tuple(found)


def rescaled(continuous: np.ndarray, was: np.ndarray, now: np.ndarray) -> np.ndarray:
    """The same actions `[N, C]` under another `scaling`."""
    if np.array_equal(was, now):
        return continuous
    values: np.ndarray = (was[0] + was[1] * continuous - now[0]) / now[1]
    return values.astype(np.float32)


def nest(nesting: Any, leaves: list[list[Any]]) -> list[Any]:
    if isinstance(nesting, int):
        return leaves[nesting]
    if isinstance(nesting, dict):
        rows = zip(*(nest(child, leaves) for child in nesting.values()), strict=True)
        return [dict(zip(nesting, row, strict=True)) for row in rows]
    return list(zip(*(nest(child, leaves) for child in nesting), strict=True))
