"""Picks the adapter for an environment's protocol."""

import dataclasses
from collections.abc import Sequence

from policies.parts import Part
from policies.spec import EnvSpec
from rollout.envs.base import Envs
from rollout.envs.batched import BatchedEnvs
from rollout.envs.multi_agent import MultiAgentEnvs
from rollout.envs.pool import Pool
from rollout.envs.single import SingleAgentEnvs
from rollout.envs.unity.adapter import SceneEnvs
from rollout.envs.unity.episodes import SceneEpisodes
from rollout.episodes import EpisodeTracker


def adapt(
    pool: Pool,
    env_spec: EnvSpec,
    *,
    with_state: bool = False,
    info: Sequence[Part] = (),
    is_team: bool = False,
) -> Envs:
    """`env.state()` is called only `with_state`. The entries of `info` come with each step."""
    env_spec = env_spec if with_state else dataclasses.replace(env_spec, state=())
    if env_spec.is_scene:
        return SceneEnvs(pool, env_spec, info, is_team)
    if env_spec.batched:
        return BatchedEnvs(pool, env_spec, info)
    if env_spec.kind == "single":
        return SingleAgentEnvs(pool, env_spec, info)
    return MultiAgentEnvs(pool, env_spec, info, in_one_lane=is_team)


def episode_tracker(
    envs: Envs, env_spec: EnvSpec, copies: int, summed: Sequence[str] = ()
) -> EpisodeTracker:
    if isinstance(envs, SceneEnvs):
        return SceneEpisodes(envs)
    return EpisodeTracker(env_spec, copies, summed)
