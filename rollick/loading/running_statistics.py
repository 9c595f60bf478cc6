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
from rollout.process_state import ProcessState, seed_generators

# The statistics of Gymnasium's, SB3's and Tianshou's wrappers, and the switches that stop them.
KNOWN = {
    "obs_rms": ("update_running_mean", "update_obs_rms", "training", "norm_obs"),
    "return_rms": (),
    "ret_rms": ("norm_reward",),
}
# Wrappers of the user's own that keep numbers with these words in their names are tried out.
STATISTICS = r"(?i)(\b|_)(mean|mu|avg|ema|cent(er|re)|min|max|lo|hi|low|high)(\b|_)"
TRIAL_STEPS = 10


def refuse_running_statistics(env: Any, make: Callable[[], Any] | None) -> None:
    """With `make`, which gives another such environment, a doubtful wrapper is tried out."""
    culprit = next(filter(_is_normalizer, _layers(env)), None)
    if culprit is None and make:
        culprit = _tried_out(env, make)
    if culprit is not None:
        raise UsageError(
            f"The wrapper {type(culprit).__name__} scales by running statistics, which no run can "
            "save: an opened policy would get other observations, or returns would be in another "
            "unit. Leave it out, as Rollick normalises observations and rewards itself, and saves "
            "the statistics with the policy."
        )


def _tried_out(env: Any, make: Callable[[], Any]) -> Any:
    *wrappers, inner = unwrapped(env)
    is_wrapper = isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper)
    if is_wrapper and any(map(_moments, wrappers)):
        with ProcessState(), closing(make()) as other:
            if culprit := _drifting_layer(other):
                return culprit
    if isinstance(inner, gymnasium.vector.SyncVectorEnv):
        return _tried_out(inner.envs[0], inner.env_fns[0])
    return None


def _layers(env: Any, around: tuple[int, ...] = ()) -> Iterator[Any]:
    """Also those of the first copy in a vector environment, and of one that a layer holds."""
    layers = [layer for layer in unwrapped(env) if id(layer) not in around]
    around = (*around, *map(id, layers))
    for layer in layers:
        yield layer
        held = getattr(layer, "__dict__", {})
        for one in held.values():
            if isinstance(one, gymnasium.Wrapper):
                yield from _layers(one, around)
        for copies in (held.get("envs"), held.get("vec_envs")):
            if isinstance(copies, list) and copies and is_env(copies[0]):
                yield from _layers(copies[0], around)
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
    """The means and extremes that a wrapper keeps, itself or in an object of its own."""
    if type(layer).__module__.startswith("gymnasium."):
        return []
    own = getattr(layer, "__dict__", {}).values()
    holders = [one for one in own if not (is_env(one) or isinstance(one, gymnasium.Space))]
    return [
        np.array(value)
        for holder in (layer, *holders)
        for name, value in _attributes(holder).items()
        if isinstance(value, float | np.ndarray | np.floating | None)
        and re.search(STATISTICS, name)
    ]


def _attributes(holder: Any) -> dict[str, Any]:
    """With those of its class, where a statistic may wait as None for its first value."""
    return {**vars(type(holder)), **getattr(holder, "__dict__", {})}


def _drifting_layer(env: Any) -> Any:
    """The wrapper whose moments outlive an episode, if that changes the same episode."""
    layers, passes = unwrapped(env)[:-1], []
    fresh = [repr(_moments(layer)) for layer in layers]
    for _ in range(2):
        seed_generators(0)
        env.action_space.seed(0)
        seen = [env.reset(seed=0)[0]]
        with suppress(Exception):  # a random action may be illegal
            for _ in range(TRIAL_STEPS):
                obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                seen += [repr(obs), reward]
                if np.any(terminated) or np.any(truncated):
                    break
        passes.append(repr(seen))
    changed = (one for one, was in zip(layers, fresh, strict=True) if repr(_moments(one)) != was)
    return next(changed, None) if passes[0] != passes[1] else None
