"""Stored observations in the form in which their environment or their table gave them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from policies.parts import Part, Path
from policies.spec import MASK_KEY, Spec
from rollick.demos.table_scripts import rows_of


def as_given(spec: Spec, obs: Mapping[str, np.ndarray], mask: np.ndarray | None) -> list[Any]:
    """The reverse of `spec.encode`, for `[N, ...]` arrays by part."""
    if spec.table:
        return rows_of(spec, obs)
    columns = {part.path: _values(part, obs[part.name]) for part in spec.parts}
    if spec.mask == "observation" and mask is not None:
        columns[MASK_KEY,] = list(mask.astype(np.int8))
    rows = zip(*columns.values(), strict=True)
    return [_nested(dict(zip(columns, row, strict=True))) for row in rows]


def _values(part: Part, stored: np.ndarray) -> list[Any]:
    if part.sequence:
        return [tuple(items[items[:, -1] != 0, :-1]) for items in stored]
    return list(part.restore(stored + part.start if part.sizes else stored.copy()))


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
