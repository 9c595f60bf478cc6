"""What every environment adapter gives the worker, whatever the environment's protocol."""

import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from policies.errors import RunError, UsageError
from policies.parts import BadValue
from policies.spec import EnvSpec
from rollout.arrays import for_columns, zeros
from rollout.batch import Array

MakeEnv = Callable[[], Any]
# For each group, a tuple that begins with `continuous [N, C]` and `discrete [N, K]`.
Actions = Mapping[str, tuple[Any, ...]]
# All that counts as an environment's failure, `sys.exit()` included.
FAILURES = (Exception, SystemExit)
# The player of the agents that we learn from. Opponents have their own numbers.
OURS = -2
_UNKNOWN_TO_RESET = re.compile(r"\breset\(\) got an unexpected keyword argument '(seed|options)'")


class SimulatorLost(Exception):
    """A simulator in another process has crashed or hangs. Our traceback does not say why."""


class GroupStep(NamedTuple):
    """One group after a step. Arrays are `[N, ...]`, with a column for each agent of each
    environment, environment first.

    `reward`, `terminated` and the entries of `info` belong to each agent's latest action. `live`
    says who must choose now. Those that are `present` have a new observation or have ended, and
    None stands for all. Those that are `waiting` have chosen before and are not present. `given`
    lists the observations in the environment's own form.

    Where a time limit ends an episode, the environment may leave things out. In the rows that are
    `unobserved` it gave no final observation, and in the `unmasked` ones no mask for it. Those
    rows hold a filler that nothing may be bootstrapped from. None stands for no such row.

    Where each team has its own time, that of the `paused` columns stands still in this step. Where
    sides do not keep to their columns, `player` says who plays each.
    """

    obs: dict[str, Array]
    mask: Array | None
    first: Array
    live: Array
    reward: Array
    terminated: Array
    present: Array | None = None
    given: Any = None
    unobserved: Array | None = None
    unmasked: Array | None = None
    waiting: Array | None = None
    info: dict[str, Array] | None = None
    paused: Array | None = None
    player: Array | None = None

    def only(self, columns: Array) -> "GroupStep":
        """With nobody else choosing or waiting, so that nothing is learned from their rows."""
        waiting = None if self.waiting is None else self.waiting & columns
        return self._replace(live=self.live & columns, waiting=waiting)


class TimeStep(NamedTuple):
    """`B` environments after a step. One that is not `live` has ended, and resets at the next.

    Those that are `broken` raised instead. Their step never happened, and a new episode begins.
    `infos` has, for those that ended, the numbers in their last `info`.

    A batched simulator may reset them at once. The next actions are then chosen for `restarted`.
    One that cannot be reset begins with some copies `midway` through an episode. Where more agents
    have come than a group has columns, the columns are `[lanes, B, A]`. A Unity scene adds its
    lanes to `B` instead, and the teams that it has no news of are `paused`.
    """

    groups: dict[str, GroupStep]
    state: dict[str, Array]
    live: Array
    terminated: Array
    broken: Sequence[int] = ()
    infos: Mapping[Any, Any] = MappingProxyType({})
    restarted: "TimeStep | None" = None
    midway: np.ndarray | None = None
    lanes: int = 1
    paused: np.ndarray | None = None

    def without(self, envs: Sequence[int]) -> "TimeStep":
        """With nobody live in `envs`, so that their observations are final ones."""
        stays = ~zeros(self.live, len(self.live))
        stays[list(envs)] = False
        groups = {
            group: step.only(for_columns(stays, len(step.live), self.lanes))
            for group, step in self.groups.items()
        }
        return self._replace(groups=groups, live=self.live & stays)


class Envs(Protocol):
    def reset(self, seeds: Sequence[int]) -> TimeStep:
        """Begins an episode in the pool's first environments, one for each seed."""

    def step(self, actions: Actions) -> TimeStep:
        """The actions of agents that are not live are ignored."""


class Stretch(NamedTuple):
    """Rows `[T, B, ...]` of a rollout for one agent's steps to be written into.

    `infos` has by row and environment the numbers in an episode's last `info`.
    """

    obs: dict[str, np.ndarray]
    mask: np.ndarray | None
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: dict[tuple[int, int], dict[str, float]]


@runtime_checkable
class DirectEnvs(Protocol):
    """An adapter that, if it `steps_directly`, can write a step into a Stretch.

    It then leaves float32 values unchecked.
    """

    pool: Any
    env_spec: EnvSpec

    @property
    def steps_directly(self) -> bool: ...

    def step_into(self, action: tuple[Array, Array], stretch: Stretch, row: int) -> TimeStep | None:
        """Writes what comes of the action at `row`. If an environment raises, it gives the step."""

    def go_on_from(self, time_step: TimeStep) -> None:
        """Tells it where a stretch has ended, before the next `step`."""


@contextmanager
def blame(
    name: str, agents: Sequence[Any], error_type: type[Exception] = RunError
) -> Iterator[None]:
    """Raises a BadValue again as `blamed` words it."""
    try:
        yield
    except BadValue as error:
        raise error_type(blamed(name, agents, error)) from None


def blamed(name: str, agents: Sequence[Any], error: BadValue) -> str:
    """Says in which environment and for which agent a bad value came.

    Code that runs at every step calls this itself, as entering `blame` is slow.
    """
    agent = agents[error.index % len(agents)]
    who = "" if agent is None else f", for agent {agent!r}"
    return f"In {name}{who}, {error}. Fix that in the environment."


def crashed(name: str, error: BaseException) -> Exception:
    """An environment's own exception, with its traceback as text so that it can cross processes."""
    if isinstance(error, RunError | UsageError):
        return error
    if isinstance(error, BadValue):
        return RunError(blamed(name, [None], error))
    if isinstance(error, SimulatorLost):
        return RunError(f"{name} has failed. {error}")
    if isinstance(error, SystemExit):
        place = traceback.extract_tb(error.__traceback__)[-1]
        return RunError(
            f"{name} called sys.exit({error.code!r}), in {place.filename}, line {place.lineno}. "
            "An environment must not end the program: return terminated=True, or raise an error."
        )
    if isinstance(error, TypeError) and _UNKNOWN_TO_RESET.search(str(error)):
        return UsageError(
            f"In {name}, {error}. Define it as reset(self, *, seed=None, options=None)."
        )
    return RunError(f"{name} raised an exception:\n\n{''.join(traceback.format_exception(error))}")
