"""Trains one trial where Tune has put it, and keeps its record."""

import logging
import queue
import threading
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from policies.errors import RunError, UsageError
from rollick import api
from rollick.config.nested import merge
from rollick.output import endings
from rollick.store import checkpoints, places
from rollick.sweep.folder import Record, Status, SweepFolder
from rollick.sweep.population import take_over
from rollick.system import paths

Order = Literal["stop", "interrupt"]
# Tune compares single numbers, so a trial that breaks a limit reports one beyond any real score.
FAR_BEHIND = 1e30

log = logging.getLogger("rollick")


@dataclass(frozen=True)
class Assignment:
    """What every trial is told. `settings` and `values` are by the trial's name."""

    out: str
    token: str
    metric: str
    every_steps: int | None
    population: bool
    settings: dict[str, dict[str, Any]]
    values: dict[str, dict[str, Any]]
    mode: str = "max"


class Check(NamedTuple):
    """The metric after `round` times `every_steps`."""

    round: int
    score: float


def excess_in(line: Mapping[str, Any], metric: str) -> float:
    """Over the limits, of the episodes that `metric` was measured on."""
    return line.get("eval_limit_excess" if metric.startswith("eval_") else "limit_excess") or 0.0


def score_to_compare(line: Mapping[str, Any], metric: str, mode: str) -> float | None:
    if line.get(metric) is None:
        return None
    if excess := excess_in(line, metric):
        return FAR_BEHIND * (1 + excess) * (-1 if mode == "max" else 1)
    return float(line[metric])


class TrialRun:
    """Training has a thread of its own, so that the trial can answer Tune at any time.

    At a check the run waits for the next `advance`. A member of a population ends there instead,
    as it may go on in another process. It gets `values`, and first takes over the run of `donor`.
    """

    def __init__(
        self, assignment: Assignment, name: str, values: dict[str, Any], donor: str | None
    ) -> None:
        self._assignment, self._name, self._values, self._donor = assignment, name, values, donor
        self._folder = SweepFolder(assignment.out)
        self._events: queue.Queue[Check | Status] = queue.Queue()
        self._go_on = threading.Semaphore(0)
        self._order: Order | None = None
        self._waiting = False
        self._ended_at: Check | None = None
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def advance(self, timeout_s: float) -> Check | Status | None:
        """The next check, or how the trial ended, or None if neither came in time."""
        if self._waiting:
            self._go_on.release()
        try:
            event = self._events.get(timeout=timeout_s)
        except queue.Empty:
            event = None
        self._waiting = isinstance(event, Check)
        return event

    def end(self, order: Order) -> None:
        """Returns once the run is saved. After `stop`, the sweep does not continue it."""
        self._order = self._order or order
        self._go_on.release()
        self._thread.join()

    def _run(self) -> None:
        record = Record(self._values)
        try:
            record = self._folder.record(self._name) or record
            self._begin(record)
            self._train(record)
            if self._order == "stop":
                record.status = "stopped"
                self._folder.write(f"{self._name}/{paths.ENDING}", b"The sweep stopped it early.\n")
            elif not self._ended_at:
                record.status = "done"
        except KeyboardInterrupt:
            pass
        except BaseException as error:
            if not isinstance(error, UsageError | RunError):
                log.error("%s", traceback.format_exc())
            record.status, record.error = "failed", endings.describe(error)
        try:
            self._folder.write_record(self._name, record)
        except (UsageError, RunError, OSError) as error:
            log.error("%s: %s", self._name, error)
            record.status = "failed"
        paused = record.status == "unfinished" and self._ended_at
        self._events.put(paused or record.status)

    def _begin(self, record: Record) -> None:
        record.status, record.error = "unfinished", None
        if self._assignment.population and not record.history:
            record.history = [{"steps": 0, "trial": self._name, "values": self._values}]
        if self._donor:
            steps, record.history = take_over(self._folder, self._donor, self._name, record.history)
            record.history.append({"steps": steps, "trial": self._name, "values": self._values})
        record.values = self._values
        self._folder.write_record(self._name, record)

    def _train(self, record: Record) -> None:
        assignment = self._assignment
        settings = assignment.settings[self._name]
        if assignment.population:
            settings = merge(settings, self._values)
        # This holds a URL's lease itself, and so knows the step at which the local copy stands.
        with places.run_to_write(self._folder.place(self._name), exists=None) as place:
            every = assignment.every_steps
            last_round = _saved_steps(place.path) // every if every else 0
            total = settings["steps"]

            def callback(line: Mapping[str, Any]) -> bool:
                nonlocal last_round
                place.check()
                score = score_to_compare(line, assignment.metric, assignment.mode)
                is_due = every and line["steps"] // every > last_round and line["steps"] < total
                if every and is_due and score is not None:
                    last_round = line["steps"] // every
                    self._report(Check(last_round, score), record)
                if self._order == "interrupt":
                    raise KeyboardInterrupt
                return bool(self._order or self._ended_at)

            result = api.train(settings=settings, out=place.path, callback=callback, resume=True)
        if result.reason != "callback":  # it came to its own end at the same time
            self._ended_at = self._order = None

    def _report(self, check: Check, record: Record) -> None:
        if self._assignment.population:
            self._ended_at = check
        elif not self._order:
            record.checks.append(check)
            self._folder.write_record(self._name, record)
            self._events.put(check)
            self._go_on.acquire()


def _saved_steps(run: Path) -> int:
    return int(checkpoints.latest(run).learner["steps"]) if checkpoints.has_any(run) else 0
