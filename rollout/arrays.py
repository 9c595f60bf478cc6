"""The few operations that gathering needs, alike on numpy arrays and on a device's tensors."""

import sys
from typing import Any

import numpy as np

from rollout.batch import Array


def library(array: Array) -> Any:
    """numpy or torch. The driver uses this module, so it does not import torch."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def zeros(like: Array, *shape: int, dtype: str | None = None) -> Array:
    """Where `like` is, and of its type unless `dtype` is given."""
    if isinstance(like, np.ndarray):
        return np.zeros(shape, dtype or like.dtype)
    return like.new_zeros(shape, dtype=dtype and getattr(library(like), dtype))


def arange(like: Array, count: int) -> Array:
    if isinstance(like, np.ndarray):
        return np.arange(count)
    return library(like).arange(count, device=like.device)


def where(rows: Array, one: Array, other: Array) -> Array:
    """`one` in the `rows [N]`, and `other` in the rest. They may have more axes."""
    return library(rows).where(rows.reshape(-1, *[1] * (one.ndim - 1)), one, other)


def side_by_side(by_agent: list[Array]) -> Array:
    """`A` arrays `[B, ...]` as `[B * A, ...]`."""
    if len(by_agent) == 1:
        return by_agent[0]
    joined = library(by_agent[0]).stack(by_agent, 1)
    return joined.reshape(len(joined) * len(by_agent), *joined.shape[2:])


def for_columns(by_env: Array, columns: int, lanes: int = 1) -> Array:
    """Each environment's value for each of its columns."""
    one_lane = side_by_side([by_env] * (columns // lanes // len(by_env)))
    return one_lane if lanes == 1 else np.concatenate([one_lane] * lanes)


def widened(array: np.ndarray, count: int, axis: int = 0) -> np.ndarray:
    """With zeros at its end, up to `count`."""
    if array.shape[axis] == count:
        return array
    padding = [(0, 0)] * array.ndim
    padding[axis] = 0, count - array.shape[axis]
    return np.pad(array, padding)
