"""Jumanji, whose `discount` says whether an episode's end is a termination."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jumanji import specs, wrappers

from policies.errors import UsageError
from policies.spec import MASK_KEY
from rollout.envs.jax.adapter import Adapter, Outcome, Seen, altered, any_key, arrays_in
from rollout.envs.jax.programs import Programs
from rollout.envs.jax.spaces import box
from rollout.envs.jax.vector import JaxVectorEnv

BATCHING = wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper
REPLACED = *BATCHING, wrappers.AutoResetWrapper


def present(env: Any, copies: int) -> JaxVectorEnv:
    return JaxVectorEnv(Programs(Jumanji(env), copies))


class Jumanji(Adapter):
    """A mask over all combinations of an action's entries makes them one discrete choice.
    `joint` is then the shape of that mask.
    """

    refusal = (
        "The Jumanji environment gave a `discount` that is not 1, or 0 at an episode's end. "
        "Rollick discounts by `gamma`, so give only those."
    )

    def __init__(self, env: Any) -> None:
        self.env, name = _one_copy(env), type(env.unwrapped).__name__
        _, first = jax.eval_shape(self._reset, any_key())
        if first.reward.shape:
            raise UsageError(
                f"Jumanji's {name} pays several agents, and its observation does not say what "
                "each one sees. Wrap it in jumanji.wrappers.MultiToSingleWrapper, so that one "
                "policy acts for all."
            )
        self.observation_space = _observation_space(self.env.observation_spec)
        self.action_space = _action_space(self.env.action_spec)
        self.time_limit = getattr(env, "time_limit", None)
        self.joint: tuple[int, ...] = ()
        mask = getattr(first.observation, MASK_KEY, None)
        if mask is not None and _is_joint(name, self.action_space, mask.shape):
            self.joint, self.action_space = mask.shape, spaces.Discrete(math.prod(mask.shape))

    def _reset(self, key: jax.Array) -> Any:
        return jax.tree.map(jnp.asarray, self.env.reset(key))

    def reset(self, key: jax.Array) -> tuple[Any, Seen]:
        state, time_step = self._reset(key)
        return state, _seen(time_step.observation)

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Seen, Outcome]:
        if self.joint:
            action = jnp.stack(jnp.unravel_index(action, self.joint))
        # Some environments change the state's fields in place.
        after, time_step = self.env.step(jax.tree.map(lambda leaf: leaf, state), action)
        terminated = time_step.last() & (time_step.discount == 0)
        outcome = Outcome(
            reward=time_step.reward,
            terminated=terminated,
            truncated=time_step.last() & ~terminated,
            info=arrays_in(time_step.extras),
            is_refused=~terminated & (time_step.discount != 1),
        )
        return after, _seen(time_step.observation), outcome


def _one_copy(env: Any, outer: Any = None) -> Any:
    """Without the wrappers that batch and reset. `outer` is another wrapper around it."""
    if not isinstance(env, wrappers.Wrapper):
        return env
    if type(env) in REPLACED and not (outer and type(env) in BATCHING):
        return _one_copy(env._env, outer)
    if isinstance(env, REPLACED):
        raise UsageError(
            f"{type(env).__name__} batches or resets the environment, which Rollick does itself. "
            "Leave it out."
        )
    return altered(env, _env=_one_copy(env._env, env))


def _seen(observation: Any) -> Seen:
    obs = _plain(observation._asdict() if hasattr(observation, "_asdict") else observation)
    if isinstance(obs, dict) and MASK_KEY in obs:
        obs[MASK_KEY] = obs[MASK_KEY].ravel()
    return Seen(obs)


def _plain(value: Any) -> Any:
    """Dicts and tuples that are indexed as `value` is, so that `act` takes Jumanji's own."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _plain(child) for key, child in value.items() if child is not None}
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


def _observation_space(spec: Any) -> spaces.Space[Any]:
    """A DiscreteArray is read as a number: most count steps, and reach their `num_values`."""
    if isinstance(spec, specs.DiscreteArray):
        return box(0, spec.num_values, spec.shape, spec.dtype)
    if isinstance(spec, specs.Array):
        return _box(spec)
    children = {key: one for key, one in vars(spec).items() if isinstance(one, specs.Spec)}
    return spaces.Dict({key: _observation_space(one) for key, one in children.items()})


def _action_space(spec: Any) -> spaces.Space[Any]:
    if isinstance(spec, specs.DiscreteArray):
        return spaces.Discrete(int(spec.num_values))
    if isinstance(spec, specs.MultiDiscreteArray):
        return spaces.MultiDiscrete(np.array(spec.num_values), dtype=spec.dtype)
    return _box(spec)


def _box(spec: Any) -> spaces.Box:
    low, high = getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf)
    return box(low, high, spec.shape, spec.dtype)


def _is_joint(name: str, space: Any, mask_shape: tuple[int, ...]) -> bool:
    """As opposed to a mask with a row for each entry of the action."""
    if isinstance(space, spaces.Discrete) and mask_shape == (space.n,):
        return False
    sizes = tuple(space.nvec.tolist()) if isinstance(space, spaces.MultiDiscrete) else ()
    is_joint = mask_shape == sizes
    has_rows = len(set(sizes)) == 1 and mask_shape == (len(sizes), sizes[0])
    if is_joint == has_rows:
        raise UsageError(
            f"Jumanji's {name} has the actions {space}, and an `action_mask` of shape "
            f"{mask_shape}, which has no single meaning for them. In a wrapper, make the action "
            "a DiscreteArray with a mask of one entry for each choice."
        )
    return is_joint
