"""Follows a training loop that the user writes with `rollick.build`, and saves it as a run."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollick.config import advice
from rollick.store import checkpoints
from rollick.store import folder as run_folder
from rollick.store.paths import config_path
from rollick.training.metrics import Metrics
from rollick.training.plan import Plan
from rollick.training.summary import info_means

if TYPE_CHECKING:
    from learner.learner import Learner


@dataclass
class _Saved:
    """What the loop has put into one folder: so many `lines`, and these checkpoint `files`."""

    folder: run_folder.RunFolder
    lines: int = 0
    best: float = -math.inf
    files: dict[Path, int] = field(default_factory=dict)


class UserLoop:
    """Keeps the loop's lines of metrics in memory. There are as few as in a run."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._metrics = plan, Metrics(None)
        self._lines: list[dict[str, Any]] = []
        self._saved: dict[Path, _Saved] = {}

    def counting(self, collect: Callable[..., Any], learner: "Learner") -> Callable[..., Any]:
        """Wraps a worker's `collect`, so that its steps and episodes are counted."""

        @wraps(collect)
        def counted(*args: Any, **kwargs: Any) -> Any:
            # Only now has the learner had its turn with the rollout before.
            if self._metrics.sent and self._metrics.count_batch():
                self._add_line(learner)
            rollout, rollout_stats = collect(*args, **kwargs)
            self._metrics.add_rollout(rollout_stats)
            return rollout, rollout_stats

        return counted

    def save(self, learner: "Learner", path: Path) -> None:
        with run_folder.locked(path):
            saved = self._saved.get(path)
            # Once another loop or `resume` has saved there, the folder holds another run.
            if not (
                saved and config_path(path).exists() and saved.files == _checkpoint_files(path)
            ):
                run_folder.refuse_existing(path)
                settings = self._plan.stored_settings()
                if not self._saved:
                    advice.warn_of_unstored(settings)
                saved = self._saved[path] = _Saved(run_folder.RunFolder(path, settings))
            try:
                with closing(saved.folder):
                    self._write(learner, saved)
            finally:
                saved.files = _checkpoint_files(path)

    def _write(self, learner: "Learner", saved: _Saved) -> None:
        self._add_line(learner)
        self._metrics.best = saved.best
        # With `eval.every_steps`, only an evaluation makes a checkpoint the best.
        best = not self._plan.settings.eval.every_steps and self._metrics.is_best(None)
        saved.folder.save(self._plan.checkpoint(learner.state(), self._metrics.state()), best)
        saved.best = self._metrics.best
        for line in self._lines[saved.lines :]:
            saved.folder.report(line)
            saved.lines += 1

    def _add_line(self, learner: "Learner") -> None:
        """Adds no line if nothing has happened since the last one."""
        metrics = self._metrics
        # `apply_gradients` leaves the learner's steps at 0, which would give a plot no axis.
        steps = metrics.sent if learner.updates and not learner.steps else learner.steps
        metrics.steps, metrics.updates = steps, learner.updates
        line = metrics.progress() | info_means(metrics.infos)
        if self._lines[-1:] != [line]:
            line["time_s"] = metrics.time_s = metrics.clock_s
            self._lines.append(line)


def _checkpoint_files(path: Path) -> dict[Path, int]:
    """Each checkpoint of the folder, with the time at which it was written."""
    return {file: file.stat().st_mtime_ns for file in checkpoints.listed(path)}
