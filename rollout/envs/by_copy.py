"""Observations and infos of all a simulator's copies: arrays `[B, ...]`, nested as spaces are."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from policies.parts import BadValue, snapshot
from policies.spec import MASK_KEY
from rollout.arrays import where
from rollout.envs.returned import FINAL_KEYS, FINAL_STATE, numbers_in, shown

# Gymnasium batches these into arrays, and any other leaf into a tuple with an entry for each copy.
ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple | list):
        return tuple(map_leaves(function, *nodes) for nodes in zip(tree, *others, strict=True))
    return None if tree is None else function(tree, *others)


def take(tree: Any, rows: Any) -> Any:
    return map_leaves(lambda leaf: leaf[rows], tree)


def stacked(values: Sequence[Any], space: spaces.Space[Any] | None = None) -> Any:
    """The values of single copies as one batch. Only a `space` tells a list from a Tuple."""
    if _is_ragged(space):
        return as_objects(values)
    if isinstance(first := values[0], Mapping):
        known: Any = space.spaces if isinstance(space, spaces.Dict) else {}
        return {key: stacked([value[key] for value in values], known.get(key)) for key in first}
    if isinstance(space, spaces.Tuple):
        return tuple(stacked([value[i] for value in values], one) for i, one in enumerate(space))
    if space is None and isinstance(first, list | tuple) and not all(map(np.isscalar, first)):
        return tuple(stacked(column) for column in zip(*values, strict=True))
    return np.array(values)


def _is_ragged(space: spaces.Space[Any] | None) -> bool:
    return space is not None and not isinstance(space, (*ARRAY_SPACES, spaces.Dict, spaces.Tuple))


def has_only_arrays(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(has_only_arrays, space.values() if isinstance(space, Mapping) else space))
    return not _is_ragged(space)


def with_object_arrays(obs: Any, space: spaces.Space[Any] | None) -> Any:
    """A batch whose Sequences and Texts can be indexed by copy, as its arrays can."""
    if isinstance(space, spaces.Dict) and isinstance(obs, Mapping):
        return {key: with_object_arrays(obs[key], space.spaces.get(key)) for key in obs}
    if isinstance(space, spaces.Tuple) and isinstance(obs, list):
        return list(map(with_object_arrays, obs, space))
    return as_objects(obs) if _is_ragged(space) and isinstance(obs, list) else obs


def as_objects(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def last_numbers(info: Any, ends: Sequence[int], count: int) -> dict[int, dict[str, float]]:
    """The numbers in the info of each copy that `ends`."""
    if not isinstance(info, Mapping):
        return {index: numbers_in(info[index]) for index in ends}
    arrays = {
        str(key): snapshot(values)
        for key, values in info.items()
        if getattr(values, "shape", None) in ((count,), (count, 1))
        if key not in ("env_id", MASK_KEY, FINAL_STATE, *FINAL_KEYS)
    }

    def of_copy(index: int) -> dict[str, Any]:
        """Gymnasium says under `_key` which copies gave that key."""
        return {
            key: values[index]
            for key, values in arrays.items()
            if not key.startswith("_") and (f"_{key}" not in arrays or arrays[f"_{key}"][index])
        }

    return {index: numbers_in(of_copy(index)) for index in ends} if arrays else {}


def entry(key: str, info: Any, last_info: Any, ended: Any, read: Callable[[Any], Any]) -> Any:
    """One entry of all copies as floats, with NaN for those that gave none, or None if none did.

    The copies that `ended` have theirs in `last_info`, if it has the key.
    """
    values, final = _given(key, info, read), _given(key, last_info, read)
    if final is None:
        return values
    return where(ended, final, final * np.nan if values is None else values)


def _given(key: str, info: Any, read: Callable[[Any], Any]) -> Any:
    if info is None:
        return None
    if isinstance(info, Mapping):
        values, given = info.get(key), info.get(f"_{key}")
    else:
        found = [one.get(key) if one else None for one in info]
        filler = next((one for one in found if one is not None), None)
        values = None if filler is None else [filler if one is None else one for one in found]
        given = np.array([one is not None for one in found])
    if values is None:
        return None
    try:
        values = read(values)
    except (TypeError, ValueError):
        raise BadValue(0, f"info[{key!r}] is {shown(values)}, not numbers for each copy") from None
    return values if given is None else where(read(given) != 0, values, values * np.nan)
