"""What a run says while it trains: a live line on a terminal, plain lines anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from rollick.config.schema import Settings
from rollick.output.pipes import guarded

PLAIN_LINE_EVERY_S = 5.0
BUSY = 0.7

log = logging.getLogger("rollick")


class _Handler(logging.Handler):
    """Looks up `sys.stderr` for each record, because the progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        Console(file=guarded(sys.stderr)).out(record.getMessage(), highlight=False)


def speak_up() -> None:
    """Sends our log to standard error, unless the user's program has set up logging."""
    if not log.hasHandlers():
        log.addHandler(_Handler())
        log.setLevel(log.level or logging.INFO)


def describe(metrics: Mapping[str, Any]) -> str:
    held_out = [(key, x) for key, x in metrics.items() if key.startswith("held_out_") and x]
    if not metrics["episodes"] and held_out:
        losses = "".join(f", {key} {x:.4g}" for key, x in held_out)
        return f"{metrics['steps']:,} steps{losses}"
    mean = "none yet" if metrics["return_mean"] is None else f"{metrics['return_mean']:.4g}"
    if (total := metrics.get("total_return_mean")) not in (None, metrics["return_mean"]):
        mean += f" ({total:.4g} with group rewards)"
    return (
        f"{metrics['steps']:,} steps, return {mean}, {metrics['episodes']:,} episodes, "
        f"{metrics['steps'] / max(metrics['time_s'], 1e-9):,.0f} steps/s"
    )


def name_limit(spent: Mapping[str, float], settings: Settings) -> str:
    """Names the run's bottleneck from the seconds of each stage, and says what would help."""
    total = max(spent["time_s"], 1e-9)
    learner = spent["learning_s"] / total
    workers = (spent["stepping_s"] + spent["acting_s"]) / max(spent["worker_s"], total)
    other_costs = []
    if settings.eval.every_steps and not settings.eval.parallel:
        other_costs.append("evaluate less, with `eval.every_steps` or `eval.episodes`")
    if settings.workers:
        other_costs.append("raise `envs_per_worker`, or lower `workers` if cores are few")
    if other_costs and max(learner, workers) < BUSY:
        side, fix = "Neither side was", "; or ".join(other_costs)
    elif learner > workers:
        fewer = "`epochs`" if hasattr(settings, "epochs") else "`updates_per_step`"
        side, fix = "The learner was", f"lower {fewer} and raise `minibatch`, or use a GPU"
    elif spent["acting_s"] > spent["stepping_s"]:
        side, fix = "Acting was", "raise `envs_per_worker` or `workers`"
    else:
        side, fix = "The environment was", "raise `workers`"
    return (
        f"{side} the limit (learning took {learner:.0%} of the time, and gathering "
        f"{workers:.0%}). To go faster, {fix}."
    )


@contextmanager
def progress(total: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    console = Console(file=guarded(sys.stderr))
    if console.is_terminal and log.isEnabledFor(logging.INFO):
        columns = BarColumn(20), TextColumn("{task.description}"), TimeRemainingColumn()
        with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
            task = bar.add_task("starting", total=total)
            yield lambda m: bar.update(task, completed=m["steps"], description=describe(m))
        return
    last = -PLAIN_LINE_EVERY_S

    def show(metrics: Mapping[str, Any]) -> None:
        nonlocal last
        if time.monotonic() - last >= PLAIN_LINE_EVERY_S:
            last = time.monotonic()
            log.info("%s", describe(metrics))

    yield show
