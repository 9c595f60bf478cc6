"""Picks the adapter for an environment's protocol."""

from policies.spec import World
from rollout.pool import Pool
from rollout.single import SingleAgentEnvs
from rollout.teams import TeamEnvs
from rollout.ticks import Envs


def adapt(pool: Pool, world: World) -> Envs:
    return (SingleAgentEnvs if world.kind == "single" else TeamEnvs)(pool, world)
