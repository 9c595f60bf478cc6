"""Runs a sweep's trials with Ray Tune."""

import functools
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayError
from ray.tune.search import BasicVariantGenerator

from policies.errors import RunError, UsageError
from rollick.code import shipping
from rollick.config.schema import Settings
from rollick.output import endings
from rollick.runtime import private
from rollick.runtime.cluster import OWN_RAY, connected, environment
from rollick.sweep import search, trainable
from rollick.sweep.folder import Record
from rollick.sweep.trial_run import Assignment, Order
from rollick.sweep.trials import Sweep, Trial
from rollick.system.interrupts import Interrupts
from rollick.system.process import cores

# A trial whose process or node is lost goes on from its last checkpoint, this many times.
RESTARTS = 2
FIRST_NOTICE_S, NOTICE_EVERY_S = 30.0, 60.0
TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # which prints a banner, whatever `verbose` is
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # a run folder has the metrics
    "TUNE_DISABLE_AUTO_INIT": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # only a check has a score
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
}
# It gives each actor a runtime environment, which takes an agent that local mode leaves out.
ACTOR_CLASS = "ray.tune.execution.class_cache._ActorClassCache.get"
# The name of a trial in its config. No setting has such a key.
NAME = "#trial"

# It gets the name of a trial that has ended, and the cause if its process has died.
NoteEnd = Callable[[str, str | None], None]

log = logging.getLogger("rollick")


@contextmanager
def open_tune(
    sweep: Sweep, trials: Mapping[str, Trial], assignment: Assignment, note_end: NoteEnd
) -> Iterator["Tune"]:
    """Ctrl-C, SIGTERM and SIGHUP save the running trials, and then raise KeyboardInterrupt."""
    settings = [trial.resolved for trial in trials.values()]
    bundle = shipping.bundle(list({file for one in settings for file in one.env_files}))
    largest = max(_cpus(one) for one in settings)
    local_cpus = (sweep.section.concurrent or 0) * largest or max(cores(), largest)
    remote, interrupts = functools.cache(ray.remote), Interrupts()
    with ExitStack() as stack:
        stack.enter_context(private.replaced(ACTOR_CLASS, lambda _, actor: remote(actor)))
        stack.enter_context(environment(TUNE_ENVIRONMENT))
        signals = stack.enter_context(ExitStack())  # our handlers stay until Ray has ended
        stack.enter_context(connected(settings[0].address, local_cpus))
        signals.enter_context(interrupts.catching())
        yield Tune(sweep, trials, assignment, bundle, interrupts, note_end)


def _cpus(settings: Settings) -> int:
    return settings.workers or settings.threads or 1


def _resources(settings: Settings) -> list[dict[str, float]]:
    """One bundle for each of a trial's processes that takes any. The first is the trial's own."""
    gpu = {"GPU": 1.0} if settings.device == "cuda" else {}
    if not settings.workers:
        return [{"CPU": float(_cpus(settings))} | gpu]
    worker = {"CPU": 1.0} | ({} if OWN_RAY in os.environ else settings.worker_resources)
    return [{}, *[worker] * settings.workers, *([gpu] * settings.learners if gpu else [])]


class Tune:
    def __init__(
        self,
        sweep: Sweep,
        trials: Mapping[str, Trial],
        assignment: Assignment,
        bundle: shipping.Bundle,
        interrupts: Interrupts,
        note_end: NoteEnd,
    ) -> None:
        self.sweep, self.assignment = sweep, assignment
        self.interrupts, self.note_end = interrupts, note_end
        needs = {name: _resources(one.resolved) for name, one in trials.items()}
        self._ranges = sweep.section.ranges if sweep.section.population else {}
        actor = tune.with_parameters(
            trainable.Trial, assignment=assignment, ranges=self._ranges, bundle=bundle
        )
        self._actor = tune.with_resources(
            actor, lambda config: tune.PlacementGroupFactory(needs[config[NAME]])
        )
        gpus = max(sum(one.get("GPU", 0) for one in bundles) for bundles in needs.values())
        if OWN_RAY in os.environ and gpus > (found := ray.cluster_resources().get("GPU", 0)):
            raise UsageError(
                f"With `device` cuda a trial takes {gpus:g} GPUs, and Ray finds {found:g} on this "
                "machine. Set `device` to cpu, or lower `learners`."
            )

    def run(self, names: Sequence[str], records: Mapping[str, Record], scheduled: bool) -> None:
        """Runs these trials to their end. `records` say where all trials stood at the start."""
        sweep, scheduler = self.sweep, None
        if scheduled and sweep.every_steps:
            steps = max(trial.resolved.steps for trial in sweep.trials)
            scheduler = search.scheduler(sweep.section, steps / sweep.every_steps)
        if scheduler and sweep.section.early_stopping:
            for name in records.keys() - names:
                scheduler.on_trial_add(None, earlier := SimpleNamespace(trial_id=name))
                _recall(scheduler, earlier, records[name])
        points = [
            {NAME: name} | search.to_tune(self._ranges, records[name].values) for name in names
        ]
        watcher = _Watcher(self, scheduler, records)
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        with tempfile.TemporaryDirectory(prefix="rollick-") as scratch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"ray\.")
            try:
                tune.run(
                    self._actor,
                    config={NAME: tune.choice(names)} | search.space(self._ranges),
                    num_samples=len(names),
                    search_alg=BasicVariantGenerator(points, sweep.section.concurrent or 0),
                    scheduler=scheduler,
                    callbacks=[watcher],
                    trial_name_creator=lambda trial: trial.config[NAME],
                    trial_dirname_creator=lambda trial: trial.trial_id,
                    storage_path=scratch,
                    max_failures=RESTARTS,
                    raise_on_failed_trial=False,
                    reuse_actors=True,
                    verbose=0,
                )
            except _Abandoned:
                assert watcher.error
                raise watcher.error from None


def _recall(scheduler: Any, trial: Any, record: Record) -> None:
    """Tells a new scheduler of the reports that a trial made before the sweep was stopped."""
    for number, score in record.checks:
        scheduler.on_trial_result(None, trial, {search.ROUND: number, search.SCORE: score})


class _Abandoned(Exception):
    """Leaves Tune's loop, which ends its actors only after an `Exception`."""


class _Watcher(tune.Callback):  # type: ignore[misc]
    """Follows Tune's loop in the driver. Once there is an `error`, it ends the loop."""

    def __init__(self, owner: Tune, scheduler: Any, records: Mapping[str, Record]) -> None:
        self._owner, self._scheduler, self._records = owner, scheduler, records
        self.error: BaseException | None = None
        self._busy_at = time.monotonic()
        self._notice_at = self._busy_at + FIRST_NOTICE_S

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if self._scheduler and self._owner.sweep.section.early_stopping:
            _recall(self._scheduler, trial, self._records[str(trial)])

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        if node := result.get("unshared"):
            self.error = UsageError(
                f"The node {node} does not see the folder {self._owner.assignment.out}, so its "
                "trials would be lost with it. Give --out a folder that every node shares, or a "
                "URL such as s3://bucket/sweep."
            )
        elif result["done"]:
            if search.ROUND in result:  # the scheduler has decided so
                _end([trial], "stop")
            self._owner.note_end(str(trial), None)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        error = trial.get_pickled_error() or trial.get_error() or RunError("its process died")
        self._owner.note_end(str(trial), endings.describe(RunError(error)))

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        running, now = [one for one in trials if one.status == "RUNNING"], time.monotonic()
        left = [one for one in trials if not one.is_finished()]
        if running or not left:
            self._busy_at = now
        elif now - self._busy_at > (limit := self._owner.sweep.trials[0].resolved.wait_timeout_s):
            wait = self._lack(left[0])
            self.error = RunError(f"{wait}. No room came within `wait_timeout_s`, {limit:g} s.")
        if left and now > self._notice_at:
            self._notice_at = now + NOTICE_EVERY_S
            if now - self._busy_at > FIRST_NOTICE_S:
                log.info("Waiting for a trial to start. %s.", self._lack(left[0]))
            else:
                log.info("Trials left: %d, with %d running.", len(left), len(running))
        if self._owner.interrupts.cause:
            self.error = KeyboardInterrupt()
        if self.error:
            _end(running, "interrupt")
            raise _Abandoned

    def _lack(self, trial: Any) -> str:
        needs, free = trial.placement_group_factory.required_resources, ray.available_resources()
        listed = (f"{x:g} {name} ({free.get(name, 0):g} free)" for name, x in needs.items())
        return f"A trial needs {' and '.join(listed)}"


def _end(trials: Sequence[Any], order: Order) -> None:
    """Waits until their runs are saved. Tune itself would kill an actor after a few seconds."""
    actors = filter(None, (trial.temporary_state.ray_actor for trial in trials))
    for future in [actor.end.remote(order) for actor in actors]:
        with suppress(RayError):
            ray.get(future)
