"""One record of a stored file: plain data and arrays, with checksums. Reading one runs no code.

A record is a msgpack map with `crc32` and `body`. The body is msgpack too, and in it an array is
the extension type 1: a list of its dtype, shape and bytes. msgpack holds at most 4 GiB, so once a
body is full, further arrays are of type 2: their dtype, shape and crc32, with the bytes after the
map.
"""

import math
import os
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import msgpack
import numpy as np

ARRAY, FOLLOWING_ARRAY = 1, 2
MOST_BYTES_IN_BODY = 2**28
MOST_HEADER_KEYS = 16
READ_BYTES = 2**14
# What reading a damaged record raises.
DAMAGE = ValueError, TypeError, LookupError, msgpack.UnpackException


def write(file: BinaryIO, header: Mapping[str, Any], data: Mapping[str, Any]) -> None:
    following: list[np.ndarray] = []
    room = MOST_BYTES_IN_BODY

    def pack(value: Any) -> Any:
        nonlocal room
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"{type(value).__name__} is not plain data")
        described = value.dtype.str, value.shape
        if value.nbytes <= room:
            room -= value.nbytes
            return msgpack.ExtType(ARRAY, msgpack.packb([*described, value.tobytes()]))
        following.append(value)
        checksum = zlib.crc32(_bytes_of(value))
        return msgpack.ExtType(FOLLOWING_ARRAY, msgpack.packb([*described, checksum]))

    body = msgpack.packb(data, default=pack)
    file.write(msgpack.packb({**header, "crc32": zlib.crc32(body), "body": body}))
    for array in following:
        file.write(_bytes_of(array))


def read_header(file: BinaryIO) -> dict[str, Any]:
    """The map of the record that begins here. Pass it to `read_data` next."""
    start = file.tell()
    unpacker = msgpack.Unpacker(
        file,
        read_size=READ_BYTES,
        max_buffer_size=bytes_left(file) + READ_BYTES,
        max_array_len=0,
        max_map_len=MOST_HEADER_KEYS,
    )
    header = unpacker.unpack()
    if not isinstance(header, dict):
        raise ValueError
    file.seek(start + unpacker.tell())
    return header


def read_data(file: BinaryIO, header: Mapping[str, Any]) -> dict[str, Any]:
    """Lists come back as tuples, and arrays read-only."""

    def unpack(code: int, packed: bytes) -> np.ndarray:
        dtype, shape, content = msgpack.unpackb(packed)
        if code not in (ARRAY, FOLLOWING_ARRAY) or np.dtype(dtype).kind not in "biuf":
            raise ValueError
        if code == FOLLOWING_ARRAY:
            checksum, size = content, math.prod(shape) * np.dtype(dtype).itemsize
            if not 0 <= size <= bytes_left(file):
                raise ValueError
            if zlib.crc32(content := file.read(size)) != checksum:
                raise ValueError
        return np.frombuffer(content, dtype).reshape(shape)

    body = header["body"]
    if zlib.crc32(body) != header["crc32"]:
        raise ValueError
    return dict(msgpack.unpackb(body, ext_hook=unpack, use_list=False, strict_map_key=False))


def bytes_left(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size - file.tell()


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
