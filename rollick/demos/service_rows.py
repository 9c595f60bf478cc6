"""Turns a service's logged decisions into our arrays."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from policies.parts import BadValue, Part
from policies.spec import Spec
from rollick.demos.service_files import Decision

ROWS_AT_ONCE = 1024

# The observations by part, the masks, and the continuous and discrete actions.
Arrays = tuple[dict[str, np.ndarray], np.ndarray, np.ndarray, np.ndarray]


def spec_for(spec: Spec, decisions: Sequence[Decision]) -> Spec:
    """With room for the largest sets, for any masks, and for the combinations that were taken."""
    counts = {part.name: part.shape[0] for part in spec.parts if part.kind == "set"}
    own = dict(counts)
    for decision in decisions:
        for name, count in (decision.items or {}).items():
            counts[name] = max(counts[name], count)
    if counts != own:
        spec = spec.with_items(counts)
    if not spec.mask and any(decision.mask for decision in decisions):
        spec = dataclasses.replace(spec, mask="info")
    if (table := spec.table) and table.combinations:
        _, taken = spec.encode_actions([table.action_of(one.action) for one in decisions])
        combinations = tuple(sorted({*table.combinations, *map(tuple, taken.tolist())}))
        spec = dataclasses.replace(
            spec, table=dataclasses.replace(table, combinations=combinations)
        )
    return spec


def encode(spec: Spec, decisions: Sequence[Decision]) -> Arrays:
    """A smaller set is padded with absent rows. A part for critics that was not sent is zeros."""
    count = len(decisions)
    obs = {part.name: np.zeros((count, *part.stored_shape), part.dtype) for part in spec.parts}
    mask = np.zeros((count, sum(spec.branches)), bool)
    continuous = np.zeros((count, spec.continuous), np.float32)
    discrete = np.zeros((count, len(spec.branches)), np.int64)
    by_size = defaultdict(list)
    for row, decision in enumerate(decisions):
        by_size[tuple((decision.items or {}).items())].append(row)
    for counts, every in by_size.items():
        sized = spec.with_items(dict(counts))
        # Where each of its choices is among ours: those after the set's rows move up.
        places = np.arange(sum(sized.branches))
        places[sized.items :] += spec.items - sized.items
        for start in range(0, len(every), ROWS_AT_ONCE):
            rows = every[start : start + ROWS_AT_ONCE]
            seen, legal, continuous[rows], chosen = _alike(sized, [decisions[row] for row in rows])
            for name, array in seen.items():
                obs[name][rows, : array.shape[1]] = array
            mask[np.ix_(np.array(rows), places)] = legal
            chosen[:, :1] = places[chosen[:, :1]]
            discrete[rows] = chosen
    return obs, mask, continuous, discrete


def _alike(spec: Spec, decisions: Sequence[Decision]) -> Arrays:
    observations = [decision.observation for decision in decisions]
    actions = [decision.action for decision in decisions]
    if spec.table:
        observations = list(map(spec.table.observe, observations))
        actions = list(map(spec.table.action_of, actions))
    obs = {part.name: _part(part, observations, part in spec.seen) for part in spec.parts}
    anything = [True] * sum(spec.branches)
    mask = np.array([decision.mask or anything for decision in decisions], bool)
    return obs, mask, *spec.encode_actions(actions)


def _part(part: Part, observations: Sequence[Any], is_needed: bool) -> np.ndarray:
    if is_needed:
        return part.encode(observations)
    array = np.zeros((len(observations), *part.stored_shape), part.dtype)
    for row, observation in enumerate(observations):
        with suppress(BadValue):
            array[row] = part.encode([observation])[0]
    return array
