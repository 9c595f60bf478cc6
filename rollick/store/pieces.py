"""A file that grows, in an object store, where nothing can be appended.

It is stored as a chain of pieces. The first has the file's name. Each other has that name, a dot,
and the number of bytes before it, so writing one piece anew also cuts off all that followed it.
"""

import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rollick.system.paths import METRICS

BLOCK_BYTES = 2**20


class Piece(NamedTuple):
    start: int
    end: int
    crc32: int


def name_of(name: str, start: int) -> str:
    return f"{name}.{start:012d}" if start else name


def is_of_metrics(name: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(METRICS)}(\.\d{{12}})?", name))


def read(read_file: Callable[[str], bytes | None], name: str) -> bytes:
    """The whole file. `read_file` gives None for a name that is absent."""
    content = bytearray()
    while piece := read_file(name_of(name, len(content))):
        content += piece
    return bytes(content)


def read_metrics(run: Path) -> bytes:
    """Of a folder on a disk, which may have been copied from a store."""
    return read(lambda name: (run / name).read_bytes() if (run / name).exists() else None, METRICS)


def join(path: Path) -> list[Piece]:
    """Moves the pieces beside `path` into it, and returns where each now lies."""
    if not path.exists():
        return []
    with path.open("r+b") as file:
        found = [measure(file, 0, path.stat().st_size)]
        while (start := found[-1].end) > found[-1].start:
            if not (following := path.with_name(name_of(path.name, start))).exists():
                break
            with following.open("rb") as piece:
                shutil.copyfileobj(piece, file)
            found.append(measure(file, start, file.tell()))
            following.unlink()
    return found


def measure(file: BinaryIO, start: int, end: int) -> Piece:
    file.seek(start)
    crc32 = 0
    for at in range(start, end, BLOCK_BYTES):
        crc32 = zlib.crc32(file.read(min(BLOCK_BYTES, end - at)), crc32)
    return Piece(start, end, crc32)
