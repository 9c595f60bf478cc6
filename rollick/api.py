"""Training from Python."""

import logging
import os
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from policies.errors import UsageError
from rollick.config import resolve
from rollick.config.schema import Settings
from rollick.config.validation import given_settings, merge
from rollick.loading.environments import Env, find_env
from rollick.runtime.process import let_threads_sleep
from rollick.store import checkpoints, paths
from rollick.store import folder as run_folder
from rollick.store.stored_run import open_to_resume
from rollick.training import console
from rollick.training.plan import continue_plan, make_plan
from rollick.training.reporting import Callback
from rollick.training.running import Result, run_plan
from rollick.training.user_loop import UserLoop

if TYPE_CHECKING:
    from learner.learner import Learner
    from rollick.algorithms.spec import Algorithm
    from rollout.worker import Worker

PathLike = str | os.PathLike[str]
Values = Mapping[str, Any]

log = logging.getLogger("rollick")
_loops: "weakref.WeakKeyDictionary[Learner, UserLoop]" = weakref.WeakKeyDictionary()


def train(
    algo: "str | Algorithm | None" = None,
    env: Env | None = None,
    *,
    steps: int | None = None,
    workers: int | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    settings: Values | None = None,
    callback: Callback | None = None,
    resume: bool = False,
) -> Result:
    """Trains a new policy. The arguments override `settings`, whose keys may be dotted or nested.

    `callback` gets each line of metrics, and stops the run by returning True. Ctrl-C saves, and
    then raises KeyboardInterrupt. With `resume`, a run that is already in `out` is continued.
    """
    checked, env = _checked(
        settings, env, algo=algo, steps=steps, workers=workers, seed=seed, out=out
    )
    path = paths.output(checked.out) if checked.out else None
    if resume and not path:
        raise UsageError("`--resume` needs `--out`, the folder in which to look for the run.")
    if path and resume and run_folder.holds_run(path):
        return _repeat(path, checked, env, callback)
    if path:
        run_folder.refuse_existing(path)
    plan = make_plan(checked, env)
    path = path or run_folder.fresh_path(checked.algo, plan.source.name)
    with run_folder.locked(path):
        run_folder.refuse_existing(path)  # another process may have been quicker
        plan.announce(checked.to_dict(given_only=True), None)
        return run_plan(plan, path, None, callback, "workers" not in checked.model_fields_set)


def _repeat(path: Path, checked: Settings, env: Env | None, callback: Callback | None) -> Result:
    """Continues a run under the call that started it."""
    given = checked.to_dict(given_only=True)
    if given.get("observation_statistics") == "reset" and checkpoints.has_any(path):
        del given["observation_statistics"]  # which happens once
    return resume(path, env=env, settings=given, callback=callback)


def resume(
    run: PathLike,
    *,
    steps: int | None = None,
    workers: int | None = None,
    env: Env | None = None,
    settings: Values | None = None,
    callback: Callback | None = None,
) -> Result:
    """Continues a run from its last checkpoint, up to `steps` in all."""
    path = paths.existing(run)
    if not path.is_dir():
        raise UsageError(f"There is no run folder {path}. Give the one that `rollick train` named.")
    with run_folder.locked(path):
        console.speak_up()
        let_threads_sleep()
        asked = given_settings(settings, steps=steps, workers=workers)
        checked, env, checkpoint = open_to_resume(path, env, asked)
        # The workers that it had are only a wish here: this may be another cluster.
        default_workers = "workers" not in asked
        if checkpoint is None:
            log.warning("The run was stopped before its first checkpoint, so it starts afresh.")
            plan = make_plan(checked, env)
        else:
            plan = continue_plan(checked, env, checkpoint)
            if (done := checkpoint.learner["steps"]) >= checked.steps:
                log.info("The run has done %s steps already. Raise --steps to go on.", f"{done:,}")
                return Result(path, {"steps": done})
            checkpoint = plan.ready_to_resume(path, checkpoint)
        plan.announce(merge(asked), checkpoint)
        return run_plan(plan, path, checkpoint, callback, default_workers)


def build(
    algo: "str | Algorithm", env: Env, settings: Values | None = None
) -> tuple["Worker", "Learner"]:
    """A worker and a learner in this process, for a training loop of your own."""
    plan = make_plan(*_checked(settings, env, algo=algo, workers=0))
    from rollick.runtime.inline import learner_apart  # imports torch, whose threads are now set up

    builder = plan.builder()
    learner = learner_apart(partial(builder.learner, plan.learner_inputs), plan.settings.seed)
    for level, message in learner.standing().notices:  # there is no driver to log them
        log.log(level, "%s", message)
    if learner.step.recorded:
        learner.step.recorded.notify = log.log
    worker = builder.worker()
    loop = _loops[learner] = UserLoop(plan)
    worker.collect = loop.counting(worker.collect, learner)  # type: ignore[method-assign]
    return worker, learner


def save(learner: "Learner", out: PathLike) -> Path:
    """Writes a learner from `build` as a run folder, and returns the folder's path.

    Each call adds a checkpoint, and the metrics of the episodes that its worker has played.
    """
    if learner not in _loops:
        raise UsageError("`save` takes the learner that `rollick.build` returned, and a folder.")
    _loops[learner].save(learner, path := paths.output(out))
    return path


def make_env(env: Env, **env_args: Any) -> Any:
    """The environment as a worker makes it: an Atari game comes with its preprocessing."""
    return find_env(env, env_args)()


def _checked(values: Values | None, env: Env | None, **options: Any) -> tuple[Settings, Env | None]:
    console.speak_up()
    let_threads_sleep()
    given = merge(given_settings(values, **options))
    named = given.pop("env", None)
    return resolve.check(given), named if env is None else env
