"""Runs a plan from its start to its end."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policies.errors import RunError
from rollick import checkpoints, console, run_folder, user_code
from rollick.flow import flow
from rollick.interrupts import catch_interrupts
from rollick.plan import Plan
from rollick.runtime import open_runtime
from rollick.session import Listener, Session

log = logging.getLogger("rollick")


@dataclass(frozen=True)
class Result:
    """The run folder, and the last line of its metrics."""

    out: Path
    metrics: dict[str, Any]


def run_plan(
    plan: Plan,
    path: Path,
    checkpoint: checkpoints.Checkpoint | None,
    callback: Listener | None,
    default_workers: bool,
) -> Result:
    settings, recipe = plan.settings, plan.recipe()
    named = user_code.find("callback", settings.callback)[1] if settings.callback else None
    with ExitStack() as stack:
        folder = run_folder.RunFolder(path, plan.stored_settings())
        stack.callback(folder.close)
        log.info("Training %s on %s, in %s.", settings.algo, plan.source.name, path)
        signals = stack.enter_context(ExitStack())  # ours stay in place until Ray has ended
        runtime = stack.enter_context(open_runtime(settings, default_workers))
        session = Session(plan, recipe, runtime, folder, checkpoint)
        session.interrupted = signals.enter_context(catch_interrupts())
        with console.progress(settings.steps) as show:
            session.listeners = [one for one in (show, named, callback) if one]
            try:
                session.run(flow)
            except (Exception, KeyboardInterrupt):
                session.listeners = [show]
                if session.unsaved:
                    with suppress(RunError):  # the first error is the one to tell
                        session.save()
                        log.info("What was learned so far is saved in %s.", path)
                raise
    if session.metrics:
        log.info("%s.", console.describe(session.metrics))
        log.info("%s", console.name_limit(session.tally.spent, settings))
    if session.interrupted.is_set():
        if session.metrics or checkpoint:
            log.info("Interrupted. `rollick resume` continues the run in %s.", path)
        raise KeyboardInterrupt
    return Result(path, session.metrics)
