"""Runs a plan from its start to its end. Every ending saves, and gives its reason."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policies.errors import RunError
from rollick import checkpoints, console, endings, pipes, run_folder, user_code
from rollick.flow import flow
from rollick.plan import Plan
from rollick.runtime import open_runtime
from rollick.session import Listener, Session

log = logging.getLogger("rollick")


@dataclass(frozen=True)
class Result:
    """The run folder, the last line of its metrics, and what ended the run."""

    out: Path
    metrics: dict[str, Any]
    reason: endings.Reason = "steps"


def run_plan(
    plan: Plan,
    path: Path,
    checkpoint: checkpoints.Checkpoint | None,
    callback: Listener | None,
    default_workers: bool,
) -> Result:
    settings, recipe = plan.settings, plan.recipe()
    named = user_code.find("callback", settings.callback)[1] if settings.callback else None
    session = None
    with ExitStack() as stack:
        stack.callback(pipes.closed.clear)  # the program may go on to another run
        folder = run_folder.RunFolder(path, plan.stored_settings())
        stack.callback(folder.close)
        log.info("Training %s on %s, in %s.", settings.algo, plan.source.name, path)
        signals = stack.enter_context(ExitStack())  # ours stay in place until Ray has ended
        actors = ExitStack()
        stack.callback(_close, actors)
        try:
            runtime = actors.enter_context(open_runtime(settings, default_workers))
            session = Session(plan, recipe, runtime, folder, checkpoint)
            signals.enter_context(session.interrupts.catching())
            with console.progress(settings.steps) as show:
                session.listeners = [one for one in (show, named, callback) if one]
                session.run(flow)
            if session.interrupts.cause:
                raise KeyboardInterrupt
            if session.reason is None:
                raise RunError("Its output was closed, as by `head`. Send it to a file instead.")
        except BaseException as error:
            _end_early(error, session, folder)
            if isinstance(error, SystemExit) and not isinstance(error, endings.CallbackExit):
                raise endings.exit_as_error(error) from None
            raise
        _sum_up(session)
        _give_reason(folder, logging.INFO, f"The run ended: {endings.REASONS[session.reason]}.")
    return Result(path, session.metrics, session.reason)


def _end_early(error: BaseException, session: Session | None, folder: run_folder.RunFolder) -> None:
    """Saves what there is, and says what happened. It raises nothing: `error` is what to tell."""
    if session:
        try:
            session.rescue()
        except (Exception, SystemExit) as second:
            log.warning("The latest steps could not be saved: %s.", endings.describe(second))
    if session and session.interrupts.cause and isinstance(error, KeyboardInterrupt):
        _sum_up(session)
        reason = f"Interrupted by {session.interrupts.cause}."
    elif isinstance(error, KeyboardInterrupt):
        reason = "Interrupted."
    elif session and (session.metrics or session.saved_steps):
        reason = f"The run ended early: {endings.describe(error)}."
    else:
        return  # the run never began, and the error says all
    if session and session.saved_steps:
        reason += f" It is saved at step {session.saved_steps:,}."
    _give_reason(folder, logging.WARNING, reason)
    if session and session.saved_steps:
        log.info("`rollick resume` continues the run in %s.", folder.path)


def _sum_up(session: Session) -> None:
    if session.metrics:
        log.info("%s.", console.describe(session.metrics))
        log.info("%s", console.name_limit(session.tally.spent, session.plan.settings))


def _give_reason(folder: run_folder.RunFolder, level: int, reason: str) -> None:
    """The folder keeps it too, as nobody may be reading the log."""
    folder.note_ending(reason)
    log.log(level, "%s", reason)


def _close(actors: ExitStack) -> None:
    """The run is saved by now, so an environment's `close` does not change its outcome."""
    try:
        actors.close()
    except (Exception, SystemExit) as error:
        log.warning("An environment could not be closed: %s.", endings.describe(error))
