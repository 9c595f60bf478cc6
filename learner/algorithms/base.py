"""What the learner asks of an algorithm."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from rollout.batch import MultiAgentBatch

# By name, a value for each sample and which samples count. They are averaged only when reported.
Stats = dict[str, tuple[Tensor, Tensor]]
# A schedule's value: a number, or under a CUDA graph a tensor of one.
Scalar = Any
Found = TypeVar("Found")


class GradientStepper(Protocol):
    def __call__(self, loss: Callable[[Any, Scalar], tuple[Tensor, Found]], samples: Any) -> Found:
        """One gradient step on `loss(samples, progress)`. The next may overwrite what it found."""


class Delivery(NamedTuple):
    """New rows as tensors. Each column has its environment's name, and its rollout's serial.

    `on_host` gives the same rows on the CPU, without reading them back from a GPU.
    """

    rows: MultiAgentBatch
    on_host: Callable[[], MultiAgentBatch]
    columns: list[tuple[Hashable, int]]
    steps: int


class Algorithm(Protocol):
    """`progress` runs from 0 to 1 over the run's steps. Statistics stay on the device."""

    def update(self, delivery: Delivery, progress: float, gradient_step: GradientStepper) -> Stats:
        """Learns from new rows, calling `gradient_step` for each gradient step."""

    def whole_loss(self, rows: MultiAgentBatch, progress: float) -> Tensor:
        """The loss on all of `rows` at once. It changes nothing."""

    def to_arrays(self) -> dict[str, Any]:
        """What continuing needs, besides the model and the optimiser."""

    def load_arrays(self, arrays: Mapping[str, Any]) -> str | None:
        """Returns what the user should know of it, if anything."""


def decayed(start: float, final_share: float, progress: Scalar) -> Scalar:
    """Falls in a straight line from `start` to `final_share` of it."""
    return start * (1 - (1 - final_share) * progress)
