"""Training from Python."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from policies.errors import RunError, UsageError
from rollick import checkpoints, console, places, presets, run_folder, user_code
from rollick.environments import Env, find_env
from rollick.flow import flow
from rollick.interrupts import catch_interrupts
from rollick.plan import Plan, continue_plan, make_plan, stored_env
from rollick.process import let_threads_sleep
from rollick.runtime import open_runtime
from rollick.session import Listener, Session
from rollick.settings import Settings
from rollick.settings_file import naming_lines, read_settings
from rollick.validation import merge

if TYPE_CHECKING:
    from learner.learner import Learner
    from rollout.worker import Worker

PathLike = str | os.PathLike[str]
Values = Mapping[str, Any]

log = logging.getLogger("rollick")


@dataclass(frozen=True)
class Result:
    """The run folder, and the last line of its metrics."""

    out: Path
    metrics: dict[str, Any]


def train(
    algo: str | None = None,
    env: Env | None = None,
    *,
    steps: int | None = None,
    workers: int | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    settings: Values | None = None,
    callback: Listener | None = None,
) -> Result:
    """Trains a new policy. The arguments override `settings`, whose keys may be dotted or nested.

    `callback` gets each line of metrics, and stops the run by returning True. Ctrl-C saves, and
    then raises KeyboardInterrupt.
    """
    out = None if out is None else os.fspath(out)
    checked, env = _checked(
        settings, env, algo=algo, steps=steps, workers=workers, seed=seed, out=out
    )
    path = places.output(checked.out) if checked.out else None
    if path:
        run_folder.refuse_existing(path)
    plan = make_plan(checked, env)
    path = path or run_folder.fresh_path(checked.algo, plan.source.name)
    with run_folder.locked(path):
        run_folder.refuse_existing(path)  # another process may have been quicker
        return _run(plan, path, None, callback, "workers" not in checked.model_fields_set)


def resume(
    run: PathLike,
    *,
    steps: int | None = None,
    workers: int | None = None,
    env: Env | None = None,
    settings: Values | None = None,
    callback: Listener | None = None,
) -> Result:
    """Continues a run from its last checkpoint, up to `steps` in all."""
    path = places.existing(run)
    if not path.is_dir():
        raise UsageError(f"There is no run folder {path}. Give the one that `rollick train` named.")
    with run_folder.locked(path):
        console.speak_up()
        config = path / checkpoints.CONFIG
        unsaved = config.exists() and not checkpoints.listed(path)
        checkpoint = None if unsaved else checkpoints.latest(path)
        stored = (
            checkpoint.settings if checkpoint and not config.exists() else read_settings(config)
        )
        asked = merge(settings or {}, {} if workers is None else {"workers": workers})
        if "workers" in asked:
            stored["max_workers"] = None
        elif asked.get("max_workers"):
            stored.pop("workers", None)
        values = merge(stored, asked)
        with naming_lines([config] * config.exists(), asked | ({"steps": steps} if steps else {})):
            checked, env = _checked(values, stored_env(values, env), steps=steps)
        # The workers that it had are only a wish here: this may be another cluster.
        default_workers = "workers" not in asked
        if checkpoint is None:
            log.warning("The run was stopped before its first checkpoint, so it starts afresh.")
            return _run(make_plan(checked, env), path, None, callback, default_workers)
        plan = continue_plan(checked, env, checkpoint)
        done = checkpoint.learner["steps"]
        if done >= checked.steps:
            log.info("The run has done %s steps already. Raise --steps to go on.", f"{done:,}")
            return Result(path, {"steps": done})
        return _run(plan, path, plan.with_replay(path, checkpoint), callback, default_workers)


def build(algo: str, env: Env, settings: Values | None = None) -> tuple["Worker", "Learner"]:
    """A worker and a learner in this process, for a training loop of your own."""
    plan = make_plan(*_checked(settings, env, algo=algo, workers=0))
    recipe = plan.recipe()
    learner = recipe.learner(plan.lessons)
    return recipe.worker(), learner


def make_env(env: Env, **env_args: Any) -> Any:
    """The environment as a worker makes it: an Atari game comes with its preprocessing."""
    return find_env(env, env_args)()


def _checked(values: Values | None, env: Env | None, **options: Any) -> tuple[Settings, Env | None]:
    console.speak_up()
    let_threads_sleep()
    if not isinstance(values, Mapping | None):
        raise UsageError("`settings` must be a dict, such as {'lr': 3e-4}.")
    given = merge(values or {}, {key: value for key, value in options.items() if value is not None})
    named = given.pop("env", None)
    return presets.check(given), named if env is None else env


def _run(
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
