"""Refuses a wrapper that scales observations or rewards by statistics that it gathers.

Each copy of the environment would gather its own, and none is saved. An opened run would then get
other observations than it learned from, and returns would be in a unit that drifts.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any

import gymnasium
import numpy as np

from policies.errors import UsageError
from rollout.envs.copies import is_env, unwrapped

# The statistics of Gymnasium's, SB3's and Tianshou's wrappers, and the switches that stop them.
KNOWN = {
    "obs_rms": ("update_running_mean", "update_obs_rms", "training", "norm_obs"),
    "return_rms": (),
    "ret_rms": ("norm_reward",),
}
TRIAL_STEPS = 10


def refuse_running_statistics(env: Any, make: Callable[[], Any] | None) -> None:
    """With `make`, which gives another such environment, a doubtful wrapper is tried out."""
    culprit = next(filter(_is_normalizer, _layers(env)), None)
    is_doubtful = (
        make and isinstance(env, gymnasium.Wrapper) and any(map(_moments, unwrapped(env)[:-1]))
    )
    if culprit is None and make and is_doubtful:
        with closing(make()) as other:
            culprit = _drifting_layer(other)
    if culprit is not None:
        raise UsageError(
            f"The wrapper {type(culprit).__name__} scales by running statistics, which no run can "
            "save: an opened policy would get other observations, or returns would be in another "
            "unit. Leave it out, as Rollick normalises observations and rewards itself, and saves "
            "the statistics with the policy."
        )


def _layers(env: Any) -> Iterator[Any]:
    """Also those of the first copy in a vector environment."""
    for layer in unwrapped(env):
        yield layer
        held = getattr(layer, "__dict__", {})
        for copies in (held.get("envs"), held.get("vec_envs")):
            if isinstance(copies, list) and copies and is_env(copies[0]):
                yield from _layers(copies[0])
        if isinstance(layer, gymnasium.vector.AsyncVectorEnv):  # they are in other processes
            with closing(layer.env_fns[0]()) as copy:
                yield from _layers(copy)


def _is_normalizer(layer: Any) -> bool:
    """Frozen statistics of observations are a fixed function, and so are left alone."""
    held = getattr(layer, "__dict__", {})
    if "remotes" in held and hasattr(layer, "has_attr"):  # SB3's copies in other processes
        updates = layer.has_attr("obs_rms") and layer.get_attr("update_running_mean", 0)[0]
        return bool(updates or layer.has_attr("return_rms"))
    for name, value in held.items():
        if name in KNOWN and value is not None:
            if all(held.get(one, held.get(f"_{one}", True)) for one in KNOWN[name]):
                return True
        elif type(value).__name__ == "RunningMeanStd" and not isinstance(layer, gymnasium.Env):
            return len(unwrapped(layer)) > 1 and bool(getattr(value, "count", 0) <= 1)
    return False


def _moments(layer: Any) -> list[np.ndarray]:
    """The means and spreads that a wrapper keeps, itself or in an object of its own."""
    held = [one for one in getattr(layer, "__dict__", {}).values() if not is_env(one)]
    for holder in (layer, *held):
        numbers = {
            name: np.array(value)
            for name, value in getattr(holder, "__dict__", {}).items()
            if isinstance(value, int | float | np.ndarray | np.number)
        }
        means, spreads = (
            [
                value
                for name, value in numbers.items()
                if re.search(rf"(?i)(\b|_)({words})(\b|_)", name)
            ]
            for words in ("mean|mu|avg", "var|variance|std|sigma|m2")
        )
        if means and spreads:
            return [*means, *spreads]
    return []


def _drifting_layer(env: Any) -> Any:
    """The wrapper whose moments outlive an episode, if that changes the same episode."""
    layers, passes = unwrapped(env)[:-1], []
    for _ in range(2):
        env.action_space.seed(0)
        seen = [env.reset(seed=0)[0]]
        with suppress(Exception):  # a random action may be illegal
            for _ in range(TRIAL_STEPS):
                obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                seen += [repr(obs), reward]
                if terminated or truncated:
                    break
        passes.append((repr(seen), [repr(_moments(layer)) for layer in layers]))
    (first, before), (second, after) = passes
    changed = (layer for layer, *two in zip(layers, before, after, strict=True) if two[0] != two[1])
    return next(changed, None) if first != second else None
