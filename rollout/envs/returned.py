"""Reads what an environment returns, for every protocol.

A form that has one meaning is taken, and any other raises BadValue. Values are copied as they
come, because an environment may overwrite them, or share them with its other copies.
"""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from policies.parts import LARGEST_FLOAT32, BadValue, snapshot

# These are built once, as a union is slow to build. `dict` is quicker to test than Mapping.
MAPPINGS, SEQUENCES, TRUTH_VALUES = (dict, Mapping), (tuple, list), (bool, np.bool_)
NUMBERS = (int, float, np.integer, np.floating, np.bool_)
FLOATS = frozenset([float, np.float64, np.float32])
LARGEST_SIGNED_SEED = 2**31 - 1
FEW_REWARDS = 128
FINAL_KEYS = "final_obs", "final_observation"
FINAL_STATE = "final_state"
SCENARIO = "scenario"  # the key of `info` that names one
MOST_INFO_NUMBERS = 1000


def call_reset(env: Any, seed: int | None) -> Any:
    """Our seeds have 32 bits. A simulator that fails on one gets it again without the top bit."""
    if seed is not None and seed > LARGEST_SIGNED_SEED:
        try:
            return env.reset(seed=seed)
        except Exception:
            seed &= LARGEST_SIGNED_SEED
    return env.reset(seed=seed)


def reset_values(returned: Any) -> tuple[Any, Any]:
    """The observation and the info."""
    if isinstance(returned, SEQUENCES) and len(returned) == 2:
        obs, info = returned
        if isinstance(info, MAPPINGS) or info is None or is_info_list(info):
            return obs, info
    raise BadValue(
        0, f"reset() must return (observation, info), with a dict as info, not {shown(returned)}"
    )


def step_values(returned: Any) -> Sequence[Any]:
    """The observation, reward, `terminated`, `truncated` and info."""
    if not isinstance(returned, SEQUENCES):
        found = shown(returned)
    elif len(returned) != 5:
        found = f"{len(returned)} values"
    else:
        return returned
    raise BadValue(
        0,
        f"step() returned {found}, but must return five: observation, reward, terminated, "
        "truncated, info",
    )


def read_flag(name: str, value: Any) -> bool:
    """None and anything empty are false. Text is refused, as "False" would count as true."""
    if isinstance(value, TRUTH_VALUES):
        return bool(value)
    value = snapshot(value)
    if value is None or (isinstance(value, str | list | tuple | dict) and not value):
        return False
    number = _one_number(value)
    if number is None or math.isnan(number):
        raise BadValue(0, f"`{name}` is {shown(value)}, not True or False")
    return bool(number)


def read_flags(name: str, value: Any, count: int) -> list[bool]:
    """One flag for each of `count` agents or environments, from as many or from one for all."""
    value = snapshot(value)
    value = value.ravel().tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list | tuple) and len(value) == count:
        return [read_flag(name, one) for one in value]
    return [read_flag(name, value)] * count


def read_flag_array(name: str, value: Any, count: int) -> np.ndarray:
    """A batched simulator's flags: `[count]`, or `[count, A]` if each agent has its own."""
    if type(value) is np.ndarray and value.dtype.kind == "b" and value.shape == (count,):
        return value.copy()
    value = snapshot(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list) and all(np.shape(one) == (count,) for one in value):
        value = np.transpose(value)
    if hasattr(value, "__array__"):
        value = np.asarray(value)
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biu"
    if is_array and value.shape[:1] == (count,):
        return value.reshape(count if value.size == count else (count, -1)).astype(bool, copy=False)
    return np.array(read_flags(name, value, count))


def read_reward(value: Any) -> Any:
    """Only copies it. `finite_rewards` checks the rewards of a whole step at once."""
    return value if isinstance(value, NUMBERS) else snapshot(value)


def is_one_reward(value: Any) -> bool:
    """As opposed to one for each agent."""
    if isinstance(value, dict):
        return False
    return len(value) == 1 if isinstance(value, list) else np.size(value) == 1


def finite_rewards(rewards: Sequence[Any] | np.ndarray) -> np.ndarray:
    # The norm bounds every entry, is NaN if one is, and for a few is quicker than numpy.
    are_floats = type(rewards) is list and FLOATS.issuperset(map(type, rewards))
    if are_floats and math.hypot(*rewards) <= LARGEST_FLOAT32:
        return np.array(rewards, np.float32)
    try:
        array = np.asarray(rewards).reshape(len(rewards))
        if array.dtype.kind in "biuf":
            few = len(array) <= FEW_REWARDS
            if (math.hypot(*array.tolist()) if few else np.abs(array).max()) <= LARGEST_FLOAT32:
                return array.astype(np.float32)
    except (ValueError, TypeError, RuntimeError):
        pass  # forms are mixed, or one reward is wrong
    return np.array([_one_reward(*pair) for pair in enumerate(rewards)], dtype=np.float32)


def _one_reward(index: int, reward: Any) -> float:
    number = _one_number(snapshot(reward))
    if number is None:
        raise BadValue(index, f"the reward is {shown(reward)}, not one number")
    if not math.isfinite(number):
        raise BadValue(index, "the reward is NaN or infinite")
    if abs(number) > LARGEST_FLOAT32:
        raise BadValue(index, f"the reward is {number:g}, which is too large for float32")
    return number


def _one_number(value: Any) -> float | None:
    try:
        item = np.asarray(value).item()
        return None if isinstance(item, str | bytes) else float(item)
    except (ValueError, TypeError, OverflowError):
        return None


def is_info_list(info: Any) -> bool:
    """Whether `info` is a dict for each agent of a tuple."""
    return isinstance(info, list | tuple) and all(isinstance(one, Mapping) for one in info)


def read_info(info: Any) -> Mapping[str, Any]:
    if isinstance(info, MAPPINGS):
        return info
    if info is None or (isinstance(info, str | list | tuple) and not info):
        return {}
    raise BadValue(0, f"info is {shown(info)}, not a dict")


def final_obs_in(info: Mapping[str, Any]) -> Any:
    return next((info[key] for key in FINAL_KEYS if key in info), None)


def numbers_in(*infos: Mapping[str, Any]) -> dict[str, float]:
    """The finite numbers and truth values at the top of `infos`, as their mean by key.

    A scenario that is named by text is a flag, as `scenario=rush`.
    """
    found: dict[str, list[float]] = {}
    for key, value in (item for info in infos for item in info.items()):
        if key == SCENARIO and isinstance(value, str):
            key, value = f"{SCENARIO}={value}", True
        is_scalar = isinstance(value, NUMBERS) or getattr(value, "shape", None) in ((), (1,))
        if is_scalar and (number := _one_number(snapshot(value))) is not None:
            found.setdefault(str(key), []).append(number)
    if len(found) > MOST_INFO_NUMBERS:
        raise BadValue(
            0,
            f"an episode's last info has {len(found):,} numbers, each of which becomes a metric, "
            f"and the most is {MOST_INFO_NUMBERS:,}. Move those that you do not need into an array "
            "or a nested dict",
        )
    means = {key: sum(values) / len(values) for key, values in found.items()}
    return {key: mean for key, mean in means.items() if math.isfinite(mean)}


def scenario_in(*infos: Mapping[str, Any]) -> dict[str, float]:
    """Only that of `numbers_in`."""
    named = [{SCENARIO: info[SCENARIO]} for info in infos if SCENARIO in info]
    return numbers_in(*named) if named else {}


def by_agent(name: str, values: Any, agents: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """One of PettingZoo's dicts. Agents may be missing, but some key must name an agent."""
    if type(values) is dict and values.keys() == agents.keys():
        return values
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise BadValue(0, f"the {name} are {shown(values)}, not a dict by agent")
    if values and agents.keys().isdisjoint(values) and "__all__" not in values:
        raise BadValue(
            0,
            f"the {name} are keyed by {shown(list(values))}, and not by the agents "
            f"{shown(list(agents))}",
        )
    return values


def shown(value: Any) -> str:
    return reprlib.repr(value)
