"""A sweep's folder, on a disk or in an object store, and the records in it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from policies.errors import UsageError
from rollick.store import folder as run_folder
from rollick.store.lease import Lease
from rollick.store.msgpack_files import write_atomically
from rollick.store.object_store import Absent, StoredFolder, parse_url
from rollick.system import paths

VERSION = 2
RECORD = "trial.json"

Status = Literal["unfinished", "done", "stopped", "failed"]


@dataclass
class Record:
    """What a trial's run folder does not say. `checks` are the reports that it made, as
    `[round, score]`, and `history` the changes of `values` that its policy was trained through.
    """

    values: dict[str, Any]
    status: Status = "unfinished"
    error: str | None = None
    checks: list[tuple[int, float]] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)


class SweepFolder:
    """`out` is an absolute path or a URL. Names are relative to it."""

    def __init__(self, out: str) -> None:
        self.out, self.url = out, parse_url(out)

    @classmethod
    def at(cls, given: str) -> "SweepFolder":
        return cls(str(parse_url(given) or paths.output(given)))

    @cached_property
    def _store(self) -> StoredFolder | None:
        return StoredFolder(self.url) if self.url else None

    def place(self, name: str) -> str:
        return f"{self.out}/{name}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not self._store:
            if Path(self.out).is_file():
                raise UsageError(f"{self.out} is a file. --out must be a folder.")
            with run_folder.locked(Path(self.out)):
                yield
            return
        lease = Lease(self._store)
        try:
            yield
        finally:
            lease.release()

    def names(self, folder: str) -> list[str]:
        """The files in `folder`, with `folder` before each."""
        if self._store:
            return self._store.names(folder)
        return [f"{folder}/{one.name}" for one in Path(self.out, folder).glob("*") if one.is_file()]

    def read(self, name: str) -> bytes | None:
        with suppress(Absent, FileNotFoundError):
            return self._store.read(name)[0] if self._store else Path(self.out, name).read_bytes()
        return None

    def write(self, name: str, content: bytes) -> None:
        if self._store:
            self._store.write(name, content)
        else:
            Path(self.out, name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(Path(self.out, name), content)

    def delete(self, name: str) -> None:
        if self._store:
            self._store.delete(name)
        else:
            Path(self.out, name).unlink(missing_ok=True)

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (content := self.read(name)) is None:
            return None
        try:
            data = json.loads(content)
            newer = data.pop("version") > VERSION
        except (ValueError, TypeError, LookupError, AttributeError):
            raise self.damaged(name) from None
        if newer:
            raise UsageError(f"{self.place(name)} is from a newer Rollick. Upgrade Rollick.")
        return dict(data)

    def write_json(self, name: str, data: dict[str, Any]) -> None:
        text = json.dumps({"version": VERSION, **data}, indent=1, default=str)
        self.write(name, f"{text}\n".encode())

    def damaged(self, name: str) -> UsageError:
        return UsageError(f"{self.place(name)} is damaged. Restore it, or choose another --out.")

    def record(self, trial: str) -> Record | None:
        """None for a trial that has never begun."""
        data = self.read_json(f"{trial}/{RECORD}")
        try:
            return None if data is None else Record(**data)
        except TypeError:
            raise self.damaged(f"{trial}/{RECORD}") from None

    def write_record(self, trial: str, record: Record) -> None:
        self.write_json(f"{trial}/{RECORD}", asdict(record))
