"""What a worker is told of the run's settings."""

from collections.abc import Sequence
from dataclasses import dataclass

from policies.config import Backend, Precision
from policies.parts import Part


@dataclass(frozen=True)
class WorkerConfig:
    """`index` is the worker's place among all. `seed` gives every environment and the choice of
    actions a random stream of their own, and tells this worker's rollouts from all others.
    In a process of its own, as with `workers` above 0, an environment that raises is replaced, and
    one that hangs for `step_timeout_s` ends the process. Otherwise both end the run.

    `device` is where it acts, and `auto` is that of its simulator's tensors. A rollout that was
    gathered on a device of the type `keeps_on` stays there.

    The rest is what the learner needs. `with_log_prob` may be off where it reads none, as from a
    replay. With `needs_final_masks` it bootstraps through the legal actions, so a truncation
    without a mask is refused. With `marks_waits` a Batch has `waits`, and `info` names its entries.
    """

    envs_per_worker: int
    unroll: int
    index: int
    seed: tuple[int, ...]
    step_timeout_s: float | None
    precision: Precision
    workers: int
    backend: Backend = "auto"
    device: str = "auto"
    keeps_on: str | None = None
    with_log_prob: bool = True
    needs_final_masks: bool = False
    marks_waits: bool = False
    info: Sequence[Part] = ()
    costs: Sequence[str] = ()  # those of the entries that have a limit
    episodes_per_start: int | None = None
