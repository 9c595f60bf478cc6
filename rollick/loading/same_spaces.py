"""Checks that an environment is like the one that a run learned in."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from policies.controls import Control
from policies.errors import UsageError
from policies.parts import Part
from policies.roles import Roles
from policies.spec import EnvSpec, Spec
from rollick.config.arguments import shown
from rollick.loading.environments import EnvSource
from rollick.loading.probing import read_env
from rollout.envs.pool import Slot

PROTOCOLS = {
    "single": "one agent",
    "tuple": "a Tuple of agents",
    "parallel": "agents that act in parallel",
    "turns": "agents that take turns",
}


def same_spaces(
    trained: EnvSpec,
    source: EnvSource,
    values: Mapping[str, Any],
    who: str = "",
    plays_here: bool = False,
    any_size: bool = False,
) -> EnvSpec:
    """The EnvSpec of `source`. It is refused if its spaces are not those `trained` in.

    Images, tables and sets are read as the run read them, and actions have the run's range. `who`
    plays it, if not training itself.
    With `any_size`, for a policy that is only played, sets may have other numbers of rows, and
    there may be other agents of the same kinds.
    """
    slot = Slot(values["envs_per_worker"], batched=bool(trained.batched))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they were given when the run began
        roles = dataclasses.replace(Roles.of(trained.parts), pooled=trained.pooled)
        found = read_env(source, roles, values, slot, plays_here, team=trained.kind != "single")
    if who and (found.batched and found.batched.restarts) != (
        trained.batched and trained.batched.restarts
    ):
        raise UsageError(
            f"{who} needs the kind of environment that training begins with: both batched and "
            "with the same autoreset, or both single."
        )
    if trained.pooled and found.pooled and trained.groups.keys() == found.groups.keys():
        found = _with_agents(found, {g: spec.agents for g, spec in trained.groups.items()})
        if trained.is_scene and found.is_scene:  # its copies may be teams, and it can add more
            found = dataclasses.replace(found, batched=trained.batched)
    if any_size and trained.has_waiting and set(trained.agents) != set(found.agents):
        trained, found = with_others(trained, found)
    if any_size:
        counts = {part.name: part.shape[0] for part in found.parts if part.kind == "set"}
        groups = {group: spec.with_items(counts) for group, spec in trained.groups.items()}
        trained = dataclasses.replace(trained, groups=groups)
    if found != trained:
        was, now = _first_difference(trained, found)
        if who:
            raise UsageError(
                f"{who} needs the spaces that training begins with. Those have {was}, and its "
                f"{source.name} has {now}. Keep the spaces the same, for example by padding."
            )
        raise UsageError(
            f"{source.name} is not like the environment that this run learned in. "
            f"The run has {was}, and this has {now}. Put back the run's `env`, `env_args` and "
            "`wrappers`, or train a new run."
        )
    return found.with_range(next(iter(trained.groups.values())).range)


def _with_agents(env_spec: EnvSpec, agents: Mapping[str, Sequence[Any]]) -> EnvSpec:
    groups = {
        group: dataclasses.replace(env_spec.groups[group], agents=tuple(names))
        for group, names in agents.items()
    }
    return dataclasses.replace(env_spec, groups=groups)


def with_others(trained: EnvSpec, found: EnvSpec) -> tuple[EnvSpec, EnvSpec]:
    """Both with the agents that were `found`, each in the group of one like it that was `trained`.

    They have no state, which only training reads. They stay as they are if an agent is like none.
    """
    agents: dict[str, list[Any]] = {}
    specs: dict[str, Spec] = {}
    for agent in found.agents:
        group, spec = trained.group_of(agent), found.spec_of(agent)
        if group is None:
            return trained, found
        like = specs.setdefault(group, spec)
        if like is not spec and like != dataclasses.replace(spec, agents=like.agents):
            return trained, found
        agents.setdefault(group, []).append(agent)
    found = dataclasses.replace(found, groups=specs, state=())
    return _with_agents(dataclasses.replace(trained, state=()), agents), _with_agents(found, agents)


def _first_difference(was: EnvSpec, now: EnvSpec) -> tuple[object, object]:
    pairs = zip_longest(_facts(was), _facts(now), fillvalue="nothing more")
    return next((pair for pair in pairs if pair[0] != pair[1]), (was, now))


def _facts(env_spec: EnvSpec) -> Iterator[str]:
    yield PROTOCOLS[env_spec.kind]
    yield f"the groups of agents {[list(spec.agents) for spec in env_spec.groups.values()]}"
    for spec in env_spec.groups.values():
        yield f"the parts {', '.join(part.name for part in spec.parts)}"
        yield from (f"{part.name} with {_described(part)}" for part in spec.parts)
        yield f"{len(spec.controls)} parts of an action"
        yield from (f"action{list(one.path) or ''} with {_described(one)}" for one in spec.controls)
        yield f"action masks from its {spec.mask}" if spec.mask else "no action masks"
    yield from (f"{part.name} with {_described(part)}" for part in env_spec.state)


def _described(leaf: Part | Control) -> str:
    if leaf.sizes:
        start = f", counted from {shown(list(leaf.start))}" if any(leaf.start) else ""
        return f"{shown(list(leaf.sizes))} choices{start}"
    shape = f"shape {leaf.shape} and type {leaf.dtype}"
    if isinstance(leaf, Part):
        return shape
    return f"{shape}, from {shown(list(leaf.low))} to {shown(list(leaf.high))}"
