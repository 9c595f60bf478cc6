"""Training from Python."""

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from policies.errors import UsageError
from rollick import checkpoints, console, places, presets, run_folder
from rollick.environments import Env, find_env
from rollick.plan import continue_plan, make_plan, stored_env
from rollick.process import let_threads_sleep
from rollick.released import with_released_behaviour
from rollick.running import Result, run_plan
from rollick.session import Listener
from rollick.settings import Settings
from rollick.settings_file import naming_lines, read_settings
from rollick.validation import merge

if TYPE_CHECKING:
    from learner.learner import Learner
    from rollout.worker import Worker

PathLike = str | os.PathLike[str]
Values = Mapping[str, Any]

log = logging.getLogger("rollick")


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
        return run_plan(plan, path, None, callback, "workers" not in checked.model_fields_set)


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
        stored = with_released_behaviour(stored)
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
            return run_plan(make_plan(checked, env), path, None, callback, default_workers)
        plan = continue_plan(checked, env, checkpoint)
        done = checkpoint.learner["steps"]
        if done >= checked.steps:
            log.info("The run has done %s steps already. Raise --steps to go on.", f"{done:,}")
            return Result(path, {"steps": done})
        return run_plan(plan, path, plan.with_replay(path, checkpoint), callback, default_workers)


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
