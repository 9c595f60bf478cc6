"""What workers ship: fixed-shape arrays, `[T(+1), B, A, ...]` for time, environment and agent.

They are numpy arrays on the way and tensors in the learner, so their type is left open.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from policies.config import Game

Array = Any
Tree = TypeVar("Tree")


class Batch(NamedTuple):
    """One group's rows. Row `t` is an observation, the action chosen there, and what came of it.

    `obs`, `mask` and `first` have one more row, which is the next rollout's row 0. `first` says
    that an episode begins here, and `live` that the agent chose here, so that the row counts in a
    loss. A final observation has a row of its own that is not live, so the observation after any
    live row is in the next row. `memory` and the two fields after it have one row: what came
    before row 0.

    `waits` has one more row too, and is there only where something reads it. In such a row the
    agent's last action goes on, and its memory stands still. `extras` are the policy's, and `info`
    has the named entries of each step's info. A learner that changes `reward` keeps the
    environment's own as `env_reward`.
    """

    obs: dict[str, Array]
    mask: Array | None
    first: Array
    live: Array
    continuous: Array
    discrete: Array
    log_prob: Array
    reward: Array
    terminated: Array
    memory: Array
    previous_continuous: Array
    previous_discrete: Array
    waits: Array | None = None
    extras: dict[str, Array] | None = None
    info: dict[str, Array] | None = None
    env_reward: Array | None = None


class MultiAgentBatch(NamedTuple):
    """Every group's batch, and a team's own `state`, `live` and `terminated`, `[T(+1), B]`.

    Without a team each column has its own time, and `live` says only that some agent's row is.
    """

    groups: dict[str, Batch]
    state: dict[str, Array]
    live: Array
    terminated: Array


class Rollout(NamedTuple):
    """Rows with the `version` of the weights that chose them, and the real `steps` among them.

    A rollout continues the one of the same `source` and the `serial` before, column by column.
    Under self-play, `games` has those that ended against past policies. `env_version` counts the
    changes of its worker's environment. Under constraints, `costs [episodes, K]` are those of the
    episodes that ended in it.
    """

    rows: MultiAgentBatch
    steps: int
    version: int
    source: tuple[int, ...]
    serial: int
    games: tuple[Game, ...] = ()
    env_version: int = 0
    costs: Array = None


# One worker's rollouts in a row, which travel together and are learned from in turn.
Series = list[Rollout]


class Demos(NamedTuple):
    """One group's demonstrations, one episode after another, as `[R, ...]` rows like a Batch's.

    A live row is `followed` if it terminated, or the next row's observation and mask are known.
    `propensity` is the probability with which each action was chosen, if that is known of all.
    """

    obs: dict[str, Array]
    mask: Array | None
    first: Array
    live: Array
    continuous: Array
    discrete: Array
    reward: Array
    terminated: Array
    followed: Array
    propensity: Array | None = None


def map_arrays(function: Callable[..., Any], tree: Tree, *others: Any) -> Tree:
    """Applies `function` to the matching arrays of named tuples and dicts of one structure."""
    node: Any = tree
    if isinstance(node, tuple):
        # Most fields are None, and a call for each is measurably slower.
        if others:
            fields = zip(node, *others, strict=True)
            children = [None if one[0] is None else map_arrays(function, *one) for one in fields]
        else:
            children = [None if one is None else map_arrays(function, one) for one in node]
        node = tuple.__new__(type(node), children)
    elif isinstance(node, dict):
        node = {k: map_arrays(function, v, *[o[k] for o in others]) for k, v in node.items()}
    elif node is not None:
        node = function(node, *others)
    return node


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_arrays(found.append, tree)
    return found


def join(rollouts: Sequence[Rollout]) -> MultiAgentBatch:
    """The rollouts side by side. The result may share their memory, and must not be written to."""
    return map_arrays(_side_by_side, *[rollout.rows for rollout in rollouts])


def _side_by_side(*arrays: np.ndarray) -> np.ndarray:
    """torch takes no read-only array, as Ray's are, so such a one is copied even when alone."""
    if len(arrays) == 1 and arrays[0].flags.writeable:
        return arrays[0]
    return np.concatenate(arrays, axis=1)
