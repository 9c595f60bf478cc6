"""Training from Python."""

import logging
import os
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from policies.errors import UsageError
from rollick.algorithms import resolve
from rollick.config.ml_agents.translation import Translation
from rollick.config.nested import merge
from rollick.config.schema import Settings
from rollick.config.validation import given_settings
from rollick.loading.environments import Env, find_env
from rollick.loading.stored_run import open_to_resume
from rollick.output import console
from rollick.runtime.head_start import importing_for_actors
from rollick.store import checkpoints, places
from rollick.store import folder as run_folder
from rollick.system.paths import Place
from rollick.system.process import let_threads_sleep
from rollick.training.metrics import Metrics
from rollick.training.opening import with_opening, with_script_again
from rollick.training.plan import Plan, continue_plan, make_plan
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
    trust: bool = False,
) -> Result:
    """Trains a new policy. The arguments override `settings`, whose keys may be dotted or nested.

    `callback` gets each line of metrics, and stops the run by returning True. If it requires a
    second argument, that is the live `Run`. Ctrl-C saves, and then raises KeyboardInterrupt. With
    `resume`, a run that is already in `out` is continued. `trust` accepts the code that such a run
    names, or that `start_from` and the opponents do.
    """
    checked, env, translation = _checked(
        settings, env, algo=algo, steps=steps, workers=workers, seed=seed, out=out
    )
    with _head_start(checked):
        return _train(checked, env, translation, callback, resume, trust)


def _head_start(checked: Settings) -> AbstractContextManager[None]:
    has_workers = checked.workers > 0 or "workers" not in checked.model_fields_set
    return importing_for_actors(has_workers, checked.address)


def _train(
    checked: Settings,
    env: Env | None,
    translation: Translation | None,
    callback: Callback | None,
    resume: bool,
    trust: bool,
) -> Result:
    if not checked.out:
        if resume:
            raise UsageError("`--resume` needs `--out`, the folder in which to look for the run.")
        plan = make_plan(checked, env, trust, translation)
        fresh = Place(run_folder.fresh_path(plan.settings.algo, plan.source.name))
        return _start(plan, fresh, checked, callback)
    with places.run_to_write(checked.out, exists=None if resume else False) as place:
        if resume and run_folder.holds_run(place.path):
            given = checked.to_dict(given_only=True)
            if translation and checkpoints.has_any(place.path):
                given = translation.for_build(checkpoints.latest(place.path).env_spec)
            if given.get("observation_statistics") == "reset" and checkpoints.has_any(place.path):
                del given["observation_statistics"]  # which happens once
            return _continue(place, env, given_settings(given), callback, trust, repeated=True)
        run_folder.refuse_existing(place.path)
        return _start(make_plan(checked, env, trust, translation), place, checked, callback)


def _start(plan: Plan, place: Place, checked: Settings, callback: Callback | None) -> Result:
    plan = with_opening(plan)
    with run_folder.locked(place.path):
        run_folder.refuse_existing(place.path)  # another process may have been quicker
        plan.announce(checked.to_dict(given_only=True), None)
        return run_plan(plan, place, None, callback, "workers" not in checked.model_fields_set)


def resume(
    run: PathLike,
    *,
    steps: int | None = None,
    workers: int | None = None,
    env: Env | None = None,
    settings: Values | None = None,
    callback: Callback | None = None,
    trust: bool = False,
) -> Result:
    """Continues a run from its last checkpoint, up to `steps` in all."""
    console.speak_up()
    let_threads_sleep()
    asked = given_settings(settings, steps=steps, workers=workers)
    with places.run_to_write(run, exists=True) as place:
        return _continue(place, env, asked, callback, trust)


def _continue(
    place: Place,
    env: Env | None,
    asked: Values,
    callback: Callback | None,
    trust: bool,
    repeated: bool = False,
) -> Result:
    """`repeated` is true if the call is the one that started the run."""
    if not (path := place.path).is_dir():
        raise UsageError(f"There is no run folder {path}. Give the one that `rollick train` named.")
    with run_folder.locked(path):
        checked, env, checkpoint = open_to_resume(path, env, asked, trust)
        # The workers that it had are only a wish here: this may be another cluster.
        default_workers = "workers" not in asked
        if checkpoint is None:
            log.warning("The run was stopped before its first checkpoint, so it starts afresh.")
            plan = with_opening(make_plan(checked, env, trust))
        else:
            plan = continue_plan(checked, env, checkpoint, trust)
            is_evaluated = plan.is_evaluated(checkpoint)
            checkpoint = plan.ready_to_resume(path, checkpoint)
            done = checkpoint.learner["steps"]
            by_group = {g: own["steps"] for g, own in checkpoint.learner.get("groups", {}).items()}
            if is_evaluated and plan.is_complete(done, by_group):
                log.info("The run has done %s steps already. Raise --steps to go on.", f"{done:,}")
                return Result(place.out, {"steps": done})
            limits = plan.group_steps
            are_done = (g in limits and by_group[g] >= limits[g] for g in plan.env_spec.groups)
            if done < checked.steps and all(are_done):
                raise UsageError(
                    "Every group has done its own steps, so none would learn. Raise "
                    f"`groups.{next(iter(limits))}.steps` too."
                )
            last_stage = checkpoint.counters.get("stage", 0) >= checked.last_stage
            saved = Metrics(checkpoint, checked.limits())
            reached = last_stage and saved.reached(checked.stop_return)
            if is_evaluated and repeated and reached:
                log.info("The run has reached `stop_return` already. Raise it to go on.")
                return Result(place.out, {"steps": done}, "stop_return")
            plan = with_script_again(plan, checkpoint)
        plan.announce(merge(asked), checkpoint)
        with _head_start(plan.settings):
            return run_plan(plan, place, checkpoint, callback, default_workers)


def build(
    algo: "str | Algorithm", env: Env, settings: Values | None = None
) -> tuple["Worker", "Learner"]:
    """A worker and a learner in this process, for a training loop of your own."""
    checked, found, translation = _checked(settings, env, algo=algo, workers=0)
    plan = make_plan(checked, found, translation=translation)
    if plan.settings.curriculum:
        raise UsageError("Only `train` moves through a `curriculum`. In a loop, set `env_args`.")
    if plan.settings.groups:
        raise UsageError("Only `train` takes `groups`. In a loop, all share one set of settings.")
    from rollick.runtime.inline import learner_apart  # imports torch, whose threads are now set up

    plan = with_opening(plan)
    builder = plan.builder()
    learner = learner_apart(partial(builder.learner, plan.learner_inputs), plan.settings.seed)
    for level, message in learner.status().notices:  # there is no driver to log them
        log.log(level, "%s", message)
    if learner.step.recorded:
        learner.step.recorded.notify = log.log
    worker = builder.worker()
    loop = _loops[learner] = UserLoop(plan, worker)
    worker.collect = loop.counting(worker.collect, learner)
    return worker, learner


def save(learner: "Learner", out: PathLike) -> Path | str:
    """Writes a learner from `build` as a run folder, and returns the folder's path or URL.

    Each call adds a checkpoint, and the metrics of the episodes that its worker has played.
    """
    if learner not in _loops:
        raise UsageError("`save` takes the learner that `rollick.build` returned, and a folder.")
    with places.run_to_write(out, exists=None) as place:
        _loops[learner].save(learner, place)
    return place.out


def make_env(env: Env, **env_args: Any) -> Any:
    """The environment as a worker makes it: an Atari game comes with its preprocessing."""
    return find_env(env, env_args)()


def _checked(
    values: Values | None, env: Env | None, **options: Any
) -> tuple[Settings, Env | None, Translation | None]:
    console.speak_up()
    let_threads_sleep()
    return resolve.check_layers([given_settings(values, **options)], env)
