"""Values that follow a run's `progress`, from 0 to 1."""

import math
from typing import Any, Literal

Schedule = Literal["linear", "constant", "cosine", "adaptive"]


def linear(start: float, final_share: float, progress: Any) -> Any:
    """Falls in a straight line from `start` to `final_share` of it. `progress` may be a tensor."""
    return start * (1 - (1 - final_share) * progress)


def learning_rate(schedule: Schedule, start: float, final_share: float, progress: float) -> float:
    """An adaptive rate is constant here, and the update changes it."""
    if schedule == "cosine":
        progress = (1 - math.cos(math.pi * progress)) / 2
    return linear(start, final_share, progress) if schedule in ("linear", "cosine") else start
