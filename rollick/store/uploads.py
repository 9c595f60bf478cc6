"""Keeps an object store up to date with a local run folder, from a thread of its own."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from rollick.store import checkpoints
from rollick.store.lease import Lease, LeaseLost
from rollick.store.object_store import StoredFolder, StoreError
from rollick.store.paths import ENDING

LOOK_EVERY_S = 0.2
METRICS_EVERY_S = 15.0
RETRY_EVERY_S = 2.0
PATIENCE_S = 300.0

Signature = tuple[int, int, int]

log = logging.getLogger("rollick")


def retrying(upload: Callable[[], None]) -> None:
    """For the last upload of a command, which waits for a store that is away."""
    deadline, warned = time.monotonic() + PATIENCE_S, False
    while True:
        try:
            return upload()
        except StoreError as error:
            if time.monotonic() > deadline:
                raise
            if not warned:
                log.warning("%s. Trying again for %g seconds.", error, PATIENCE_S)
            warned = True
        time.sleep(RETRY_EVERY_S)


class Uploader:
    """What is in `path` at the start is taken to be in the store already."""

    def __init__(self, path: Path, folder: StoredFolder, lease: Lease) -> None:
        self._path, self._folder, self._lease = path, folder, lease
        self._stored = self._local()
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="uploads", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Returns once the store has everything."""
        self._finishing.set()
        self._thread.join()
        retrying(self._synchronize)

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
            files = {}
            for name in sorted(self._changed(), reverse=True):
                with suppress(FileNotFoundError):
                    files[name] = stack.enter_context((self._path / name).open("rb"))
            for name in sorted(files, key=_turn):
                signature = _signature(os.fstat(files[name].fileno()))
                self._lease.confirm()
                self._folder.upload(name, files[name])
                self._stored[name] = signature
        for name in self._dropped():
            self._lease.confirm()
            self._folder.delete(name)
            del self._stored[name]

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
    return {f"{checkpoints.FOLDER}/{checkpoints.REPLAY}": 2, ENDING: 3}.get(name, 0)
