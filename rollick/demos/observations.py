"""Stored observations in the form in which their environment or their table gave them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from policies.parts import Part, Path, follow
from policies.spec import MASK_KEY, Spec
from rollick.demos.table_scripts import as_written, rows_of


def as_given(spec: Spec, obs: Mapping[str, np.ndarray], mask: np.ndarray | None) -> list[Any]:
    """The reverse of `spec.encode`, for `[N, ...]` arrays by part."""
    if spec.table:
        return rows_of(spec, obs)
    columns = {part.path: _values(part, obs[part.name]) for part in spec.parts}
    if spec.mask == "observation" and mask is not None:
        columns[MASK_KEY,] = list(mask.astype(np.int8))
    rows = zip(*columns.values(), strict=True)
    return [_nested(dict(zip(columns, row, strict=True))) for row in rows]


def unrounded(spec: Spec, obs: Any, encoded: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`encoded`, which is of the one observation `obs`, with each Box's numbers as they came."""
    exact = dict(encoded)
    for part in spec.parts:
        if part.given not in ("", part.dtype) and not part.sequence:
            numbers = np.reshape(follow(obs, part.path), (1, *part.shape))
            if numbers.dtype.kind in "biuf":
                exact[part.name] = part.arrange(numbers)
    return exact


def _values(part: Part, stored: np.ndarray) -> list[Any]:
    if part.sizes:
        return list(part.restore(stored + part.start))
    stored = _in_given_dtype(part, stored)
    if part.sequence:
        return [tuple(items[items[:, -1] != 0, :-1]) for items in stored]
    return list(part.restore(stored))


def _in_given_dtype(part: Part, stored: np.ndarray) -> np.ndarray:
    """A copy. Numbers that a Box of whole numbers cannot hold stay as they are."""
    if part.given == "float64" and part.kind != "image":
        stored = as_written(stored)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = stored.astype(part.given or stored.dtype)
    return cast if cast.dtype.kind == "f" or (cast == stored).all() else stored.copy()


def _nested(leaves: dict[Path, Any]) -> Any:
    """A path's whole numbers are places in a tuple."""
    if () in leaves:
        return leaves[()]
    children: dict[Any, dict[Path, Any]] = {}
    for (key, *rest), leaf in leaves.items():
        children.setdefault(key, {})[tuple(rest)] = leaf
    nested = {key: _nested(child) for key, child in children.items()}
    is_tuple = set(nested) == set(range(len(nested)))
    return tuple(nested[place] for place in range(len(nested))) if is_tuple else nested
