"""Follows a training loop that the user writes with `rollick.build`, and saves it as a run."""

import math
import weakref
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from policies.errors import RunError
from rollick.algorithms import advice
from rollick.loading import trust
from rollick.store import checkpoints
from rollick.store import folder as run_folder
from rollick.system.paths import Place, config_path
from rollick.training.checkpointing import save_replay_if_room
from rollick.training.metrics import Metrics
from rollick.training.plan import Plan
from rollick.training.play_mode import PlayMode
from rollick.training.summary import info_means
from rollout.sampling_trial import Trial

if TYPE_CHECKING:
    from learner.learner import Learner
    from rollout.worker import Worker


@dataclass
class _Saved:
    """What the loop has put into one folder: so many `lines`, and these checkpoint `files`."""

    folder: run_folder.RunFolder
    lines: int = 0
    best: float = -math.inf
    best_excess: float = 0.0
    files: dict[str, int] = field(default_factory=dict)


class UserLoop:
    """Keeps the loop's lines of metrics in memory. There are as few as in a run."""

    def __init__(self, plan: Plan, worker: "Worker") -> None:
        self._worker, self._mode = worker, PlayMode(plan, None)
        self._plan, self._metrics = plan, Metrics(None, plan.settings.limits())
        self._lines: list[dict[str, Any]] = []
        self._saved: dict[Path | str, _Saved] = {}

    def counting(self, collect: Callable[..., Any], learner: "Learner") -> Callable[..., Any]:
        """Wraps a worker's `collect`, so that its steps and episodes are counted."""

        alive = weakref.ref(learner)  # the loop, and so the worker, is kept while its learner is

        @wraps(collect)
        def counted(*args: Any, **kwargs: Any) -> Any:
            # Only now has the learner had its turn with the rollout before.
            if self._metrics.sent and self._metrics.count_batch() and (its := alive()):
                self._add_line(its)
            rollout, rollout_stats = collect(*args, **kwargs)
            self._metrics.add_rollout(rollout_stats)
            self._mode.add_rollout(rollout_stats)
            return rollout, rollout_stats

        return counted

    def save(self, learner: "Learner", place: Place) -> None:
        path, settings = place.path, self._plan.stored_settings()
        with run_folder.locked(path):
            trust.remember(path, settings, self._plan.code)
            saved = self._saved.get(place.out)
            # Once another loop or `resume` has saved there, the folder holds another run.
            if not (
                saved and config_path(path).exists() and saved.files == _checkpoint_files(path)
            ):
                run_folder.refuse_existing(path)
                if not self._saved:
                    advice.warn_of_unstored(settings)
                saved = self._saved[place.out] = _Saved(run_folder.RunFolder(place, settings))
            elif place.url:  # each save has another copy
                saved.folder = run_folder.RunFolder(place, settings)
                if saved.lines:
                    last = self._lines[saved.lines - 1]
                    saved.folder.rewind(last["steps"], last["time_s"])
            try:
                with closing(saved.folder):
                    self._write(learner, saved)
            finally:
                saved.files = _checkpoint_files(path)

    def _write(self, learner: "Learner", saved: _Saved) -> None:
        self._add_line(learner)
        for line in self._lines[saved.lines :]:
            saved.folder.report(line)
            saved.lines += 1
        self._metrics.best, self._metrics.best_excess = saved.best, saved.best_excess
        self._mode.update(self._metrics.sent, partial(self._try_sampling, learner), last=False)
        # With `eval.every_steps`, only an evaluation makes a checkpoint the best.
        best = not self._plan.settings.eval.every_steps and (
            self._plan.is_self_play or self._metrics.is_best(None, self._mode.excess(self._metrics))
        )
        counters = self._metrics.state() | self._mode.state()
        checkpoint = self._plan.checkpoint(learner.state(), counters)
        saved.folder.save(replace(checkpoint, greedy=self._mode.greedy), best)
        save_replay_if_room(self._plan, saved.folder, learner)
        saved.best, saved.best_excess = self._metrics.best, self._metrics.best_excess

    def _try_sampling(self, learner: "Learner", trial: Trial) -> bool | None:
        with suppress(RunError):  # an environment's failure must not cost the checkpoint
            return self._worker.try_sampling(learner.weights(), trial, 1, last=False, may_cut=False)
        return None

    def _add_line(self, learner: "Learner") -> None:
        """Adds no line if nothing has happened since the last one."""
        metrics = self._metrics
        # `apply_gradients` leaves the learner's steps at 0, which would give a plot no axis.
        steps = metrics.sent if learner.updates and not learner.steps else learner.steps
        metrics.steps, metrics.updates = steps, learner.updates
        line = metrics.progress() | info_means(metrics.recent.infos)
        if self._lines[-1:] != [line]:
            line["time_s"] = metrics.time_s = metrics.clock_s
            self._lines.append(line)


def _checkpoint_files(path: Path) -> dict[str, int]:
    """Each checkpoint of the folder, with its checksum."""
    return {file.name: zlib.crc32(file.read_bytes()) for file in checkpoints.listed(path)}
