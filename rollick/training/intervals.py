"""95% confidence intervals of means. The driver uses this."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

Z = NormalDist().inv_cdf(0.975)
# The 97.5% quantile of t, for 1 to 4 degrees of freedom. The series below is too coarse there.
FEW = 12.706, 4.303, 3.182, 2.776


class Margins(NamedTuple):
    """How far an interval reaches from its mean."""

    below: float
    above: float


def is_rate(scores: Sequence[float]) -> bool:
    return set(scores) <= {0, 1}


def margins_of_episodes(scores: Sequence[float]) -> Margins | None:
    if len(scores) > 1 and is_rate(scores):
        rate = fmean(scores)
        return Margins(_below_rate(rate, len(scores)), _below_rate(1 - rate, len(scores)))
    return _margins(scores)


def margins_beside(scores: Sequence[float], others: Sequence[float]) -> Margins | None:
    """For a comparison with independent `others`. If the scores are all equal, a share that did not
    come up may lie as far away as any of those. None if those are all equal too.
    """
    if len(set(scores)) > 1:
        return margins_of_episodes(scores)
    if len(set(others)) == 1:
        return None
    unseen, score = _unseen_share(len(scores)), scores[0]
    return Margins(unseen * max(score - min(others), 0), unseen * max(max(others) - score, 0))


def _unseen_share(count: int) -> float:
    """The largest share of episodes that `count` draws may all have missed."""
    return float(1 - 0.025 ** (1 / count))


def _margins(scores: Sequence[float]) -> Margins | None:
    """None if all are equal, as nothing then says how far a rare episode may lie from them.

    Student's interval is too short on the side of a long tail, where a higher mean also means a
    higher variance. As in Wilson's for a rate, each end here allows for the variance at that end.
    """
    count = len(scores)
    if min(scores) == max(scores):
        return None
    error = stdev(scores) / math.sqrt(count)
    slope = _slope(scores)
    # A sample understates its skew, so one standard error is added on either side.
    shifts = (Z**2 * max(side * slope + error, 0) / (2 * count) for side in (-1, 1))
    return Margins(*(shift + math.hypot(shift, t_quantile(count - 1) * error) for shift in shifts))


def _slope(scores: Sequence[float]) -> float:
    """By how much the variance grows with the mean: the third moment over the second."""
    mean = fmean(scores)
    squares = sum((x - mean) ** 2 for x in scores)
    return sum((x - mean) ** 3 for x in scores) / squares if squares else 0.0


def margins_of_weighted(
    terms: Sequence[float], scores: Sequence[float], effective: float
) -> Margins | None:
    """For importance-weighted `terms`, which count as `effective` episodes.

    A rare outcome may be among none of the few episodes that weigh, and then the terms look exact.
    So its tail is taken from the `scores` of all episodes.
    """
    error, slope = stdev(terms) / math.sqrt(len(terms)), _slope(scores)
    spread = t_quantile(max(round(effective) - 1, 1)) * error
    shifts = (Z**2 * max(side * slope, 0) / (2 * effective) for side in (-1, 1))
    reaches = [shift + math.hypot(shift, spread) for shift in shifts]
    own = _margins(terms)
    return Margins(*map(max, reaches, own or reaches)) if own or any(reaches) else None


def _below_rate(rate: float, count: int) -> float:
    """By Wilson's score interval, with the correction for whole numbers."""
    if not rate:
        return 0.0
    least, weight = rate - 0.5 / count, Z**2 / count
    spread = math.sqrt(weight * least * (1 - least) + weight**2 / 4)
    return rate - (least + weight / 2 - spread) / (1 + weight)


def interval_of_costs(costs: Sequence[float], limit: float) -> tuple[float | None, float | None]:
    """Where no episode is under the limit, as with one of 0, one over it shows that the mean is."""
    low, high = around(mean := fmean(costs), margins_of_episodes(costs))
    if low is not None and low <= limit <= min(costs) < mean:
        return None, None
    return low, high


def margins_of_gaps(gaps: Sequence[float], rounding: float) -> Margins | None:
    """For differences on the same episodes. If all are equal up to `rounding`, a share that did
    not come up may go the other way as far. That is the sign test, which needs six.
    """
    if len(gaps) < 2:
        return None
    if max(gaps) - min(gaps) <= rounding:
        unseen = _unseen_share(len(gaps))
        return Margins(*[2 * unseen * abs(gaps[0])] * 2) if abs(gaps[0]) > rounding else None
    return _margins(gaps)


def margins_of_runs(means: Sequence[float]) -> Margins | None:
    """By Student's t. None unless there are several that differ."""
    if min(means) == max(means):
        return None
    return Margins(*[t_quantile(len(means) - 1) * stdev(means) / math.sqrt(len(means))] * 2)


def around(mean: float, *noises: Margins | None) -> tuple[float | None, float | None]:
    """The interval of a mean with these independent `noises`, or None if none is known."""
    if not (known := [one for one in noises if one is not None]):
        return None, None
    below, above = (math.hypot(*side) for side in zip(*known, strict=True))
    return mean - below, mean + above


def t_quantile(freedom: int) -> float:
    """The 97.5% quantile, by Fisher's series in the inverse of `freedom`."""
    if freedom <= len(FEW):
        return FEW[freedom - 1]
    terms = (
        (Z**3 + Z) / 4,
        (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96,
        (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384,
        (79 * Z**9 + 776 * Z**7 + 1482 * Z**5 - 1920 * Z**3 - 945 * Z) / 92160,
    )
    return Z + sum(term / freedom**power for power, term in enumerate(terms, 1))
