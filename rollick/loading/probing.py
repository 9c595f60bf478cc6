"""Reads an environment's EnvSpec, and makes a batched simulator at most once in this process."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

from policies.errors import UsageError
from policies.roles import Roles
from policies.spec import EnvSpec
from rollick.loading.environments import EnvSource, timeout_here
from rollout.envs.pool import Slot
from rollout.envs.probe import probe


def read_env(
    source: EnvSource,
    roles: Roles,
    values: Mapping[str, Any],
    slot: Slot,
    plays_here: bool,
    team: bool = False,
) -> EnvSpec:
    """`values` are the settings. With `plays_here`, a batched simulator stays open for the next
    call of `source`. Without, whatever takes `num_envs` is looked at in a process of its own.
    With `team`, a Tuple of spaces is one of agents even if they share one reward.
    """
    is_game = values.get("self_play") or values.get("opponents")
    if roles.pooled is None and (team or is_game):  # these know their agents by name
        roles = dataclasses.replace(roles, pooled=False)
    share, timeout_s = values["model"]["share"], timeout_here(values)
    look = partial(probe, source.name, source, roles, share, timeout_s, slot, plays_here, team)
    if plays_here or not source.may_be_batched:
        env_spec = look()
    else:
        from rollick.loading.apart import call_apart  # imports Ray

        env_spec = call_apart(look, f"made {source.name}")
    if (
        not env_spec.batched
        and slot.batched
        and source.placing(slot) != source.placing(single := slot._replace(batched=False))
    ):  # a single environment keeps its own default of `num_envs`
        return read_env(source, roles, values, single, plays_here, team)
    if env_spec.batched and source.varies:
        raise UsageError(
            f"{source.name} is batched, and resets its copies itself, so no argument can be drawn "
            "for each episode. Draw it inside the simulator."
        )
    return env_spec
