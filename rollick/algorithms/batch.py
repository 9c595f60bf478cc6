"""Makes `batch` a whole number of rollouts, by moving only what the user did not set."""

import math
from collections.abc import Mapping
from typing import Any

from policies.errors import UsageError
from rollick.algorithms.spec import Algorithm


def fit_batch(
    values: dict[str, Any], given: Mapping[str, Any], algorithm: Algorithm, workers: int, usual: int
) -> None:
    """`values` are all settings, and are changed. `usual` is the algorithm's own batch size."""
    if asked := given.get("batch"):
        rollouts = 1 if algorithm.one_rollout else math.gcd(asked, workers)
        _shape_rollouts(values, given, rollouts)
    rollout = values["envs_per_worker"] * values["unroll"]

    if algorithm.one_rollout:
        rollouts = 1
    elif asked:
        rollouts = max(round(asked / rollout), 1)
    elif algorithm.rounds:
        rollouts = workers
    else:
        rollouts = min(max(round(usual / rollout), 1), workers)
    batch = rollouts * rollout

    if asked and asked != batch:
        count = "one rollout" if algorithm.one_rollout else "a whole number of rollouts"
        raise UsageError(
            f"`batch` is {asked}, but it must be {count} of `envs_per_worker` x `unroll` = "
            f"{rollout} rows. The nearest is {batch}."
        )
    key = "batch_decisions" if values.get("batch_decisions") else "batch"
    values["batch"] = batch
    if given.get("minibatch", 0) > (most := values[key]):
        raise UsageError(f"`minibatch` is larger than `{key}`. The most it can be is {most}.")
    values["minibatch"] = min(values["minibatch"], most)


def _shape_rollouts(values: dict[str, Any], given: Mapping[str, Any], rollouts: int) -> None:
    """Chooses `envs_per_worker` or `unroll`, so that about `rollouts` make the given batch."""
    batch = given["batch"]

    def to_fill(other_side: int) -> int:
        total = batch // other_side
        return int(total // math.gcd(total, rollouts))

    if "envs_per_worker" not in given:
        if "unroll" not in given:
            values["unroll"] = _largest_divisor(batch // rollouts, values["unroll"])
        if batch % values["unroll"] == 0:
            values["envs_per_worker"] = to_fill(values["unroll"])
    elif "unroll" not in given and batch % values["envs_per_worker"] == 0:
        values["unroll"] = to_fill(values["envs_per_worker"])


def _largest_divisor(number: int, at_most: int) -> int:
    return max(divisor for divisor in range(1, at_most + 1) if number % divisor == 0)
