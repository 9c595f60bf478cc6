"""Versioned msgpack files of plain data and arrays. Reading one runs no code.

A file is a map of `format`, `version`, `crc32` and `body`. The body is msgpack too, and in it
an array is the extension type 1: a list of its dtype, shape and bytes.
"""

import os
import zlib
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from policies.errors import RunError, UsageError

ARRAY = 1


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


def write_atomically(path: Path, content: bytes) -> None:
    """Whatever happens, `path` is afterwards either whole and new, or as it was."""
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise RunError(
            f"Cannot write {path}: {error.strerror}. What was saved before is whole."
        ) from None


def save(path: Path, kind: str, version: int, data: dict[str, Any]) -> None:
    body = msgpack.packb(data, default=_pack)
    header = {"format": f"rollick-{kind}", "version": version, "crc32": zlib.crc32(body)}
    write_atomically(path, msgpack.packb(header | {"body": body}))


def load(path: Path, kind: str, version: int) -> dict[str, Any]:
    """A file of any version from 1 to `version`. Lists come back as tuples, arrays read-only."""
    return load_with_version(path, kind, version)[1]


def load_with_version(path: Path, kind: str, version: int) -> tuple[int, dict[str, Any]]:
    """The version that the file has, and what `load` returns."""
    try:
        outer = msgpack.unpackb(path.read_bytes())
        found = outer["version"]
        if outer["format"] != f"rollick-{kind}" or type(found) is not int or found < 1:
            raise ValueError
        if found <= version:
            if zlib.crc32(outer["body"]) != outer["crc32"]:
                raise ValueError
            body = outer["body"]
            return found, dict(
                msgpack.unpackb(body, ext_hook=_unpack, use_list=False, strict_map_key=False)
            )
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, LookupError, msgpack.UnpackException):
        raise Damaged(f"{path} is damaged, cut short, or not a Rollick {kind}.") from None
    raise UsageError(
        f"{path} has format version {found}, and this Rollick reads up to version {version}. "
        "Upgrade Rollick."
    )


def _pack(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(
            ARRAY, msgpack.packb([value.dtype.str, value.shape, value.tobytes()])
        )
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"{type(value).__name__} is not plain data")


def _unpack(code: int, content: bytes) -> np.ndarray:
    dtype, shape, data = msgpack.unpackb(content)
    if code != ARRAY or np.dtype(dtype).kind not in "biuf":
        raise ValueError
    return np.frombuffer(data, dtype).reshape(shape)
