"""Keeps the copies of an environment from sharing anything by accident."""

import copy
import dataclasses
import inspect
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np

from rollout.envs.simulators import protocol_of

# A larger array is taken for a data set, which copies share on purpose.
LARGEST_COPIED_ARRAY = 2**24
WRAPPED = "env", "_env", "aec_env", "par_env", "venv"


def own_copy(value: Any) -> Any:
    """An argument for one environment. Plain data is copied, and any other object is shared."""
    if isinstance(value, np.ndarray):
        shared = value.nbytes > LARGEST_COPIED_ARRAY or isinstance(value, np.memmap)
        return value if shared else value.copy()
    if type(value) in (list, tuple):
        return type(value)(map(own_copy, value))
    if isinstance(value, set | deque | bytearray):
        return copy.copy(value)
    if isinstance(value, dict):
        made = copy.copy(value)
        for key, child in value.items():
            if (copied := own_copy(child)) is not child:
                made[key] = copied
        return made
    is_record = dataclasses.is_dataclass(type(value)) or isinstance(value, SimpleNamespace)
    if is_record and not is_env(value):
        record = copy.copy(value)
        if hasattr(record, "__dict__"):
            vars(record).update(own_copy(vars(value)))
        return record
    return value


def is_pettingzoo(value: Any) -> bool:
    """One that lists no agents is known by its spaces, which are methods."""
    if isinstance(value, type):
        return False
    has_methods = hasattr(value, "step") and callable(getattr(value, "action_space", None))
    return hasattr(value, "possible_agents") or has_methods


def is_env(value: Any) -> bool:
    return isinstance(value, gymnasium.Env) or is_pettingzoo(value) or bool(protocol_of(value))


def unwrapped(env: Any) -> list[Any]:
    """`env` and all that it wraps, in the attributes that wrappers use for that."""
    found: dict[int, Any] = {}
    while id(env) not in found:
        found[id(env)] = env
        held = getattr(env, "__dict__", {})
        env = next((held[key] for key in WRAPPED if is_env(held.get(key))), env)
    return list(found.values())


def layers(env: Any) -> set[int]:
    return set(map(id, unwrapped(env)))


def held_by(make: Any) -> Iterator[Any]:
    """The environments that a callable refers to already, as `lambda: env` does."""
    values: list[Any] = []
    if isinstance(make, partial):
        values += [*make.args, *make.keywords.values()]
        yield from held_by(make.func)
    elif inspect.isfunction(make):
        known = inspect.getclosurevars(make)
        values += [*known.nonlocals.values(), *known.globals.values(), *(make.__defaults__ or ())]
    yield from filter(is_env, values)
