"""The records in a sweep's folder."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from policies.errors import UsageError
from rollick.store.object_store import parse_url
from rollick.store.places import Folder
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


class SweepFolder(Folder):
    def __init__(self, out: str) -> None:
        super().__init__(parse_url(out) or paths.output(out))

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
