"""A user's observations, masks and states, as a policy takes them."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from policies.errors import UsageError
from policies.parts import BadValue, follow, snapshot
from policies.policy import Inputs, Policy
from policies.spec import AGENT_PART, CLOCK_PART, MASK_KEY, Spec
from rollout.batch import Array, map_arrays
from rollout.inference import RecurrentState, to_inputs


class Query(NamedTuple):
    """One agent's observation, in item `item` of a call."""

    item: int
    agent: Any
    obs: Any
    state: RecurrentState | None
    mask: Any


class Encoded(NamedTuple):
    """Observations by part and their masks, as `[N, ...]` arrays."""

    obs: dict[str, np.ndarray]
    mask: np.ndarray | None


def encode(policy: Policy, queries: list[Query], needs_mask: bool) -> Encoded:
    """A row for each query."""
    try:
        obs = _encoded(policy.spec, [query.obs for query in queries])
        return Encoded(obs, _masks(policy, queries, needs_mask))
    except BadValue as error:
        raise UsageError(f"The policy cannot take this: {error}.") from None


def inputs_of(policy: Policy, queries: list[Query], encoded: Encoded, step: int) -> Inputs:
    obs: dict[str, Array] = dict(encoded.obs)
    mask: Array | None = encoded.mask
    obs[AGENT_PART] = np.array([[policy.spec.index_of(query.agent)] for query in queries])
    obs[CLOCK_PART] = np.full((len(queries), 1), step, np.float32)
    states = [query.state for query in queries]
    if not all(state is None or isinstance(state, RecurrentState) for state in states):
        raise UsageError("`state` must be None, or what the last call returned.")
    if not policy.memory_size:
        return map_arrays(torch.from_numpy, Inputs(obs, mask))
    first = np.array([state is None for state in states])
    known = (state or RecurrentState.blank(policy, 1) for state in states)
    joined = RecurrentState(*map(np.concatenate, zip(*known, strict=True)))
    return to_inputs(obs, mask, first, joined)


def row_counts(spec: Spec, obs: Any) -> dict[str, int]:
    """What is not a table of items is left for `encode` to refuse."""
    counts = {}
    for part in spec.parts:
        if part.kind == "set" and not part.sequence:
            with suppress(LookupError, TypeError, ValueError):
                rows, features = np.shape(snapshot(follow(obs, part.path)))
                if rows and features == part.shape[1]:
                    counts[part.name] = rows
    return counts


def _encoded(spec: Spec, observations: list[Any]) -> dict[str, np.ndarray]:
    """A part that only critics see is left out unless all the observations have it."""
    obs = {part.name: part.encode(observations) for part in spec.seen}
    for part in spec.privileged:
        with suppress(BadValue):
            obs[part.name] = part.encode(observations)
    return obs


def fits(spec: Spec, obs: Any) -> bool:
    try:
        return bool(_encoded(spec, [obs]))
    except BadValue:
        return False


def _masks(policy: Policy, queries: list[Query], needed: bool) -> np.ndarray | None:
    spec, masks = policy.spec, [query.mask for query in queries]
    if spec.mask == "observation":
        masks = [q.obs.get(MASK_KEY) if q.mask is None else q.mask for q in queries]
    missing = [mask is None for mask in masks]
    if needed and spec.mask and any(missing):
        source = "env.action_masks()" if spec.mask == "method" else f"{spec.mask}[{MASK_KEY!r}]"
        raise UsageError(f"This policy learned with action masks. Pass mask={source}.")
    if all(missing) or not policy.choices:
        return None
    anything = np.ones(policy.choices, dtype=bool)
    return spec.encode_masks([anything if mask is None else mask for mask in masks])
