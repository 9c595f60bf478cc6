"""Brax, whose wrappers add the time limit, the batch and the resets. Only the first is kept."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.base import Wrapper
from brax.envs.wrappers import training

from policies.errors import UsageError
from rollout.envs.jax.adapter import Adapter, Outcome, Seen, altered, arrays_in
from rollout.envs.jax.programs import Programs
from rollout.envs.jax.spaces import box
from rollout.envs.jax.vector import JaxVectorEnv

REPLACED = training.VmapWrapper, training.AutoResetWrapper, training.EvalWrapper


def present(env: Any, copies: int) -> JaxVectorEnv:
    return JaxVectorEnv(Programs(Brax(env), copies))


class Brax(Adapter):
    """Its environments scale actions from -1 to 1, whatever the actuators' ranges."""

    def __init__(self, env: Any) -> None:
        self.env = _one_copy(env)
        if not _has_limit(self.env):
            raise UsageError(
                f"Brax's {type(env.unwrapped).__name__} has no time limit. Make it with "
                "brax.envs.create(name, episode_length=1000), or wrap it with "
                "brax.envs.training.wrap(env, episode_length=1000)."
            )
        self.time_limit = math.ceil(self.env.episode_length / self.env.action_repeat)
        self.action_space = box(-1, 1, env.action_size, np.float32)

    def reset(self, key: jax.Array) -> tuple[Any, Seen]:
        state = self.env.reset(key)
        return state, Seen(state.obs)

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Seen, Outcome]:
        # Brax changes the state's dicts in place.
        after = self.env.step(jax.tree.map(lambda leaf: leaf, state), action)
        truncated = after.info["truncation"] != 0
        terminated = jnp.logical_and(after.done, ~truncated)
        outcome = Outcome(after.reward, terminated, truncated, arrays_in(after.metrics))
        return after, Seen(after.obs), outcome


def _one_copy(env: Any, outer: Any = None) -> Any:
    """Without the wrappers that batch and reset. `outer` is a wrapper of the user's around it."""
    if not isinstance(env, Wrapper):
        return env
    name = type(env).__name__
    if type(env) is training.VmapWrapper and outer is not None:
        raise UsageError(
            f"{type(outer).__name__} is around Brax's {name}, and so expects a batch. Wrap one "
            "copy: Rollick batches it."
        )
    if type(env) in REPLACED:
        return _one_copy(env.env, outer)
    if isinstance(env, (*REPLACED, training.DomainRandomizationVmapWrapper)):
        raise UsageError(
            f"{name} batches or resets the environment, which Rollick does itself. Leave it out, "
            "and draw what is to vary in reset()."
        )
    is_brax_own = type(env) is training.EpisodeWrapper
    return altered(env, env=_one_copy(env.env, outer if is_brax_own else env))


def _has_limit(env: Any) -> bool:
    return isinstance(env, training.EpisodeWrapper) or (
        isinstance(env, Wrapper) and _has_limit(env.env)
    )
