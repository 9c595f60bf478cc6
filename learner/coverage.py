"""How many logged steps show an action in situations like a given one.

A decision tree splits the logs into cells, in each of which the actions were chosen alike. An
action's count at a step is its share of that step's cell, times the number of similar steps.
"""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from policies.branches import Branches
from policies.spec import Spec
from rollout.batch import Demos

# The key under which a logged observation carries its cell and its number of similar steps.
COVERAGE_PART = "#coverage"
OBSERVATION_BINS, ACTION_BINS = 32, 8
# Wider observations, such as images, are similar only if they are equal.
MOST_COLUMNS = 128
SMALLEST_CELL, MOST_CELLS, MOST_ROWS = 20, 1000, 2**16
# Chance passes a split's test at most once in exp(this) tries.
SIGNIFICANCE = 10.0


class Covered(NamedTuple):
    """Each action's `share [N, M]` of its branch in a step's cell, and the `similar [N]` steps."""

    share: Tensor
    similar: Tensor


class Coverage(nn.Module):
    """Of one group's logs. A continuous dimension counts as a branch of `ACTION_BINS` choices.

    `part [R, 2]` is what `forward` takes for each row. Steps that are only near each other count
    for less over a long `horizon`, because the errors of such a likeness add up along it.
    """

    shares: Tensor
    edges: Tensor

    def __init__(self, demos: Demos, spec: Spec, horizon: float, has_memory: bool) -> None:
        super().__init__()
        self.branches = Branches([*spec.branches, *[ACTION_BINS] * spec.continuous])
        amounts = demos.continuous[demos.live]
        edges = np.linspace(amounts.min(0), amounts.max(0), ACTION_BINS + 1)[1:-1]
        self.register_buffer("edges", torch.tensor(edges, dtype=torch.float32), False)
        chosen = self.binned(torch.tensor(demos.continuous), torch.tensor(demos.discrete))
        choices, width = (chosen + self.branches.starts).numpy(), len(self.branches.owner)

        arrays = [array.reshape(len(array), -1) for array in demos.obs.values()]
        arrays += [] if demos.mask is None else [demos.mask]
        is_wide = sum(array.shape[1] for array in arrays) > MOST_COLUMNS
        if has_memory:
            arrays += _history(demos, [] if is_wide else arrays, chosen.numpy())
        identity = _identities(arrays)
        columns = [identity, *([] if is_wide else (c for array in arrays for c in array.T))]
        bins = np.stack([_binned(column, demos.live) for column in columns], axis=1)
        cell = _cells(bins, choices, demos.live, width)

        def steps_with_same(values: np.ndarray) -> np.ndarray:
            return np.bincount(values, demos.live)[values]

        near = steps_with_same(cell)
        for column in bins.T:  # a rare value is like few others, however its actions were chosen
            near = np.minimum(near, steps_with_same(column) * (int(column.max()) + 1))
        similar = np.maximum(steps_with_same(identity), 0 if is_wide else near / horizon**0.5)
        self.part = np.stack([cell, similar.clip(min=1)], axis=1).astype(np.float32)

        taken = (cell[:, None] * width + choices)[demos.live]
        counts = np.bincount(taken.ravel(), minlength=(cell.max() + 1) * width).reshape(-1, width)
        shares = counts / counts.sum(1, keepdims=True) * self.branches.count
        self.register_buffer("shares", torch.tensor(shares, dtype=torch.float32), False)

    def forward(self, part: Tensor) -> Covered:
        return Covered(self.shares[part[:, 0].long()], part[:, 1])

    def binned(self, continuous: Tensor, discrete: Tensor) -> Tensor:
        """An action as a choice in each of `branches`, `[N, K + C]`."""
        return torch.cat([discrete, (continuous.unsqueeze(1) > self.edges).sum(1)], dim=1)

    def share_of(self, covered: Covered, continuous: Tensor, discrete: Tensor) -> Tensor:
        """Of a whole action, as if its branches were chosen independently, `[N]`."""
        return self.branches.chosen(covered.share, self.binned(continuous, discrete)).prod(1)


def horizon_of(demos: Demos, gamma: float) -> float:
    """The most steps whose rewards add up in a value."""
    lengths = np.diff([*np.flatnonzero(demos.first), len(demos.first)]) - 1
    discounted = 1 / (1 - gamma) if gamma < 1 else lengths.max()
    all_terminate = demos.terminated.sum() == len(lengths)
    return float(min(discounted, lengths.max()) if all_terminate else discounted)


def _history(demos: Demos, arrays: list[np.ndarray], chosen: np.ndarray) -> list[np.ndarray]:
    """Stands in for a memory: the first and the previous observation, and the previous action."""
    first = np.flatnonzero(demos.first)[demos.first.cumsum() - 1]
    previous = np.maximum(np.arange(len(first)) - 1, first)
    earlier = [array[rows] for array in arrays for rows in (first, previous)]
    return [*earlier, np.where(demos.first[:, None], -1, chosen[previous])]


def _identities(arrays: list[np.ndarray]) -> np.ndarray:
    """Numbers from 0 up, which are equal for equal rows."""
    sums = [0] * len(arrays[0])
    for array in arrays:
        sums = list(map(zlib.crc32, np.ascontiguousarray(array), sums))
    return np.unique(sums, return_inverse=True)[1]


def _binned(column: np.ndarray, live: np.ndarray) -> np.ndarray:
    """A few values each get a bin. Many share bins with equal numbers of live rows."""
    if len(edges := np.unique(column[live])) > OBSERVATION_BINS:
        quantiles = np.arange(1, OBSERVATION_BINS + 1) / OBSERVATION_BINS
        edges = np.unique(np.quantile(column[live], quantiles, method="lower"))
    return edges[:-1].searchsorted(column).astype(np.uint8)


def _cells(bins: np.ndarray, choices: np.ndarray, live: np.ndarray, width: int) -> np.ndarray:
    """Each row's leaf in a tree that predicts `choices [R, K]` from `bins [R, D]`."""
    cell, count = np.zeros(len(bins), np.int64), 0
    waiting, smallest = [np.arange(len(bins))], max(SMALLEST_CELL, len(bins) // MOST_CELLS)
    rng = np.random.default_rng(0)
    while waiting:
        rows = waiting.pop()
        steps = rows[live[rows]]
        if len(steps) > MOST_ROWS:
            steps = rng.choice(steps, MOST_ROWS, replace=False)
        if len(rows) > smallest and (split := _best_split(bins[steps], choices[steps], width)):
            is_left = bins[rows, split[0]] <= split[1]
            waiting += [rows[is_left], rows[~is_left]]
        else:
            cell[rows], count = count, count + 1
    return cell


def _best_split(bins: np.ndarray, choices: np.ndarray, width: int) -> tuple[int, int] | None:
    """The column and the last bin of the left side, if they pass a likelihood-ratio test."""
    columns, branches = bins.shape[1], choices.shape[1]
    place = (np.arange(columns) * OBSERVATION_BINS + bins) * width
    size = columns * OBSERVATION_BINS * width
    counts = sum(np.bincount((place + one[:, None]).ravel(), minlength=size) for one in choices.T)
    left = np.reshape(counts, (columns, OBSERVATION_BINS, width)).cumsum(1)
    whole = left[0, -1]

    def log_likelihood(counts: np.ndarray) -> np.ndarray:
        steps = counts.sum(-1, keepdims=True) / branches
        return (counts * np.log(counts.clip(min=1) / steps.clip(min=1))).sum(-1)

    gain = log_likelihood(left) + log_likelihood(whole - left) - log_likelihood(whole)
    # The tail of a chi-square distribution (Laurent and Massart 2000, lemma 1).
    freedom = np.count_nonzero(whole) - branches
    if gain.max() <= freedom / 2 + (freedom * SIGNIFICANCE) ** 0.5 + SIGNIFICANCE:
        return None
    column, last = divmod(int(gain.argmax()), OBSERVATION_BINS)
    return column, last
