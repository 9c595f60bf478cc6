"""Appends decisions and rewards to a service's log, and gives decisions their ids."""

import io
import os
import re
import secrets
import threading
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress

from policies.errors import RunError, UsageError
from policies.spec import EnvSpec
from rollick.demos import service_files
from rollick.demos.service_files import Decision, Reward
from rollick.store import records
from rollick.store.object_store import parse_url
from rollick.system import paths

FILE_BYTES = 2**28
ID = re.compile(r"(\d{8}T\d{6}-[0-9a-f]{12})-(\d+)-[0-9a-f]{8}")


class Ids:
    """An id is a file's name, a number and their checksum.

    So any process that shares the folder can check one, and none has to remember any.
    """

    def __init__(self) -> None:
        self.name = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(6)}"
        self._count = 0

    def new(self) -> str:
        self._count += 1
        return _id(self.name, str(self._count))


def _id(name: str, number: str) -> str:
    return f"{name}-{number}-{zlib.crc32(f'{name}-{number}'.encode()):08x}"


class DecisionLog:
    """What `write` has returned from is with the operating system, and survives this process."""

    def __init__(self, place: str, env_spec: EnvSpec) -> None:
        if parse_url(place):
            raise UsageError(f"--log is {place}. Give a folder on a disk, and copy its files away.")
        self.folder, self._env_spec = paths.output(place), env_spec
        self._time = 0
        self._closing = threading.Lock()  # `sync` is called from another thread
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot make the folder {place}: {error.strerror}.") from None
        for path in service_files.listed(self.folder)[-1:]:
            try:
                theirs = service_files.read_spaces(path)
                service_files.refuse_other_spaces(path, theirs, "this policy", env_spec)
            except UsageError as error:
                raise UsageError(f"{error} Give --log another folder.") from None
        self._ids, self._file, self._end = self._begin()

    def new_ids(self, count: int) -> list[str]:
        if self._end >= FILE_BYTES:
            following = self._begin()
            self.close()
            self._ids, self._file, self._end = following
        return [self._ids.new() for _ in range(count)]

    def knows(self, given: str) -> bool:
        if not (match := ID.fullmatch(given)) or given != _id(match[1], match[2]):
            return False
        return match[1] == self._ids.name or service_files.path_of(self.folder, match[1]).exists()

    def now(self) -> int:
        """It never repeats or goes back, so the times give this process's order."""
        self._time = max(self._time + 1, time.time_ns())
        return self._time

    def write(self, entries: Sequence[Decision | Reward]) -> None:
        """All or none. It raises TypeError for a whole number beyond 64 bits."""
        buffer = io.BytesIO()
        for entry in entries:
            records.write(buffer, {}, entry._asdict())
        content = buffer.getvalue()
        try:
            rest = memoryview(content)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            end, self._end = self._end, FILE_BYTES
            with suppress(OSError):  # else the next decision begins a new file
                self._file.truncate(end)
                self._end = end
            raise RunError(f"Cannot write to {self.folder}: {error.strerror}.") from None
        self._end += len(content)

    def sync(self) -> None:
        """Makes what was written survive the machine too."""
        with self._closing:
            if not self._file.closed:
                os.fsync(self._file.fileno())

    def close(self) -> None:
        self.sync()
        with self._closing:
            self._file.close()

    def _begin(self) -> tuple[Ids, io.FileIO, int]:
        path = service_files.path_of(self.folder, (ids := Ids()).name)
        service_files.begin(path, self._env_spec)
        return ids, io.FileIO(path, "a"), path.stat().st_size
