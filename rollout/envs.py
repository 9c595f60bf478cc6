"""Picks the adapter for an environment's protocol."""

import dataclasses

from policies.spec import World
from rollout.pool import Pool
from rollout.single import SingleAgentEnvs
from rollout.teams import TeamEnvs
from rollout.ticks import Envs


def adapt(pool: Pool, world: World, with_state: bool = False) -> Envs:
    """`env.state()` is called only `with_state`."""
    world = world if with_state else dataclasses.replace(world, state=())
    return (SingleAgentEnvs if world.kind == "single" else TeamEnvs)(pool, world)
