"""What the learner asks of an algorithm."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from rollout.batch import Rows

# By name, a value for each sample and which samples count. They are averaged only when reported.
Stats = dict[str, tuple[Tensor, Tensor]]
Descend = Callable[[Tensor], None]


class Algorithm(Protocol):
    """`progress` runs from 0 to 1 over the run's steps. Statistics stay on the device."""

    def update(self, rows: Rows, progress: float, descend: Descend) -> Stats:
        """Learns from new rows, calling `descend(loss)` for each gradient step."""

    def whole_loss(self, rows: Rows, progress: float) -> Tensor:
        """The loss on all of `rows` at once. It changes nothing."""

    def to_arrays(self) -> dict[str, Any]:
        """What continuing needs, besides the model and the optimiser."""

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None: ...


def decayed(start: float, final_share: float, progress: float) -> float:
    """Falls in a straight line from `start` to `final_share` of it."""
    return start * (1 - (1 - final_share) * progress)
