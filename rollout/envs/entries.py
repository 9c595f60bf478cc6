"""Reads the entries of `info` that `info` or `constraints` name, and the global state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policies.errors import nearest
from policies.parts import BadValue, Part, snapshot

GIVE_IT = "Give it at every step, or take it out of the setting `info` or `constraints`"


@dataclass(frozen=True)
class OptionalEntry(Part):
    """A number that a step may leave out. It is NaN there."""


def optional_parts(keys: Sequence[str]) -> tuple[Part, ...]:
    return tuple(OptionalEntry(f"info[{key!r}]", (key,), "vector", (), "float32") for key in keys)


def entry_parts(shapes: Mapping[str, Sequence[int]]) -> tuple[Part, ...]:
    return tuple(
        Part(f"info[{key!r}]", (key,), "vector", tuple(shape), "float32")
        for key, shape in shapes.items()
    )


def picked(parts: Sequence[Part], info: Mapping[Any, Any], needed: bool = True) -> dict[Any, Any]:
    """Copies of the entries. One that is not `needed` may be missing."""
    found = {}
    for part in parts:
        if (key := part.path[0]) in info:
            found[key] = snapshot(info[key])
        elif needed and not isinstance(part, OptionalEntry):
            close = f" The nearest key is {nearest(str(key), map(str, info))!r}." if info else ""
            raise BadValue(0, f"{part.name} is missing.{close} {GIVE_IT}")
    return found


def encoded(parts: Sequence[Part], by_row: Sequence[Mapping[Any, Any]]) -> dict[str, np.ndarray]:
    """`[N, *shape]` by key, with zeros in the rows that have none, or NaN if it is optional."""
    arrays = {}
    for part in parts:
        key, missing = str(part.path[0]), np.nan if isinstance(part, OptionalEntry) else 0.0
        arrays[key] = np.full((len(by_row), *part.shape), missing, np.float32)
        if rows := [row for row, entries in enumerate(by_row) if key in entries]:
            try:
                values = part.encode([by_row[row] for row in rows])
            except BadValue as error:
                problem = str(error).replace("its space says", "the setting `info` says")
                raise BadValue(rows[error.index], problem) from None
            arrays[key][rows] = values.reshape(len(rows), *part.shape)
    return arrays


def state_method(env: Any) -> Any:
    """None where there is none, or where `self.state` is the environment's own data."""
    if not callable(getattr(getattr(env, "unwrapped", env), "state", env.step)):
        return None
    if hasattr(env, "has_wrapper_attr"):
        method = env.get_wrapper_attr("state") if env.has_wrapper_attr("state") else None
    else:
        method = getattr(env, "state", None) or getattr(getattr(env, "unwrapped", 0), "state", None)
    return method if callable(method) else None
