"""Lets runs with different wrappers play one task, each on the observations it learned from."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from policies.errors import UsageError
from policies.parts import snapshot
from rollick.loading import env_roles
from rollick.loading.env_settings import task_of
from rollick.loading.environments import EnvSource

Values = Mapping[str, Any]

log = logging.getLogger("rollick")


def sources_of(settings: Mapping[str, Values]) -> dict[str, EnvSource]:
    """For each player, the first one's environment and arguments, in the player's own wrappers.

    The task is made by the wrappers that all have. Any other may change observations and actions.
    """
    (leader, task), *_ = settings.items()
    env_roles.chosen(task).announce()
    keys = {
        name: [_key(wrappers=[wrapper]) for wrapper in values["wrappers"]]
        for name, values in settings.items()
    }
    shared, sources = set.intersection(*map(set, keys.values())), {}
    for name, values in settings.items():
        if values["env"] is not None and _key(env=values["env"]) != _key(env=task["env"]):
            raise UsageError(
                f"{name} and {leader} learned in different environments, whose returns do not "
                "compare. If they show the same observations, choose one for all with --env."
            )
        if _key(env_args=values["env_args"]) != _key(env_args=task["env_args"]):
            log.info("%s has other `env_args`. It plays with those of %s.", name, leader)
        if set(keys[name]) - shared:
            log.info("%s plays in its own wrappers, and gets the rewards from beneath them.", name)
        source = env_roles.chosen({**task, "wrappers": values["wrappers"]}).source
        wrappers = [
            wrap if key in shared else partial(_keeping_task, name, wrap.func, *wrap.args)
            for key, wrap in zip(keys[name], source.wrappers, strict=True)
        ]
        sources[name] = dataclasses.replace(source, wrappers=tuple(wrappers))
    return sources


def _key(**part: Any) -> str:
    return task_of({"env": None, "env_args": {}, "wrappers": []} | part)


def _keeping_task(name: str, wrap: Callable[..., Any], *args: Any) -> Any:
    """Wraps the environment, which is the last of `args`, but keeps its rewards and its ends."""
    env, outcomes = args[-1], list[Any]()
    method = "last" if hasattr(env, "agent_iter") else "step"  # where a turn-based game pays
    inner = getattr(env, method)

    def noting(*given: Any) -> Any:
        outcomes.append(snapshot((returned := inner(*given))[1:4]))
        return returned

    def restoring(*given: Any) -> Any:
        outcomes.clear()
        obs, _, *ends, info = outer(*given)
        if method == "last":
            outcomes[:] = [inner(*given)[1:4]]
        if not (outcomes and all(map(np.array_equal, ends, outcomes[-1][1:]))):
            raise UsageError(
                f"A wrapper that only {name} has changes where episodes end, so its returns are "
                "from another task. Give all the same, with --set wrappers=[...]."
            )
        return obs, _total([outcome[0] for outcome in outcomes]), *ends, info

    setattr(env, method, noting)
    outer = getattr(wrapped := wrap(*args), method)
    setattr(wrapped, method, restoring)
    return wrapped


def _total(rewards: list[Any]) -> Any:
    """A wrapper may take several steps for one."""
    if not isinstance(rewards[0], Mapping):
        return np.sum(rewards, axis=0)
    agents = {agent for one in rewards for agent in one}
    return {agent: _total([one[agent] for one in rewards if agent in one]) for agent in agents}
