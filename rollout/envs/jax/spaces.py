"""Gymnasium's spaces for the JAX libraries' spaces and arrays."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from policies.errors import UsageError


def box(low: Any, high: Any, shape: Any, dtype: Any) -> spaces.Box:
    """Bounds that `dtype` cannot hold become its own."""
    shape = tuple(int(size) for size in np.ravel(shape))
    if jnp.issubdtype(dtype, jnp.floating):
        dtype, limits = np.float64 if dtype == np.float64 else np.float32, (-np.inf, np.inf)
    elif np.dtype(dtype) == bool:
        limits = 0, 1
    else:
        dtype = np.dtype(dtype) if np.dtype(dtype).itemsize < 8 else np.int32
        limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    low, high = (np.clip(np.asarray(bound, float), *limits) for bound in (low, high))
    low, high = (np.broadcast_to(bound, shape).astype(dtype) for bound in (low, high))
    return spaces.Box(low, high, shape, dtype)


def converted(space: Any) -> spaces.Space[Any]:
    """From one of gymnax or of JaxMARL, whose classes have the same names and attributes."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if isinstance(space, spaces.Space):
        return space
    if "Discrete" in kinds:
        return spaces.Discrete(int(space.n))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(np.array(space.num_categories))
    if "Box" in kinds:
        return box(space.low, space.high, space.shape, space.dtype)
    if "Dict" in kinds or isinstance(space, dict):
        children = getattr(space, "spaces", space)
        return spaces.Dict({key: converted(child) for key, child in children.items()})
    if "Tuple" in kinds:
        return spaces.Tuple([converted(child) for child in space.spaces])
    raise UsageError(
        f"The JAX environment has the space {space!r}. Use its library's Box, Discrete, "
        "MultiDiscrete, Dict or Tuple."
    )


def space_of(example: Any, declared: Any = None) -> spaces.Space[Any]:
    """That of one copy, from an `example` of `[B, ...]` shapes.

    These libraries never check their spaces, so one counts only where its shape is right.
    """
    children = getattr(declared, "spaces", ())
    if isinstance(example, Mapping):
        known = children if isinstance(children, Mapping) else {}
        return spaces.Dict({key: space_of(example[key], known.get(key)) for key in example})
    if isinstance(example, tuple | list):
        fits = isinstance(declared, spaces.Tuple) and len(children) == len(example)
        return spaces.Tuple(map(space_of, example, children if fits else [None] * len(example)))
    if not hasattr(example, "shape"):
        raise UsageError(
            f"The JAX environment's observation holds a {type(example).__name__}. Give arrays, or "
            "dicts or tuples of them."
        )
    if getattr(declared, "shape", None) != example.shape[1:]:
        return box(-np.inf, np.inf, example.shape[1:], example.dtype)
    if isinstance(declared, spaces.Box):
        return box(declared.low, declared.high, declared.shape, example.dtype)
    return declared
