"""Saves a run while it trains, and after it has failed."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from policies.errors import RunError, UsageError
from rollick.algorithms.groups import saves_replay
from rollick.loading import trust
from rollick.runtime import Future
from rollick.store import checkpoints
from rollick.store.checkpoints import Checkpoint
from rollick.store.folder import RunFolder
from rollick.training.learner_handle import LearnerHandle
from rollick.training.metrics import Metrics
from rollick.training.plan import Plan
from rollick.training.play_mode import PlayMode
from rollick.training.reporting import Reporter
from rollick.training.steering import Steering
from rollout.limits import broken_limits

if TYPE_CHECKING:
    from learner.learner import Learner

# A replay is saved if that leaves this much of the disk free, for checkpoints and for others.
SPARE_BYTES = 10**8
# On its way to the disk, a replay is copied about this many times.
REPLAY_COPIES = 2

log = logging.getLogger("rollick")


class Checkpointer:
    """Each save also writes a line of metrics, which describes exactly the state that is saved."""

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        learner: LearnerHandle,
        metrics: Metrics,
        reporter: Reporter,
        steering: Steering,
        resumed: Checkpoint | None,
        *,
        mode: PlayMode,
        try_sampling: Callable[..., bool | None],
    ) -> None:
        self._mode, self._try_sampling = mode, try_sampling
        self._best: tuple[Checkpoint, Future] | None = None  # with its weights
        counters = resumed.counters if resumed else {}
        self.evaluated_at: int | None = counters.get("evaluated_at")
        self._replay_is_outdated = bool(counters.get("replay_is_outdated"))
        self._steering, self._steered_at = steering, steering.version
        self.last: Checkpoint | None = None
        self.tracker_id: str | None = None
        self._plan, self._folder, self._learner = plan, folder, learner
        self._metrics, self._reporter = metrics, reporter
        self.mark_saved()

    def mark_saved(self) -> None:
        self._saved_at, self.saved_steps = time.monotonic(), self._metrics.sent

    @property
    def unsaved(self) -> bool:
        return bool(self._metrics.sent > self.saved_steps)

    @property
    def is_due(self) -> bool:
        """Whether there is something to save, and `checkpoint_every_s` have passed."""
        every_s = self._plan.settings.checkpoint_every_s
        return time.monotonic() - self._saved_at >= every_s and self.unsaved

    def save(
        self, evaluate: Callable[[], Mapping[str, float]] | None = None, last: bool = False
    ) -> None:
        """Lets the learner finish, and saves its state with the scores that `evaluate` gives."""
        self._drain()
        state = self._learner.state()
        scores: Mapping[str, float] = {}
        try:
            ask = partial(
                self._try_sampling, self._learner.weights, last=last, evaluating=bool(evaluate)
            )
            self._mode.update(self._metrics.sent, ask, last)
            if evaluate and self._plan.settings.eval.every_steps:
                # An evaluation can be long, and the process may not live to see its end.
                self._write_checkpoint(state, best=False)
                scores = evaluate()
        finally:
            self._write_line_and_checkpoint(state, scores)
        if last and self._metrics.limits:
            self._say_how_limits_stand(scores)
        elif last and not self._plan.settings.eval.every_steps:
            self._decide_mode_of_best()
        self._reporter.run_callbacks()
        self.amend()

    def _say_how_limits_stand(self, scores: Mapping[str, float]) -> None:
        line, limits = self._reporter.last_line, self._metrics.limits
        prefix = "eval_" if scores else ""
        if line[f"{prefix}limit_excess"] is None:
            log.warning("No episode has ended, so nothing has been held to `constraints`.")
        elif not scores and self._mode.greedy:
            log.info("The policy is played greedily, as it then keeps its limits.")
        elif not (broken := broken_limits(line, limits, prefix)):
            log.info("The policy keeps its limits.")
        elif self._metrics.best > -math.inf and not self._metrics.best_excess:
            log.warning(
                "The last policy breaks a limit: %s. `--best` takes one that does not.", broken
            )
        else:
            log.warning("No checkpoint has kept the limits. In the last, %s.", broken)

    def _decide_mode_of_best(self) -> None:
        """When it was saved, the run may have been too young to afford a trial.

        It was chosen by sampled returns, so it needs no trial to follow a last one that is sampled.
        """
        if self._best and self._best[0] is not self.last:
            best, weights = self._best
            ask = partial(self._try_sampling, weights, last=True, evaluating=False)
            greedy = self._mode.greedy and self._mode.decide(self._metrics.sent, ask, best.greedy)
            if greedy != best.greedy:
                self._folder.save_best(replace(best, greedy=greedy))

    def save_scores(self, scores: Mapping[str, float], scored: Checkpoint) -> None:
        """Saves with the `scores` of an earlier checkpoint, which may make that the best."""
        self._drain()
        self.evaluated_at = scored.learner["steps"]
        if scores and self._metrics.is_best(*_judged(scores)):
            self._folder.save_best(scored)
        self._reporter.write_line(scores)
        self._write_checkpoint(self._learner.state(), best=False)
        self._reporter.run_callbacks()
        self.amend()

    def amend(self) -> None:
        """Adds what has been steered since the last checkpoint, if no step has been taken since."""
        if self.last and not self.unsaved and self._steered_at != self._steering.version:
            self._write_checkpoint(self.last.learner, best=False)

    def clear_replay(self) -> None:
        """For a new stage, in which the same action may pay or do something else."""
        self._learner.clear_replay(self._steering.env_version)
        self._replay_is_outdated = True
        if self.last:
            self.last.learner["algorithm"].pop("replay", None)

    def save_replay(self) -> None:
        """As the run ends, after its checkpoint, which a failure here leaves whole."""
        if self.last:
            save_replay_if_room(self._plan, self._folder, self._learner)

    def _drain(self) -> None:
        while self._learner.pending:
            if self._learner.receive_report() and self._learner.pending:
                self._reporter.report()
        self._learner.pool_statistics()

    def rescue(self) -> None:
        """After an exception, saves what the learner still has. No callback is run."""
        if self.unsaved:
            self._rescue_steps()
        if not self._learner.group_failure:
            self.save_replay()

    def _rescue_steps(self) -> None:
        while self._learner.pending and not self._learner.group_failure:
            with suppress(RunError, UsageError):
                self._learner.receive_report()
        if self._learner.group_failure:
            raise RunError("One of the learners has failed.")
        self._learner.stand_at_learner()
        if not self.unsaved:
            return
        with suppress(RunError, UsageError):  # reading them may be what the run failed on
            self._learner.pool_statistics()
        state = self._learner.state()
        if _holds_nan({name: part for name, part in state.items() if name != "algorithm"}):
            raise RunError("The learner's state holds NaN.")
        self._write_line_and_checkpoint(state, {})

    def _write_line_and_checkpoint(
        self, state: dict[str, Any], scores: Mapping[str, float]
    ) -> None:
        self._reporter.write_line(scores)
        if scores:
            self.evaluated_at = state["steps"]
        self._write_checkpoint(state, self._is_best(scores))

    def _is_best(self, scores: Mapping[str, float]) -> bool:
        if self._plan.settings.eval.every_steps:  # then only an evaluation counts
            return bool(scores) and self._metrics.is_best(*_judged(scores))
        # Past selves keep changing the task, so no earlier return compares.
        excess = self._mode.excess(self._metrics)
        return self._plan.is_self_play or self._metrics.is_best(None, excess)

    def _write_checkpoint(self, state: dict[str, Any], best: bool) -> None:
        counters = self._metrics.state() | self._steering.state() | self._mode.state()
        counters |= {"tracker_id": self.tracker_id, "evaluated_at": self.evaluated_at}
        if self._replay_is_outdated:
            checkpoints.discard_replay(self._folder.path)
            self._replay_is_outdated = False
        checkpoint = replace(self._plan.checkpoint(state, counters), greedy=self._mode.greedy)
        self._folder.save(checkpoint, best)
        # The settings were remembered at the start. Their files may be gone by now.
        trust.remember(self._folder.path, {}, {}, counters)
        if best:
            self._best = checkpoint, self._learner.weights
        self.last, self._steered_at = checkpoint, self._steering.version
        self.mark_saved()
        self._learner.losses_since_save = 0


def save_replay_if_room(plan: Plan, folder: RunFolder, learner: "LearnerHandle | Learner") -> None:
    # With true, every checkpoint has saved it already.
    if saves_replay(plan.settings) is not None:
        return
    size, disk = learner.replay_bytes(), shutil.disk_usage(folder.path).free - SPARE_BYTES
    if size > min(disk, psutil.virtual_memory().available / REPLAY_COPIES):
        log.warning("There is no room to save the replay, which takes %.1f GB.", size / 1e9)
        return
    try:
        if size and (replay := learner.replay()):
            checkpoints.save_replay(folder.path, replay)
    except RunError as error:
        log.warning("The replay was not saved. %s", error)


def _judged(scores: Mapping[str, float]) -> tuple[float, float]:
    """The score, and the excess over the limits."""
    score = scores.get("eval_total_return_mean", scores["eval_return_mean"])
    return score, scores.get("eval_limit_excess", 0.0)


def _holds_nan(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_nan, value.values()))
    return isinstance(value, np.ndarray | float) and bool(np.isnan(value).any())
