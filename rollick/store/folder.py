"""Writes a run's folder: its settings, its metrics and its TensorBoard events."""

import codecs
import contextlib
import itertools
import json
import re
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from policies.errors import RunError, UsageError
from rollick.config.files import HEADER, config_path, to_yaml
from rollick.store import checkpoints, pieces
from rollick.store.msgpack_files import replacing, write_atomically
from rollick.system import paths
from rollick.system.paths import ENDING, METRICS, SUPERSEDED, Place

LOCK = ".lock"
EVENTS = "events.out.tfevents"

# An uploader holds this to see a folder between two writes, and never half of a line or a save.
writing_lock = threading.Lock()


def holds_run(path: Path) -> bool:
    return any(p.exists() for p in (config_path(path), path / METRICS, path / checkpoints.FOLDER))


def refuse_existing(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file. `out` must be a new or empty folder.")
    if holds_run(path):
        raise already_there(path)


def already_there(run: object) -> UsageError:
    return UsageError(
        f"{run} already holds a run. Use `rollick resume` on it, or choose another --out."
    )


def parse_metrics(line: bytes) -> dict[str, Any] | None:
    """A line of `metrics.jsonl`, or None if it is blank, damaged or no JSON object."""
    try:
        metrics = json.loads(_cleaned(line))
    except (ValueError, RecursionError):
        return None
    return metrics if isinstance(metrics, dict) else None


def _cleaned(line: bytes) -> bytes:
    """Removes an editor's byte order mark, and the zeros that a power cut can leave."""
    return line.removeprefix(codecs.BOM_UTF8).lstrip(b"\0")


def fresh_path(algo: str, env: str) -> Path:
    """A new folder under `runs/`. Making it here keeps two runs from choosing the same."""
    paths.refuse_temporary_machine()
    label = re.sub(r"[^\w.-]+", "-", env.rpartition(":")[2]).strip("-")
    stem = f"{algo.rpartition(':')[2]}-{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    for count in itertools.count(1):
        path = paths.runs() / (stem if count == 1 else f"{stem}-{count}")
        with _writing(path, UsageError), contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            return path.resolve()
    raise AssertionError


@contextlib.contextmanager
def _writing(path: Path, error_type: type[Exception] = RunError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise error_type(f"Cannot write to {path}: {error.strerror}.") from None


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other processes from writing the folder. One that stays empty is removed."""
    lock = filelock.FileLock(path / LOCK, blocking=False)
    with _writing(path, UsageError):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"Another process is training in {path}. Stop it first.") from None
    try:
        yield
    finally:
        if is_empty := not config_path(path).exists():
            with contextlib.suppress(OSError):  # on Windows, only releasing it can delete it
                (path / LOCK).unlink()
        lock.release()
        if is_empty:
            with contextlib.suppress(OSError):
                path.rmdir()


def _append_event(path: Path, event: Event) -> None:
    with path.open("ab") as file:
        RecordWriter(file).write(event.SerializeToString())


class RunFolder:
    """A new run has its settings from the start, so that it can resume whenever it is killed.

    Nothing else is written until there is something to report, and a false start leaves no run.
    """

    def __init__(self, place: Place, settings: Mapping[str, Any]) -> None:
        self.path, self._check = place.path, place.check
        self._config = (HEADER + to_yaml(settings)).encode()
        self._start, self._start_s = 0, 0.0
        self._events: Path | None = None
        self._config_path = config_path(self.path)
        self._unused = not self._config_path.exists()
        if self._unused:
            write_atomically(self._config_path, self._config)

    def rewind(self, steps: int, time_s: float) -> None:
        """The run goes on from here. Later metrics are set aside at the next report."""
        self._start, self._start_s, self._events = steps, time_s, None

    def _begin(self) -> Path:
        """Prepares the folder for what follows, and returns a new file of events."""
        self._unused = False
        write_atomically(self._config_path, self._config)
        (self.path / ENDING).unlink(missing_ok=True)
        self._set_aside_newer_metrics()
        events = self.path / f"{EVENTS}.{time.time_ns()}.rollick"
        # From this version on, a start event makes TensorBoard drop what a resume went back on.
        _append_event(events, Event(wall_time=time.time(), file_version="brain.Event:2"))
        _append_event(events, Event(step=self._start + 1, session_log={"status": "START"}))
        return events

    def _set_aside_newer_metrics(self) -> None:
        """Each line is checked alone, so a damaged one takes no other with it."""
        if not pieces.join(path := self.path / METRICS):
            return
        with replacing(path) as kept, path.open("rb") as old, contextlib.ExitStack() as stack:
            aside = None
            for line in itertools.chain.from_iterable(map(bytes.splitlines, old)):
                if self._stays(line):
                    kept.write(_cleaned(line) + b"\n")
                elif line.strip():
                    aside = aside or stack.enter_context((self.path / SUPERSEDED).open("ab"))
                    aside.write(_cleaned(line) + b"\n")

    def _stays(self, line: bytes) -> bool:
        if (metrics := parse_metrics(line)) is None:
            return False
        limits = {"steps": self._start, "time_s": self._start_s}
        return not any(
            isinstance(metrics.get(key), int | float) and metrics[key] > limit
            for key, limit in limits.items()
        )

    def report(self, metrics: Mapping[str, Any]) -> None:
        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in metrics.items()
            if value is not None and name != "steps"
        ]
        event = Event(wall_time=time.time(), step=metrics["steps"], summary=Summary(value=values))
        self._check()
        with _writing(self.path), writing_lock:
            self._events = self._events or self._begin()
            with (self.path / METRICS).open("a") as file:
                file.write(json.dumps(metrics) + "\n")
            _append_event(self._events, event)

    def save(self, checkpoint: checkpoints.Checkpoint, best: bool) -> None:
        self._check()
        with _writing(self.path), writing_lock:
            self._events = self._events or self._begin()
            checkpoints.save(self.path, checkpoint, best)

    def save_best(self, checkpoint: checkpoints.Checkpoint) -> None:
        """For one that was saved before its score was known."""
        with _writing(self.path):
            checkpoints.save_best(self.path, checkpoint)

    def note_ending(self, reason: str) -> None:
        if not self._unused:
            with contextlib.suppress(OSError):  # a full disk may be the reason
                (self.path / ENDING).write_text(reason + "\n", "utf-8", "backslashreplace")

    def close(self) -> None:
        """Removes the settings of a run that never wrote anything else."""
        if self._unused:
            self._config_path.unlink()
