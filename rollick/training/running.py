"""Runs a plan from its start to its end. Every ending saves, and gives its reason."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from policies.errors import RunError
from rollick.code import user_code
from rollick.loading import trust
from rollick.output import console, endings, pipes
from rollick.runtime import open_runtime
from rollick.store import checkpoints
from rollick.store import folder as run_folder
from rollick.system.paths import Place
from rollick.training.live_run import Run, takes_run
from rollick.training.plan import Plan
from rollick.training.reporting import Callback
from rollick.training.schedules import run_schedule
from rollick.training.steering import was_steered
from rollick.training.trackers import Tracker
from rollick.training.trainer import Trainer

log = logging.getLogger("rollick")


@dataclass(frozen=True)
class Result:
    """The run folder or its URL, the last line of its metrics, and what ended the run."""

    out: Path | str
    metrics: dict[str, Any]
    reason: endings.Reason = "steps"


def run_plan(
    plan: Plan,
    place: Place,
    checkpoint: checkpoints.Checkpoint | None,
    callback: Callback | None,
    default_workers: bool,
) -> Result:
    settings = plan.settings
    named = user_code.find("callback", settings.callback)[1] if settings.callback else None
    callbacks = [one for one in (named, callback) if one]
    counters = checkpoint.counters if checkpoint else {}
    builder = plan.builder(steered=any(map(takes_run, callbacks)) or was_steered(counters))
    trainer = None
    with ExitStack() as stack:
        stack.callback(pipes.closed.clear)  # the program may go on to another run
        trust.remember(place.path, plan.stored_settings(), plan.code)
        folder = run_folder.RunFolder(place, plan.stored_settings())
        stack.callback(folder.close)
        log.info("Training %s on %s, in %s.", settings.algo, plan.source.name, place.out)
        tracker = None
        if settings.tracker:
            entry = counters.get("tracker_id"), place.path, plan.stored_settings()
            tracker = Tracker(settings.tracker, *entry)
            stack.callback(tracker.finish)
        signals = stack.enter_context(ExitStack())  # our handlers stay until Ray has ended
        actors = ExitStack()
        stack.callback(_close, actors)
        try:
            runtime = actors.enter_context(open_runtime(settings, default_workers))
            trainer = Trainer(plan, builder, runtime, folder, checkpoint)
            signals.enter_context(trainer.interrupts.catching())
            trainer.checkpointer.tracker_id = (
                tracker.run_id if tracker else counters.get("tracker_id")
            )
            trainer.reporter.listeners = [tracker.report] if tracker else []
            with console.progress(settings.steps) as show:
                own = [
                    partial(_with_run, one, Run(trainer)) if takes_run(one) else one
                    for one in callbacks
                ]
                trainer.reporter.callbacks = [*filter(None, [show]), *own]
                trainer.run(run_schedule)
            if trainer.interrupts.cause:
                raise KeyboardInterrupt
            if trainer.reason is None:
                raise RunError("Its output was closed, as by `head`. Send it to a file instead.")
        except BaseException as error:
            _end_early(error, trainer, folder)
            if isinstance(error, SystemExit) and not isinstance(error, endings.CallbackExit):
                raise endings.exit_as_error(error) from None
            raise
        if tracker:
            tracker.succeeded = True
        _sum_up(trainer, place)
        _give_reason(folder, logging.INFO, f"The run ended: {endings.REASONS[trainer.reason]}.")
    return Result(place.out, trainer.reporter.last_line, trainer.reason)


def _with_run(callback: Callback, run: Run, line: dict[str, Any]) -> object:
    return callback(line, run)


def _end_early(error: BaseException, trainer: Trainer | None, folder: run_folder.RunFolder) -> None:
    """Saves the run and logs why it ended. It raises nothing, as that would hide `error`."""
    if trainer:
        try:
            trainer.checkpointer.rescue()
        except (Exception, SystemExit) as second:
            log.warning("The latest steps could not be saved: %s.", endings.describe(second))
    saved_steps = trainer.checkpointer.saved_steps if trainer else 0
    if trainer and trainer.interrupts.cause and isinstance(error, KeyboardInterrupt):
        _sum_up(trainer)
        reason = f"Interrupted by {trainer.interrupts.cause}."
    elif isinstance(error, KeyboardInterrupt):
        reason = "Interrupted."
    elif trainer and (trainer.reporter.last_line or saved_steps):
        reason = f"The run ended early: {endings.describe(error)}."
    else:
        return  # the run never began, and the error says all
    if saved_steps:
        reason += f" It is saved at step {saved_steps:,}."
    _give_reason(folder, logging.WARNING, reason)
    if saved_steps:
        log.info("`rollick resume` continues the run in %s.", folder.path)


def _sum_up(trainer: Trainer, finished: Place | None = None) -> None:
    """A run that has `finished` in its place is also reviewed."""
    if line := trainer.reporter.last_line:
        log.info("%s.", console.describe(line))
        if finished:
            trainer.review.say(finished.path, finished.out, line)
        if not trainer.plan.algorithm.is_offline:
            log.info("%s", console.name_limit(trainer.metrics.spent, trainer.plan.settings))


def _give_reason(folder: run_folder.RunFolder, level: int, reason: str) -> None:
    """Logs the reason, and writes it to the run folder in case nobody reads the log."""
    folder.note_ending(reason)
    log.log(level, "%s", reason)


def _close(actors: ExitStack) -> None:
    """Ends the actors. The run is saved by now, so a failing `close` gets only a warning."""
    try:
        actors.close()
    except (Exception, SystemExit) as error:
        log.warning("An environment could not be closed: %s.", endings.describe(error))
