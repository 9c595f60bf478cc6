"""Keeps an object store up to date with a local run folder, from a thread of its own."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from rollick.store import checkpoints, pieces
from rollick.store.folder import EVENTS, writing_lock
from rollick.store.lease import Lease, LeaseLost
from rollick.store.object_store import StoredFolder, StoreError
from rollick.system.paths import ENDING, METRICS

LOOK_EVERY_S = 0.2
METRICS_EVERY_S = 15.0
RETRY_EVERY_S = 2.0
PATIENCE_S = 300.0
# The last piece of a growing file is sent again with what is new, until it is this old or large.
PIECE_S, PIECE_BYTES = 60.0, 2**18
REPLAY = f"{checkpoints.FOLDER}/{checkpoints.REPLAY}"

Signature = tuple[int, int, int]
Result = TypeVar("Result")

log = logging.getLogger("rollick")


def retrying(action: Callable[[], Result], after: type[StoreError] = StoreError) -> Result:
    """For the start of a run and the last upload of a command, which wait for the store."""
    deadline, warned = time.monotonic() + PATIENCE_S, False
    while True:
        try:
            return action()
        except after as error:
            if time.monotonic() > deadline:
                raise
            if not warned:
                log.warning("%s. Trying again for %g seconds.", error, PATIENCE_S)
            warned = True
        time.sleep(RETRY_EVERY_S)


class GrowingFile:
    """Sends what is new in a file. `stored` are its pieces, and `stale` names former ones."""

    def __init__(
        self, name: str, folder: StoredFolder, lease: Lease, stored: list[pieces.Piece]
    ) -> None:
        self._name, self._folder, self._lease, self._stored = name, folder, lease, stored
        self.stale: set[str] = set()
        self._first_size = stored[-1].end if stored else 0
        self._opened_at = time.monotonic()

    def send(self, file: BinaryIO, size: int) -> None:
        kept = self._stored.copy()
        # A resume rewrites the file, without the lines after its checkpoint.
        while kept and pieces.measure(file, kept[-1].start, min(kept[-1].end, size)) != kept[-1]:
            kept.pop()
        if kept and kept == self._stored:
            length, age = kept[-1].end - kept[-1].start, time.monotonic() - self._opened_at
            if kept[-1].end == size:
                return self._delete_stale()
            if not length or (length < PIECE_BYTES and age < PIECE_S):
                kept.pop()
        self._replace_after(kept, file, size)

    def join(self, path: Path) -> None:
        """Stores the file in one piece, if it is small or most of it is new."""
        size = self._stored[-1].end if self._stored else 0
        is_cheap = size >= 2 * self._first_size or self._first_size < size < 4 * PIECE_BYTES
        if len(self._stored) > 1 and is_cheap:
            with path.open("rb") as file:
                self._replace_after([], file, size)

    def _replace_after(self, kept: list[pieces.Piece], file: BinaryIO, size: int) -> None:
        piece = pieces.measure(file, kept[-1].end if kept else 0, size)
        self._lease.confirm()
        self._folder.upload(
            name := pieces.name_of(self._name, piece.start), file, piece.start, size
        )
        if not (replaced := self._stored[len(kept) :]):
            self._opened_at = time.monotonic()
        self.stale |= {pieces.name_of(self._name, one.start) for one in replaced}
        self.stale.discard(name)
        self._stored = [*kept, piece]
        self._delete_stale()

    def _delete_stale(self) -> None:
        for name in sorted(self.stale):
            self._lease.confirm()
            self._folder.delete(name)
            self.stale.remove(name)


class Uploader:
    """What is in `path` at the start is taken to be in the store already. Its metrics may be in
    pieces, which are joined.
    """

    def __init__(self, path: Path, folder: StoredFolder, lease: Lease) -> None:
        self._path, self._folder, self._lease = path, folder, lease
        metrics = GrowingFile(METRICS, folder, lease, pieces.join(path / METRICS))
        for left in path.glob(f"{METRICS}.*"):
            metrics.stale.add(left.name)
            left.unlink()
        self._growing = {METRICS: metrics}
        self._stored = self._local()
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="uploads", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Returns once the store has everything."""
        self._finishing.set()
        self._thread.join()
        retrying(self._synchronize)
        with suppress(StoreError, FileNotFoundError):  # the pieces serve as well
            self._growing[METRICS].join(self._path / METRICS)

    def _follow(self) -> None:
        synchronized_at, away = -METRICS_EVERY_S, False
        while not self._finishing.wait(RETRY_EVERY_S if away else LOOK_EVERY_S):
            changed = self._changed()
            saved = any(name.startswith(f"{checkpoints.FOLDER}/") for name in changed)
            if not (saved or (changed and time.monotonic() - synchronized_at >= METRICS_EVERY_S)):
                continue
            try:
                self._synchronize()
            except LeaseLost:
                return
            except StoreError as error:
                if not away:
                    log.warning("%s. Training goes on, and the uploads will catch up.", error)
                away = True
            else:
                if away:
                    log.info("%s is up to date again.", self._folder.url)
                synchronized_at, away = time.monotonic(), False

    def _synchronize(self) -> None:
        """After any one of its steps, the store holds a run that can be resumed."""
        with ExitStack() as stack:
            # An open file keeps its content when the run replaces or deletes it.
            files, signatures = {}, {}
            with writing_lock:
                discarded = self._is_replay_discarded()
                for name in self._changed():
                    with suppress(FileNotFoundError):
                        files[name] = stack.enter_context((self._path / name).open("rb"))
                        signatures[name] = _signature(os.fstat(files[name].fileno()))
            if discarded:  # first, as it must not stand beside a checkpoint of another task
                self._delete(REPLAY)
            for name in sorted(sorted(files, reverse=True), key=_turn):
                self._send(name, files[name], size=signatures[name][1])
                self._stored[name] = signatures[name]
        for name in self._dropped():
            self._delete(name)

    def _send(self, name: str, file: BinaryIO, size: int) -> None:
        if name.startswith(EVENTS) and name not in self._growing:
            self._growing[name] = GrowingFile(name, self._folder, self._lease, [])
        if name in self._growing:
            self._growing[name].send(file, size)
        else:
            self._lease.confirm()
            self._folder.upload(name, file)

    def _delete(self, name: str) -> None:
        self._lease.confirm()
        self._folder.delete(name)
        del self._stored[name]

    def _is_replay_discarded(self) -> bool:
        is_gone = REPLAY in self._stored and not (self._path / REPLAY).exists()
        return is_gone and checkpoints.has_any(self._path)

    def _changed(self) -> list[str]:
        return [name for name, found in self._local().items() if self._stored.get(name) != found]

    def _dropped(self) -> list[str]:
        """The files that the run has removed. Whatever else goes missing here stays stored."""
        gone = self._stored.keys() - self._local().keys()
        if len(self._stored) == 1:  # the settings of a run that never began
            return [name for name in gone if name.endswith(".yaml")]
        steps = sorted(filter(checkpoints.is_numbered, self._stored))
        return sorted(gone & {ENDING, *steps[: -checkpoints.KEPT]})

    def _local(self) -> dict[str, Signature]:
        found = {}
        for file in (*self._path.glob("*"), *self._path.glob(f"{checkpoints.FOLDER}/*")):
            if file.is_file() and not file.name.startswith(".") and file.suffix != ".partial":
                with suppress(FileNotFoundError):
                    found[file.relative_to(self._path).as_posix()] = _signature(file.stat())
        return found


def _signature(stat: os.stat_result) -> Signature:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _turn(name: str) -> int:
    """A checkpoint follows the metrics and the best policy that it counts on.

    The replay comes after it, since that is large and a run can resume without the newest one.
    """
    if checkpoints.is_numbered(name):
        return 1
    return {REPLAY: 2, ENDING: 3}.get(name, 0)
