"""Whether episodes keep the limits on their costs. The driver uses this, so it imports no torch.

An episode's cost is its sum of one entry of `info`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, stdev

from rollout.episodes import Episode

Limits = Mapping[str, float]

# Costs are float32, so a sum that is over its limit by less than this share may equal it.
ROUNDING = 1e-6
# In standard errors, the distance from which a mean is clearly on one side.
CLEAR = 2.0
FEWEST_EPISODES = 16


def costs_of(episodes: Sequence[Episode], name: str) -> list[float]:
    return [episode.sum_of(name) for episode in episodes]


def breaks(cost: float, limit: float) -> bool:
    return cost > limit + ROUNDING * abs(limit)


def limit_excess(costs: Mapping[str, float], limits: Limits) -> float:
    """0 if the mean `costs` keep all limits. Each broken one adds its excess as a share of the
    limit, or for a limit of 0 as it is.
    """
    broken = {name: limit for name, limit in limits.items() if breaks(costs[name], limit)}
    return math.fsum((costs[name] - limit) / (abs(limit) or 1) for name, limit in broken.items())


def broken_limits(metrics: Mapping[str, float], limits: Limits, prefix: str = "") -> str:
    """In words, those that the means `NAME_mean` among `metrics` break."""
    means = {name: metrics[f"{prefix}{name}_mean"] for name in limits}
    return ", and ".join(
        f"{prefix}{name}_mean is {means[name]:.5g}, over its limit of {limit:g}"
        for name, limit in limits.items()
        if breaks(means[name], limit)
    )


def may_play_greedily(
    limits: Limits, play: Callable[[bool, int, int], list[Episode]], least: int, most: int
) -> bool:
    """Training holds only the sampled policy to the limits, so greedy play must clearly keep them.

    It is then taken, unless sampling clearly earns more and does not clearly break one.
    `play(greedy, first, count)` gives episodes, or none if they cannot be played to their end. Each
    way of playing gets at `most` so many, and greedy play may be given up after the `least`.
    """
    greedy: list[Episode] = []
    for count in filter(None, (least, most - least)):
        if not (played := play(True, len(greedy), count)):
            return False
        if _clearly_break(greedy := greedy + played, limits):
            return False
    for name, limit in limits.items():
        if breaks(_bounds(costs_of(greedy, name))[1], limit):
            return False
    sampled = play(False, 0, len(greedy))
    if not sampled or _clearly_break(sampled, limits):
        return True
    leads = [one.score - other.score for one, other in zip(sampled, greedy, strict=True)]
    return _bounds(leads)[0] <= 0


def _bounds(values: Sequence[float]) -> tuple[float, float]:
    margin = CLEAR * stdev(values) / math.sqrt(len(values))
    return fmean(values) - margin, fmean(values) + margin


def _clearly_break(episodes: Sequence[Episode], limits: Limits) -> bool:
    """Where no episode is under a limit, as with one of 0, a single one over it is enough."""
    for name, limit in limits.items():
        costs = costs_of(episodes, name)
        if breaks(fmean(costs) if min(costs) >= limit else _bounds(costs)[0], limit):
            return True
    return False
