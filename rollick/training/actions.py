"""Names the entries of an action, and finds those that stay at a bound. It imports no torch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from policies.parts import name_of
from policies.spec import Spec

# An action is at a bound if it is this close to it, in halves of its range.
AT_BOUND = 1e-3
# It is pinned there if that holds in this share of at least this many decisions.
PINNED, FEWEST_DECISIONS = 0.9, 50
SIDES = "lower", "upper"


class Pinned(NamedTuple):
    """The continuous `entry` of a group's action was at one bound in a `share` of the steps.

    `side` is 0 for the lower one. `bound` is in the environment's units.
    """

    group: str
    entry: int
    name: str
    side: int
    bound: float
    share: float

    def __str__(self) -> str:
        return (
            f"{self.name} is at its {SIDES[self.side]} bound, {self.bound:g}, "
            f"in {self.share:.0%} of the steps"
        )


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


def scaling_of(spec: Spec) -> np.ndarray:
    """`[4, C]`: the centre, the half-width and the two bounds of each continuous entry."""
    return np.concatenate([control.scaling for control in spec.controls], axis=1)


def shares_at_bounds(spec: Spec, continuous: np.ndarray) -> np.ndarray:
    """`[2, C]`, from actions `[N, C]` on our scale. Equal bounds leave no choice, and give 0."""
    low, high = spec.limits
    at_bounds = np.stack([continuous <= low + AT_BOUND, continuous >= high - AT_BOUND])
    shares: np.ndarray = at_bounds.mean(1) * (low < high)
    return shares


def pinned_entries(group: str, spec: Spec, continuous: np.ndarray, prefix: str) -> Iterator[Pinned]:
    """Bang-bang control, which moves between the two bounds, is not pinned."""
    if len(continuous) < FEWEST_DECISIONS:
        return
    shares, bounds = shares_at_bounds(spec, continuous), scaling_of(spec)[2:]
    names = action_names(spec, discrete=False)
    for index, side in np.argwhere(shares.T >= PINNED).tolist():
        bound, share = bounds[side, index].item(), shares[side, index].item()
        yield Pinned(group, index, prefix + names[index], side, bound, share)
