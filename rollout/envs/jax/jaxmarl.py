"""JaxMARL, whose `dones` mix the time limit with terminations, and whose own `step` resets."""

from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jaxmarl.environments.multi_agent_env import MultiAgentEnv

from policies.errors import UsageError
from rollout.envs.jax.adapter import Adapter, Outcome, Seen, altered, arrays_in
from rollout.envs.jax.programs import Programs
from rollout.envs.jax.spaces import converted
from rollout.envs.jax.vector import JaxVectorEnv


def present(env: Any, copies: int) -> JaxVectorEnv:
    return JaxVectorEnv(Programs(JaxMarl(env), copies))


class JaxMarl(Adapter):
    """Only `dones["__all__"]` is read: an agent that is out still gets its team's rewards."""

    is_team = True

    def __init__(self, env: Any) -> None:
        name = type(env).__name__
        if getattr(type(env), "step", None) is not MultiAgentEnv.step:
            raise UsageError(
                f"{name}.step() resets an episode without giving its final observations. Return "
                "the JaxMARL environment without wrappers, with any change of yours in step_env()."
            )
        if any(".mabrax." in kind.__module__ for kind in type(env).__mro__):
            raise UsageError(
                f"MABrax's {name} resets inside step_env(), and so loses its final observations. "
                "Use the environment of Brax itself."
            )
        self.env, self.agents, self._with_later_limit = env, list(env.agents), _later_limit(env)
        self.observation_space, self.action_space = (
            spaces.Dict({agent: converted(space(agent)) for agent in self.agents})
            for space in (env.observation_space, env.action_space)
        )

    def reset(self, key: jax.Array) -> tuple[Any, Seen]:
        obs, state = self.env.reset(key)
        return state, self._seen(obs, state)

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Seen, Outcome]:
        obs, after, rewards, dones, info = self.env.step_env(key, state, action)
        done = terminated = dones["__all__"]
        if self._with_later_limit is not None:  # a termination comes with that too
            terminated &= self._with_later_limit.step_env(key, state, action)[3]["__all__"]
        rewards = {agent: rewards[agent] for agent in self.agents}
        truncated = jnp.logical_and(done, jnp.logical_not(terminated))
        outcome = Outcome(rewards, terminated, truncated, arrays_in(info))
        return after, self._seen(obs, after), outcome

    def _seen(self, obs: Any, state: Any) -> Seen:
        world_state = obs.get("world_state") if isinstance(obs, dict) else None
        return Seen({agent: obs[agent] for agent in self.agents}, self._masks(state), world_state)

    def _masks(self, state: Any) -> dict[Any, Any] | None:
        """Hanabi has them under a name of its own."""
        if all(isinstance(space, spaces.Box) for space in self.action_space.values()):
            return None
        with suppress(NotImplementedError):
            masks = getattr(self.env, "get_legal_moves", self.env.get_avail_actions)(state)
            return {agent: masks[agent] != 0 for agent in self.agents}
        return None


def _later_limit(env: Any) -> Any:
    """A copy whose episodes may last a step longer, or None if it has no `max_steps`."""
    held = vars(env)
    if held.get("max_steps") is not None:
        return altered(env, max_steps=env.max_steps + 1)
    inner = _later_limit(held["_env"]) if "_env" in held else None  # as in SMAX with enemies
    return None if inner is None else altered(env, _env=inner)
