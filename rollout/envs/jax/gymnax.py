"""gymnax, whose own `step` resets an episode that has ended."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment

from policies.errors import UsageError
from rollout.envs.jax.adapter import Adapter, Outcome, Seen, arrays_in
from rollout.envs.jax.programs import Programs
from rollout.envs.jax.spaces import converted
from rollout.envs.jax.vector import JaxVectorEnv

# These only repeat the flags and the observation.
REPEATED = "discount", "terminated", "truncated", "final_observation"


def present(made: Any, copies: int) -> JaxVectorEnv:
    env, params = made if isinstance(made, tuple) else (made, None)
    kind = Gymnax if getattr(type(env), "step", None) is Environment.step else WrappedGymnax
    return JaxVectorEnv(Programs(kind(env, params), copies))


class Gymnax(Adapter):
    def __init__(self, env: Any, params: Any) -> None:
        self.env, self.params = env, env.default_params if params is None else params
        self.observation_space = converted(env.observation_space(self.params))
        self.action_space = converted(env.action_space(self.params))
        self.time_limit = getattr(self.params, "max_steps_in_episode", None)

    def reset(self, key: jax.Array) -> tuple[Any, Seen]:
        obs, state = self.env.reset(key, self.params)
        return state, Seen(obs)

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Seen, Outcome]:
        env, params = self.env, self.params
        obs, after, reward, done, info = env.step_env(key, state, action, params)
        if hasattr(env, "is_truncated"):
            terminated, truncated = done, env.is_truncated(after, params)
        elif self.time_limit:
            # Before gymnax 1, `done` has the limit in it. A termination comes with a later one too.
            later = dataclasses.replace(params, max_steps_in_episode=self.time_limit + 1)
            terminated = jnp.logical_and(done, env.step_env(key, state, action, later)[3])
            truncated = jnp.logical_and(done, ~terminated)
        else:
            terminated, truncated = done, False
        return after, Seen(obs), Outcome(reward, terminated, truncated, arrays_in(info, REPEATED))


class WrappedGymnax(Gymnax):
    """A wrapper works in `step`, which keeps the final observation in `info`."""

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Seen, Outcome]:
        name, returned = type(self.env).__name__, self.env.step(key, state, action, self.params)
        if len(returned) != 6 or "final_observation" not in returned[-1]:
            raise UsageError(
                f"{name}.step() resets an episode without giving its final observation. Return "
                "the environment without wrappers, or return six values with "
                "info['final_observation'], as gymnax 1 does."
            )
        obs, after, reward, terminated, truncated, info = returned
        final = info["final_observation"]
        self.refusal = (
            f"{name}.step() returns another observation than info['final_observation'], though "
            "the episode goes on. Have each wrapper that changes the one change the other too."
        )
        if jax.tree.map(jnp.shape, obs) != jax.tree.map(jnp.shape, final):
            raise UsageError(self.refusal)
        same = jax.tree.map(lambda a, b: jnp.array_equal(a, b, equal_nan=True), obs, final)
        is_sound = jnp.logical_or(terminated, truncated) | jnp.array(jax.tree.leaves(same)).all()
        outcome = Outcome(reward, terminated, truncated, arrays_in(info, REPEATED), ~is_sound)
        return after, Seen(final), outcome
