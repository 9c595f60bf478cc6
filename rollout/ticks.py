"""What every environment adapter gives the worker, whatever the environment's protocol."""

import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from policies.errors import RunError, UsageError
from policies.spec import BadValue

MakeEnv = Callable[[], Any]


class Seen(NamedTuple):
    """One group after a step. Arrays are `[N, ...]`, for `N = B * A` agents, environment first.

    `reward` and `terminated` belong to each agent's latest action. `live` says who must choose
    now. In a turn-based game only the agents that are `present` have a new observation.
    """

    obs: dict[str, np.ndarray]
    mask: np.ndarray | None
    first: np.ndarray
    live: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    present: np.ndarray | None = None


class Tick(NamedTuple):
    """`B` environments after a step. One that is not `live` has ended, and resets at the next.

    Those that are `broken` raised instead. Their step never happened, and a new episode begins.
    `infos` has, for those that ended, the numbers in their last `info`.
    """

    groups: dict[str, Seen]
    state: dict[str, np.ndarray]
    live: np.ndarray
    terminated: np.ndarray
    broken: Sequence[int] = ()
    infos: Mapping[int, dict[str, float]] = MappingProxyType({})

    def without(self, envs: Sequence[int]) -> "Tick":
        """With nobody live in `envs`, so that their observations are final ones."""
        stays = ~np.isin(np.arange(len(self.live)), envs)
        groups = {
            group: seen._replace(live=seen.live & stays.repeat(len(seen.live) // len(stays)))
            for group, seen in self.groups.items()
        }
        return self._replace(groups=groups, live=self.live & stays)


class Envs(Protocol):
    def reset(self, seeds: Sequence[int]) -> Tick: ...

    def step(self, actions: Mapping[str, list[Any]]) -> Tick:
        """Takes `N` actions for each group. Those of agents that are not live are ignored."""


def numbers_in(*infos: Any) -> dict[str, float]:
    """The finite numbers and truth values at the top of `infos`, as their mean by key."""
    found: dict[str, list[float]] = {}
    for key, value in (item for info in infos if info for item in info.items()):
        if isinstance(value, int | float | np.integer | np.floating | np.bool_):
            found.setdefault(str(key), []).append(float(value))
    means = {key: sum(values) / len(values) for key, values in found.items()}
    return {key: mean for key, mean in means.items() if math.isfinite(mean)}


def finite_rewards(rewards: Sequence[Any]) -> np.ndarray:
    try:
        array = np.array(rewards, dtype=np.float32).reshape(len(rewards))
    except (ValueError, TypeError):  # a mix of numbers and one-element arrays, or worse
        array = np.array([_one_reward(*pair) for pair in enumerate(rewards)], dtype=np.float32)
    if not np.isfinite(array).all():
        raise BadValue(int(np.argmin(np.isfinite(array))), "the reward is NaN or infinite")
    return array


def _one_reward(index: int, reward: Any) -> float:
    try:
        return float(np.asarray(reward, dtype=np.float32).item())
    except (ValueError, TypeError):
        raise BadValue(index, f"the reward is {reward!r}, not one number") from None


@contextmanager
def blame(
    name: str, agents: Sequence[Any], error_type: type[Exception] = RunError
) -> Iterator[None]:
    """Says in which environment and for which agent a bad value came."""
    try:
        yield
    except BadValue as error:
        agent = agents[error.index % len(agents)]
        who = "" if agent is None else f", for agent {agent!r}"
        raise error_type(f"In {name}{who}, {error}. Fix that in the environment.") from None


def crashed(name: str, error: Exception) -> Exception:
    """An environment's own exception, with its traceback as text so that it can cross processes."""
    if isinstance(error, RunError | UsageError):
        return error
    return RunError(f"{name} raised an exception:\n\n{''.join(traceback.format_exception(error))}")
