"""Versioned files of plain data and arrays, which are written atomically.

A file begins with one of the `records`, whose map also has `format` and `version`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from policies.errors import RunError, UsageError
from rollick.store import records


class Damaged(UsageError):
    """A file that is cut short, changed, or not of this format at all."""


def refuse_unwritable(path: Path) -> None:
    """Call before the work whose result goes to `path`. It makes the folders above."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _partial(path).touch()
        _partial(path).unlink()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def _partial(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Whatever happens, `path` is afterwards either whole and new, or as it was."""
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. What was saved before is whole."
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def save(path: Path, kind: str, version: int, data: dict[str, Any]) -> None:
    with replacing(path) as file:
        write_first_record(file, kind, version, data)


def write_first_record(file: BinaryIO, kind: str, version: int, data: dict[str, Any]) -> None:
    records.write(file, {"format": f"rollick-{kind}", "version": version}, data)


def load(path: Path, kind: str, version: int) -> dict[str, Any]:
    """A file of any version from 1 to `version`. Lists come back as tuples, arrays read-only."""
    return load_with_version(path, kind, version)[1]


def load_with_version(path: Path, kind: str, version: int) -> tuple[int, dict[str, Any]]:
    """The version that the file has, and what `load` returns."""
    with reading(path, kind, version) as (found, data, rest):
        if records.bytes_left(rest):
            raise ValueError
        return found, data


@contextmanager
def reading(path: Path, kind: str, version: int) -> Iterator[tuple[int, dict[str, Any], BinaryIO]]:
    """The file's version, its first record's data, and the rest. Damage in that is refused too."""
    try:
        with path.open("rb") as file:
            header = records.read_header(file)
            found = header["version"]
            if header["format"] != f"rollick-{kind}" or type(found) is not int or found < 1:
                raise ValueError
            if found > version:
                raise UsageError(
                    f"{path} has format version {found}, and this Rollick reads up to version "
                    f"{version}. Upgrade Rollick."
                )
            yield found, records.read_data(file, header), file
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UsageError:
        raise
    except records.DAMAGE:
        raise Damaged(f"{path} is damaged, cut short, or not a Rollick {kind}.") from None
