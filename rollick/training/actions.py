"""Names the entries of an action, and finds those that stay at a bound. It imports no torch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from policies.parts import name_of
from policies.spec import Spec

# An action is at a bound if it is this close to it, in halves of its range. A tanh never arrives.
AT_BOUND, AT_BOUND_SQUASHED = 1e-3, 0.1
# It is pinned there if that holds in this share of at least this many decisions.
PINNED, FEWEST_DECISIONS = 0.9, 50
SIDES = "lower", "upper"
SQUASHED_HEADS = "squashed", "deterministic"


class Pinned(NamedTuple):
    """The continuous `entry` of a group's action was at one bound in a `share` of the steps.

    `side` is 0 for the lower one. `bound` is in the environment's units. It may be only an end of
    the range, which a squashed policy cannot leave.
    """

    group: str
    entry: int
    name: str
    side: int
    bound: float
    share: float
    is_of_range: bool
    is_squashed: bool

    def __str__(self) -> str:
        end = "the {} end of `action_range`" if self.is_of_range else "its {} bound"
        place = f"{end.format(SIDES[self.side])}, {self.bound:g}"
        near = "at or near" if self.is_squashed else "at"
        return f"{self.name} is {near} {place}, in {self.share:.0%} of the steps"


def entry_name(name: str, shape: tuple[int, ...], index: int) -> str:
    """How Python would reach the entry with this flat index in the array `name`."""
    if np.prod(shape) == 1:
        return name
    return f"{name}[{', '.join(map(str, np.unravel_index(index, shape)))}]"


def action_names(spec: Spec, discrete: bool) -> list[str]:
    """Of the discrete branches, or of the continuous entries."""
    if spec.table:
        return [column.name for column in spec.table.action if bool(column.values) == discrete]
    return [
        entry_name(name_of("action", control.path), control.shape, index)
        for control in spec.controls
        for index in range(len(control.sizes if discrete else control.low))
    ]


def shares_at(limits: np.ndarray, continuous: np.ndarray, near: float = AT_BOUND) -> np.ndarray:
    """`[2, C]`, from actions `[N, C]` on our scale. Equal limits leave no choice, and give 0."""
    low, high = limits
    at_limits = np.stack([continuous <= low + near, continuous >= high - near])
    shares: np.ndarray = at_limits.mean(1) * (low < high)
    return shares


def pinned_entries(
    group: str, spec: Spec, head: str, continuous: np.ndarray, prefix: str
) -> Iterator[Pinned]:
    """Bang-bang control, which moves between the two bounds, is not pinned."""
    if len(continuous) < FEWEST_DECISIONS:
        return
    limits, near = spec.limits, AT_BOUND
    if is_squashed := head in SQUASHED_HEADS:
        limits, near = limits.clip(-1, 1), AT_BOUND_SQUASHED
    shares, is_of_range = shares_at(limits, continuous, near), ~np.isclose(limits, spec.limits)
    bounds = np.where(is_of_range, spec.range, spec.scaling[2:])
    names = action_names(spec, discrete=False)
    for entry, side in np.argwhere(shares.T >= PINNED).tolist():
        bound, share, is_end = (one[side, entry].item() for one in (bounds, shares, is_of_range))
        yield Pinned(group, entry, prefix + names[entry], side, bound, share, is_end, is_squashed)
