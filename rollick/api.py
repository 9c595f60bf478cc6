"""Training from Python."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from policies.errors import RunError, UsageError
from rollick import checkpoints, console, flow, presets, run_folder
from rollick.environments import Env, find_env
from rollick.interrupts import catch_interrupts
from rollick.plan import Plan, make_plan, refuse_other_spaces, stored_env
from rollick.runtime import open_runtime
from rollick.session import Listener, Session
from rollick.settings import ActorCriticSettings, ReplaySettings, Settings, merge
from rollick.settings_file import read_settings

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
    path = Path(checked.out).expanduser() if checked.out else None
    if path:
        run_folder.refuse_existing(path)
    plan = make_plan(checked, env)
    path = path or run_folder.fresh_path(checked.algo, plan.source.name)
    with run_folder.locked(path):
        run_folder.refuse_existing(path)  # another process may have been quicker
        return _run(plan, path.resolve(), None, callback)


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
    path = Path(run).expanduser().resolve()
    if not path.is_dir():
        raise UsageError(f"There is no run folder {path}. Give the one that `rollick train` named.")
    with run_folder.locked(path):
        console.speak_up()
        checkpoint = checkpoints.latest(path)
        config = path / run_folder.CONFIG
        stored = read_settings(config) if config.exists() else checkpoint.settings
        values = merge(stored, settings or {})
        checked, env = _checked(values, stored_env(values, env), steps=steps, workers=workers)
        source = find_env(env, checked.env_args)
        refuse_other_spaces(checkpoint.world, source, checked.model_dump())
        plan = Plan(presets.resolve(checked, checkpoint.world), source, checkpoint.world)
        _refuse_other_design(plan, checkpoint)
        done = checkpoint.learner["steps"]
        if done >= checked.steps:
            log.info("The run has done %s steps already. Raise --steps to go on.", f"{done:,}")
            return Result(path, {"steps": done})
        if isinstance(plan.settings, ReplaySettings) and plan.settings.save_replay:
            checkpoints.add_replay(path, checkpoint)
        return _run(plan, path, checkpoint, callback)


def build(algo: str, env: Env, settings: Values | None = None) -> tuple["Worker", "Learner"]:
    """A worker and a learner in this process, for a training loop of your own."""
    plan = make_plan(*_checked(settings, env, algo=algo, workers=0))
    recipe = plan.recipe()
    return recipe.worker(plan.source.name, plan.source, 0), recipe.learner()


def make_env(env: Env, **env_args: Any) -> Any:
    """The environment as a worker makes it: an Atari game comes with its preprocessing."""
    return find_env(env, env_args)()


def _checked(values: Values | None, env: Env | None, **options: Any) -> tuple[Settings, Env | None]:
    console.speak_up()
    if not isinstance(values, Mapping | None):
        raise UsageError("`settings` must be a dict, such as {'lr': 3e-4}.")
    given = merge(values or {}, {key: value for key, value in options.items() if value is not None})
    named = given.pop("env", None)
    return presets.check(given), named if env is None else env


def _refuse_other_design(plan: Plan, checkpoint: checkpoints.Checkpoint) -> None:
    was = vars(checkpoint.design) | {"algo": checkpoint.settings["algo"]}
    now = vars(presets.design(plan.settings)) | {"algo": plan.settings.algo}
    if changed := [name for name in reversed(was) if was[name] != now[name]]:
        raise UsageError(
            f"`{changed[0]}` cannot change when a run resumes: it was {was[changed[0]]!r}. "
            "Put it back, or train a new run."
        )


def _run(
    plan: Plan, path: Path, checkpoint: checkpoints.Checkpoint | None, callback: Listener | None
) -> Result:
    settings = plan.settings
    start = (checkpoint.learner["steps"], checkpoint.tally["time_s"]) if checkpoint else (0, 0.0)
    with ExitStack() as stack:
        folder = run_folder.RunFolder(path, plan.stored_settings(), *start)
        stack.callback(folder.close)
        signals = stack.enter_context(ExitStack())  # ours stay in place until Ray has ended
        runtime = stack.enter_context(
            open_runtime(settings.workers, settings.address, settings.device)
        )
        session = Session(plan, runtime, folder, checkpoint)
        session.interrupted = signals.enter_context(catch_interrupts())
        log.info("Training %s on %s, in %s.", settings.algo, plan.source.name, path)
        with console.progress(settings.steps) as show:
            session.listener = lambda metrics: (show(metrics), callback and callback(metrics))[1]
            try:
                _flow(plan, session)
            except Exception:
                session.listener = show
                if session.unsaved:
                    with suppress(RunError):  # the first error is the one to tell
                        session.save()
                        log.info("What was learned so far is saved in %s.", path)
                raise
            if session.unsaved or not (session.metrics or checkpoint):
                session.save()
    if session.metrics:
        log.info("%s.", console.describe(session.metrics))
    if session.interrupted.is_set():
        log.info("Interrupted. `rollick resume` continues the run in %s.", path)
        raise KeyboardInterrupt
    return Result(path, session.metrics)


def _flow(plan: Plan, session: Session) -> None:
    settings = plan.settings
    if not isinstance(settings, ActorCriticSettings):
        flow.as_they_arrive(session, 1, overlap=True, max_lag=None)
        return
    shipments = settings.batch // (settings.envs_per_worker * settings.unroll)
    if plan.preset.rounds:
        flow.in_rounds(session, shipments, settings.overlap)
    else:
        # In the usual course of things, every other worker delivers once in the meantime.
        max_lag = settings.max_lag + settings.workers // shipments
        flow.as_they_arrive(session, shipments, settings.overlap, max_lag)
