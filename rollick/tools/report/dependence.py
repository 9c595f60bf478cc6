"""Which inputs a policy's actions depend on, by permutation importance (Breiman 2001)."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from policies.action_selection import Noise
from policies.parts import Part
from policies.spec import EnvSpec, Spec
from policies.table import Column
from rollick.tools.report.contents import Dependence
from rollick.tools.report.watching import Situations, rows_at
from rollick.training.actions import entry_name
from rollout.envs.base import GroupStep
from rollout.opponents import Trained
from rollout.process_state import Acting, ProcessState

# Beyond this many entries, neighbours are shuffled together. Beyond this many parts, none is.
MOST_ENTRIES, MOST_PARTS = 64, 128
# Shares of the few choices that change in less than this share of the steps would be noise.
RARELY = 0.03
REGIONS = ("top", "middle", "bottom"), ("left", "centre", "right")
MEMORY = "its memory of earlier steps"


class Input(NamedTuple):
    """`where` indexes the stored array of `part`, after its rows."""

    name: str
    part: Part
    where: tuple[Any, ...]


def columns_of(spec: Spec, part: Part) -> list[Column]:
    """Those of an imported table that the part holds."""
    columns = spec.table.observation if spec.table else ()
    return [column for column in columns if bool(column.values) == (part.kind == "category")]


def entry_names(spec: Spec, part: Part, count: int) -> list[str]:
    """Of the first entries of a vector or a category."""
    if columns := columns_of(spec, part):
        return [column.name for column in columns[:count]]
    return [entry_name(part.name, part.shape, index) for index in range(count)]


def inputs_of(spec: Spec) -> Iterator[Input]:
    flags = {part.present for part in spec.parts}
    parts = [part for part in spec.seen if part.name not in flags][:MOST_PARTS]
    for part in parts:
        if part.kind == "image":
            yield from _regions(part)
            continue
        size = part.stored_shape[-1] - part.sequence
        width = math.ceil(size / max(MOST_ENTRIES // len(parts), 8))
        for start in range(0, size, width):
            stop = min(start + width, size)
            span = f"{start}:{stop}" if stop > start + 1 else str(start)
            if part.kind == "set":
                name = f"{part.name}[:, {span}]"
            elif width == 1:
                name = entry_names(spec, part, stop)[start]
            elif columns := columns_of(spec, part):
                name = f"{columns[start].name} to {columns[stop - 1].name}"
            else:
                name = f"{part.name}{'.flat' * (len(part.shape) > 1)}[{span}]"
            yield Input(name, part, (..., slice(start, stop)))


def _regions(part: Part) -> Iterator[Input]:
    height, width = (np.linspace(0, size, 4).round().astype(int) for size in part.stored_shape[1:])
    for row, column in np.ndindex(3, 3):
        where = ..., slice(*height[row : row + 2]), slice(*width[column : column + 2])
        yield Input(f"{part.name}, {REGIONS[0][row]} {REGIONS[1][column]}", part, where)


def act(side: Trained, group: str, situations: Situations) -> tuple[np.ndarray, np.ndarray]:
    """A policy that samples draws the same random numbers at each call."""
    spec, count = side.policies[group].spec, len(situations.first)
    agents = tuple(spec.agents[place % len(spec.agents)] for place in situations.agent)
    together = EnvSpec("parallel", {group: replace(spec, agents=agents)})
    everyone, nothing = np.ones(count, bool), np.zeros(count, np.float32)
    obs = {part.name: np.zeros((count, 0)) for part in spec.parts} | situations.obs
    step = GroupStep(obs, situations.mask, situations.first, everyone, nothing, ~everyone)
    with ProcessState(0), Acting(1):
        runner = side.runners(together, 1, Noise(0))[group]
        runner.state = rows_at(situations, np.arange(count)).state  # a copy, which it may change
        choice = runner.choose(step)
    return choice.continuous.clip(*spec.limits), choice.discrete.copy()


def dependence(side: Trained, group: str, situations: Situations) -> list[Dependence]:
    """The strongest first. There are none if observations hardly ever change the action."""
    policy, usual = side.policies[group], act(side, group, situations)
    order = np.random.default_rng(0).permutation(len(situations.first))
    others = rows_at(situations, order)

    def change(**shuffled: Any) -> float:
        continuous, discrete = act(side, group, situations._replace(**shuffled))
        return float(np.abs(continuous - usual[0]).sum() + (discrete != usual[1]).sum())

    # The mask stays, so what it alone decides counts for no input.
    everything = change(obs=others.obs, state=others.state)
    if everything <= (0 if policy.continuous else RARELY * len(order)):
        return []
    changes = [(MEMORY, change(state=others.state))] if policy.memory_size else []
    for one in inputs_of(policy.spec):
        array = _shuffled(one, situations.obs, others.obs)
        changes.append((one.name, change(obs=situations.obs | {one.part.name: array})))
    found = [Dependence(name, amount / everything) for name, amount in changes]
    return sorted(found, key=lambda one: -one.share)


def _shuffled(one: Input, obs: dict[str, np.ndarray], others: dict[str, np.ndarray]) -> np.ndarray:
    """A set's feature moves among the items that are there, so that none comes or goes."""
    array = obs[one.part.name].copy()
    if one.part.kind != "set":
        array[one.where] = others[one.part.name][one.where]
        return array
    flags = obs.get(one.part.present, array).reshape(*array.shape[:2], -1)
    items = array[there := flags.any(2)]
    items[one.where] = np.random.default_rng(0).permutation(items)[one.where]
    array[there] = items
    return array
