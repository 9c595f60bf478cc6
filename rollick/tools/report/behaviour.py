"""What a policy does, in the environment's own units: its actions, and one episode."""

from collections.abc import Iterator, Sequence

import numpy as np

from policies.spec import Spec
from rollick.demos.file import Track
from rollick.tools.report.contents import Distribution, Series, Walkthrough
from rollick.tools.report.dependence import columns_of, entry_names
from rollick.tools.report.watching import ENTRIES, recorded_parts
from rollick.training.actions import action_names, shares_at

Actions = tuple[np.ndarray, np.ndarray]

BINS, MOST_CHOICES = 40, 24
# Actions that span less than this share of their bounds are drawn close up.
NARROW = 0.2
MOST_STEPS, MOST_SERIES = 1000, 6


def distributions(
    spec: Spec, prefix: str, ours: Actions, other: Actions | None
) -> Iterator[Distribution]:
    """Of `continuous [N, C]` and `discrete [N, K]`. `ours` are on the scale of `spec`, and the
    `other` ones in the environment's units.
    """
    players = [in_units(spec, ours), other] if other else [in_units(spec, ours)]
    at_bounds, bounds = shares_at(spec.limits, ours[0]), spec.scaling[2:]
    for index, name in enumerate(action_names(spec, discrete=False)):
        values = [amounts[:, index] for amounts, _ in players]
        low, high = (float(end) if np.isfinite(end) else None for end in bounds[:, index])
        least, most = min(one.min() for one in values), max(one.max() for one in values)
        start, stop = least if low is None else low, most if high is None else high
        if 1e-6 < (most - least) / (stop - start or 1) < NARROW:
            start, stop = least, most
        edges = np.histogram_bin_edges([], BINS, (start, max(stop, start + 1e-6 * abs(start))))
        shares = [(np.histogram(one, edges)[0] / len(one)).tolist() for one in values]
        yield Distribution(
            prefix + name,
            shares[0],
            shares[1] if other else None,
            span=(float(edges[0]), float(edges[-1])),
            bounds=(low, high),
            at_bounds=(float(at_bounds[0, index]), float(at_bounds[1, index])),
            quantiles=tuple(np.quantile(values[0], [0.05, 0.5, 0.95]).tolist()),
            other_median=float(np.median(values[1])) if other else None,
        )
    for index, name in enumerate(action_names(spec, discrete=True)):
        size = spec.branches[index]
        width = -(-size // MOST_CHOICES)
        starts = range(0, size, width)
        counts = [np.bincount(one[:, index] // width, minlength=len(starts)) for _, one in players]
        shares = [(one / one.sum()).tolist() for one in counts]
        ends = ([start, min(start + width, size) - 1] for start in starts)
        labels = [" to ".join(dict.fromkeys(_labels(spec, index, pair))) for pair in ends]
        yield Distribution(prefix + name, shares[0], shares[1] if other else None, labels)


def in_units(spec: Spec, actions: Actions) -> Actions:
    centre, half, low, high = spec.scaling
    return (centre + half * actions[0]).clip(low, high), actions[1]


def _labels(spec: Spec, branch: int, choices: Sequence[int]) -> list[str]:
    """As the environment or the table has them."""
    if spec.table:
        values = [column.values for column in spec.table.action if column.values][branch]
        return [str(values[choice]) for choice in choices]
    start = [start for control in spec.controls for start in control.start][branch]
    return [str(start + choice) for choice in choices]


def walkthrough(
    spec: Spec, tracks: Sequence[Track], whole: bool, ranked: Sequence[str]
) -> Walkthrough:
    """The episode with the median return, and the observations that come first in `ranked`."""
    track = sorted(tracks, key=lambda one: one.reward.sum())[(len(tracks) - 1) // 2]
    shown = slice(min(len(track.reward), MOST_STEPS))
    amounts, discrete = in_units(spec, (track.continuous[shown], track.discrete[shown]))
    actions = [
        Series(name, "action", amounts[:, index].tolist())
        for index, name in enumerate(action_names(spec, discrete=False)[:MOST_SERIES])
    ]
    for index, name in enumerate(action_names(spec, discrete=True)[:MOST_SERIES]):
        choices = discrete[:, index].tolist()
        actions.append(Series(name, "action", choices, _labels(spec, index, choices)))
    places = {name: place for place, name in enumerate(ranked)}
    seen = _observations(spec, track.obs[ENTRIES][shown])
    strongest = sorted(seen, key=lambda one: places.get(one.name, len(places)))[:MOST_SERIES]
    rewards = Series("reward", "reward", track.reward[shown].tolist())
    return Walkthrough(
        agent=None if track.agent is None else str(track.agent),
        steps=len(track.reward),
        total=float(track.reward.sum(dtype=float)),
        whole=whole,
        series=[*strongest, *actions[:MOST_SERIES], rewards],
    )


def _observations(spec: Spec, entries: np.ndarray) -> Iterator[Series]:
    counts, columns = recorded_parts(spec), iter(entries.T)
    for part in (part for part in spec.seen if part.name in counts):
        named = columns_of(spec, part)
        for index, name in enumerate(entry_names(spec, part, counts[part.name])):
            values, labels = next(columns), None
            if part.kind == "category":
                values = values + part.start[index]
                labels = [str(named[index].values[int(x)] if named else int(x)) for x in values]
            yield Series(name, "observation", values.tolist(), labels)


def predictable_share(tracks: Sequence[Track], gamma: float) -> float:
    """The share of the variance of discounted returns that a ridge regression on the recorded
    observations explains, on other episodes than it was fitted to.
    """
    if len(tracks) < 10:
        return 0.0
    halves = [
        [np.concatenate(arrays) for arrays in zip(*(_returns(t, gamma) for t in half), strict=True)]
        for half in (tracks[::2], tracks[1::2])
    ]
    (x, y), (test_x, test_y) = halves
    if min(len(y), len(test_y)) < 30 or test_y.std() <= 0.1 * np.abs(test_y).mean():
        return 0.0
    centre, scale = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1)
    x, test_x = (x - centre) / scale, (test_x - centre) / scale
    weights = np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ (y - y.mean()))
    return float(1 - np.square(test_y - y.mean() - test_x @ weights).mean() / test_y.var())


def _returns(track: Track, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Without the steps whose returns a time limit has cut short."""
    returns, later = np.zeros(len(track.reward)), 0.0
    for step in reversed(range(len(returns))):
        returns[step] = later = track.reward[step] + gamma * later
    known = track.terminated | (gamma ** np.arange(len(returns), 0, -1) < 0.05)
    return track.obs[ENTRIES][:-1][known], returns[known]
