"""95% confidence intervals of means, by Student's t. The driver uses this."""

import math
from collections.abc import Sequence
from statistics import NormalDist, variance

# The 97.5% quantile of t, for 1 to 4 degrees of freedom. The series below is too coarse there.
FEW = 12.706, 4.303, 3.182, 2.776


def half_width(*samples: Sequence[float]) -> float | None:
    """For a sum or difference of the means of independent `samples` (Welch 1947).

    A sample of one value adds nothing. If all are such, nothing is known of the noise.
    """
    terms = [(variance(one) / len(one), len(one) - 1) for one in samples if len(one) > 1]
    if not terms:
        return None
    if not (total := sum(term for term, _ in terms)):
        return 0.0
    freedom = 1 / sum((term / total) ** 2 / count for term, count in terms)
    return t_quantile(max(math.floor(freedom + 1e-9), 1)) * math.sqrt(total)


def t_quantile(freedom: int) -> float:
    """The 97.5% quantile, by Fisher's series in the inverse of `freedom`."""
    if freedom <= len(FEW):
        return FEW[freedom - 1]
    z = NormalDist().inv_cdf(0.975)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def around(mean: float, width: float | None) -> tuple[float | None, float | None]:
    return (None, None) if width is None else (mean - width, mean + width)
