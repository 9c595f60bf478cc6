"""Keeps two drivers from training in one run of an object store.

The lease is a small file that its holder rewrites every few seconds. Each write is conditional on
the version before it, so of two that try, one succeeds. Only the store's clock is used.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from datetime import datetime
from typing import Any

from policies.errors import RunError, UsageError
from rollick.store.object_store import Absent, Conflict, StoredFolder, StoreError

FILE = ".lease"
VERSION = 1
LASTS_S = 90.0
RENEW_EVERY_S = 5.0

log = logging.getLogger("rollick")


class LeaseLost(RunError):
    """Another driver has the run now."""


class Lease:
    """Making one takes the lease, and waits for that of a dead driver to run out."""

    def __init__(self, folder: StoredFolder) -> None:
        self._folder, self._token = folder, uuid.uuid4().hex
        self._lock, self._released = threading.Lock(), threading.Event()
        self._lost, self._writes, self._conditional = False, 0, True
        self._take()
        threading.Thread(target=self._keep, name="lease", daemon=True).start()

    def check(self) -> None:
        """Raises if the lease is known to be lost. It does not ask the store."""
        if self._lost:
            raise LeaseLost(
                f"Another process has taken over {self._folder.url}, because this one did not "
                f"reach the store for {LASTS_S:g} seconds. This one stops."
            )

    def confirm(self) -> None:
        """Call before each change to the run. After it, most of the lease's time is still left."""
        # The monotonic clock stands still while a laptop sleeps.
        if not 0 <= time.time() - self._renewed_at < 2 * RENEW_EVERY_S:
            self._renew()
        self.check()

    def release(self) -> None:
        """If the store is away, the lease runs out by itself."""
        self._released.set()
        with suppress(StoreError, LeaseLost):
            self.confirm()
            with self._lock:
                self._folder.delete(FILE)

    def _take(self) -> None:
        first_seen = None
        now, measured_at = self._store_time(), time.monotonic()
        while True:
            try:
                content, version, written = self._folder.read(FILE)
            except Absent:
                version = "create"
            else:
                if _holder(content).get("token") != self._token:
                    age = (now - written).total_seconds() + time.monotonic() - measured_at
                    if age < LASTS_S:
                        first_seen = self._wait(content, first_seen, LASTS_S - age)
                        continue
            with suppress(Conflict, Absent):
                self._write(version)
                if not self._conditional:  # of two that wrote at once, the later one stays
                    time.sleep(RENEW_EVERY_S)
                    self._refuse_other_version(self._version)
                return

    def _wait(self, content: bytes, first_seen: bytes | None, left_s: float) -> bytes:
        holder = _holder(content)
        who = f"process {holder.get('pid')} on {holder.get('host')}"
        if first_seen is None:
            log.warning(
                "%s is held by %s. If that is dead, its lease ends in %.0f seconds. Waiting.",
                *(self._folder.url, who, left_s),
            )
        elif content != first_seen:
            raise UsageError(
                f"Another process is training in {self._folder.url}: {who}. Stop it first."
            )
        time.sleep(min(RENEW_EVERY_S / 5, left_s))
        return content

    def _store_time(self) -> datetime:
        """Writes a file to learn the time, which also shows that the folder can be written."""
        name = f"{FILE}.{self._token}"
        self._folder.write(name, b"")
        try:
            with suppress(Conflict):
                self._folder.write(name, b"", "create")
                self._conditional = False
            return self._folder.read(name)[2]
        finally:
            self._folder.delete(name)

    def _write(self, condition: Any) -> None:
        self._writes += 1  # a store may derive the version from the content
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "token": self._token}
        content = json.dumps({"version": VERSION, **holder, "writes": self._writes}).encode()
        began = time.time()
        if not self._conditional:
            self._refuse_other_version(condition)
        self._version = self._folder.write(FILE, content, condition)
        self._renewed_at = began

    def _refuse_other_version(self, expected: Any) -> None:
        """For a store that ignores conditions."""
        found = "create"
        with suppress(Absent):
            found = self._folder.read(FILE)[1]
        if found != expected:
            raise Conflict(f"The lease of {self._folder.url} has changed")

    def _renew(self) -> None:
        with self._lock:
            while not self._lost:
                with suppress(Conflict, Absent):
                    return self._write(self._version)
                # A write of our own may have arrived although its answer did not.
                try:
                    content, self._version, _ = self._folder.read(FILE)
                except Absent:
                    content = b""
                self._lost = _holder(content).get("token") != self._token

    def _keep(self) -> None:
        while not self._released.wait(RENEW_EVERY_S):
            with suppress(StoreError):  # the uploads warn of that
                self._renew()


def _holder(content: bytes) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(content))
    return {}
