"""What travels beside the steps: the engine's settings, environment parameters and statistics."""

import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any
from uuid import UUID

from policies.errors import UsageError

ENGINE = UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le
PARAMETERS = UUID("534c891e-810f-11ea-a9d0-822485860400").bytes_le
STATISTICS = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le
HEADER = struct.Struct("<16si")
# By Unity's number for each. A histogram is reported as its mean.
AGGREGATIONS = "mean", "latest", "sum", "mean"
SAMPLERS = "uniform", "gaussian", "multirangeuniform", "constant"
SAMPLER_DEFAULTS: dict[str, Any] = {
    "value": 0.0,
    "min_value": 0.0,
    "max_value": 1.0,
    "mean": 1.0,
    "st_dev": 1.0,
    "intervals": [[0.0, 1.0]],
    "seed": -1,
}


def _framed(channel: bytes, message: bytes) -> bytes:
    return HEADER.pack(channel, len(message)) + message


def engine_settings(
    *,
    width: int,
    height: int,
    quality_level: int,
    time_scale: float,
    target_frame_rate: int,
    capture_frame_rate: int,
) -> bytes:
    messages = (
        struct.pack("<iii", 0, width, height),
        struct.pack("<ii", 1, quality_level),
        struct.pack("<if", 2, time_scale),
        struct.pack("<ii", 3, target_frame_rate),
        struct.pack("<ii", 4, capture_frame_rate),
    )
    return b"".join(_framed(ENGINE, message) for message in messages)


def environment_parameters(parameters: Mapping[str, Any], seed: int) -> bytes:
    """Unity draws from the samplers itself. One without a seed of its own gets one from `seed`."""
    messages = []
    for name, value in parameters.items():
        try:
            key = str(name).encode("ascii")
            body = _parameter(value, zlib.crc32(key, seed) % 2**31)
        except (ValueError, TypeError, OverflowError, struct.error) as error:
            raise UsageError(
                f"`env_args.parameters.{name}` is {value!r}: {error}. Give a number, or a sampler "
                "such as {sampler_type: uniform, sampler_parameters: {min_value: 0, max_value: 1}}."
            ) from None
        messages.append(_framed(PARAMETERS, struct.pack("<i", len(key)) + key + body))
    return b"".join(messages)


def _parameter(value: Any, seed: int) -> bytes:
    if not isinstance(value, Mapping):
        return struct.pack("<i", 0) + _floats(value)
    if value.keys() != {"sampler_type", "sampler_parameters"}:
        raise ValueError("a sampler has the keys sampler_type and sampler_parameters")
    if (kind := value["sampler_type"]) not in SAMPLERS:
        raise ValueError(f"the samplers are {', '.join(SAMPLERS)}")
    # A stage of a curriculum that changes the kind of sampler still has the other kind's keys.
    given = SAMPLER_DEFAULTS | dict(value["sampler_parameters"])
    if unknown := given.keys() - SAMPLER_DEFAULTS.keys():
        raise ValueError(f"no sampler takes {min(unknown)}")
    if kind == "constant":
        return struct.pack("<i", 0) + _floats(given["value"])
    seed = seed if given["seed"] == -1 else given["seed"]
    start = struct.pack("<iii", 1, seed, SAMPLERS.index(kind))
    if kind == "gaussian":
        return start + _floats(given["mean"], given["st_dev"])
    if kind == "uniform":
        return start + _interval(given["min_value"], given["max_value"])
    if not (intervals := [_interval(low, high) for low, high in given["intervals"]]):
        raise ValueError("there is no interval")
    return start + struct.pack("<i", 2 * len(intervals)) + b"".join(intervals)


def _interval(low: float, high: float) -> bytes:
    if low > high:
        raise ValueError(f"{low} is above {high}")
    return _floats(low, high)


def _floats(*values: float) -> bytes:
    if not all(map(math.isfinite, values)):
        raise ValueError("it is not finite")
    return struct.pack(f"<{len(values)}f", *values)


def read_statistics(data: bytes) -> Iterator[tuple[str, float, str]]:
    """Each one's name, value and aggregation. A game's own channels are passed over."""
    at = 0
    while at < len(data):
        channel, size = HEADER.unpack_from(data, at)
        message = data[at + HEADER.size : (at := at + HEADER.size + max(size, 0))]
        if channel == STATISTICS:
            value, aggregation = struct.unpack("<fi", message[-8:])
            yield message[4:-8].decode(errors="replace"), value, AGGREGATIONS[aggregation]
