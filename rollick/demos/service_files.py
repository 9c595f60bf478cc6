"""The files of a service's log. Each process appends to files of its own, in a shared folder.

A file's first record has the EnvSpec. Every other record is one decision or one reward, as plain
values: what the client sent, and what it was answered. Only the last record can be broken off.
"""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from policies.errors import UsageError
from policies.spec import EnvSpec, Spec
from rollick.store import msgpack_files, records

KIND = "service-log"
VERSION = 1
# How each record after the first begins: a map of two entries, and its first key.
RECORD_START = b"\x82" + msgpack.packb("crc32")

log = logging.getLogger("rollick")


class Decision(NamedTuple):
    """`time` is in nanoseconds since 1970. `episode` and `step` are as the client gave them.

    `mask` is the one that held, wherever it came from. `items` has the number of rows of each
    set, which need not be the EnvSpec's.
    """

    id: str
    time: int
    episode: str | None
    step: int | None
    agent: Any
    group: str
    observation: Any
    items: dict[str, int] | None
    mask: Any
    action: Any
    propensity: float | None
    version: str
    explored: bool
    fallback: bool


class Reward(NamedTuple):
    id: str
    time: int
    reward: float
    terminated: bool


def path_of(folder: Path, name: str) -> Path:
    return folder / f"decisions-{name}.msgpack"


def listed(folder: Path) -> list[Path]:
    """Their names begin with the time at which they were begun, so the oldest is first."""
    return sorted(folder.glob(path_of(folder, "*").name))


def begin(path: Path, env_spec: EnvSpec) -> None:
    """The range to which a policy was narrowed is its own, and no part of the spaces."""
    msgpack_files.save(path, KIND, VERSION, {"world": env_spec.with_range(None).to_data()})


def read_spaces(path: Path) -> EnvSpec:
    with msgpack_files.reading(path, KIND, VERSION) as (_, data, _):
        return dataclasses.replace(EnvSpec.from_data(data["world"]), batched=None).for_new_run()


def entries(path: Path) -> Iterator[Decision | Reward]:
    """Those that the file had when it was opened. Its service may still be writing."""
    with msgpack_files.reading(path, KIND, VERSION) as (_, _, file):
        start, size = file.tell(), records.bytes_left(file)
        unpacker = msgpack.Unpacker(file, max_buffer_size=size + records.READ_BYTES)
        while (done := unpacker.tell()) < size:
            try:
                data = records.read_data(file, unpacker.unpack())
            except records.DAMAGE:
                file.seek(start + done)
                if RECORD_START in file.read(size - done)[1:]:
                    raise
                log.info("%s ends in a record that is not whole, which is left out.", path)
                return
            yield Reward(**data) if "reward" in data else Decision(**data)


def refuse_other_spaces(name: object, theirs: EnvSpec, other: object, ours: EnvSpec) -> None:
    """Both must take the same requests and give the same kind of answer.

    Networks may read them differently, and a table's observed categories may differ.
    """
    for what, shared in ("agents", _agents), ("observations", _seen), ("actions", _done):
        if [*map(shared, theirs.groups.items())] != [*map(shared, ours.groups.items())]:
            raise UsageError(f"{name} has other {what} than {other}.")


def _agents(group: tuple[str, Spec]) -> object:
    name, spec = group
    return name, spec.pooled or tuple(spec.agents)


def _seen(group: tuple[str, Spec]) -> object:
    _, spec = group
    if spec.table:
        return [(column.name, bool(column.values)) for column in spec.table.observation]
    return [(part.path, part.shape, part.sizes, part.start) for part in spec.parts]


def _done(group: tuple[str, Spec]) -> object:
    _, spec = group
    controls = [dataclasses.replace(control, dtype="") for control in spec.controls]
    return controls, spec.table and spec.table.action
