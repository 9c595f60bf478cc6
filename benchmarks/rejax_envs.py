"""Batches of environments for rejax, with its `reset` and `step` for all copies at once."""

import runpy

import gymnasium
import jax
import numpy as np
from gymnax.wrappers import LegacyStepAPIWrapper
from jax import numpy as jnp
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from rejax.compat.gymnasium2gymnax import gymnasium_space_to_gymnax_space


class CompiledEnvs:
    """The gymnax environment that `path/to/file.py:function` returns, inside rejax's program."""

    def __init__(self, reference):
        path, _, function = reference.partition(":")
        env, self.default_params = runpy.run_path(path)[function]()
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.reset = jax.vmap(env.reset, in_axes=(0, None))
        self.step = jax.vmap(LegacyStepAPIWrapper(env).step, in_axes=(0, 0, 0, None))


class PythonEnvs:
    """Gymnasium's environments, stepped in a loop by one call from rejax's program.

    rejax's own adapter makes a call for each copy. Each array that crosses costs time too, so
    the observation, the reward and `done` return as one. `callback` is `io` for JAX's usual
    `io_callback`, or `buffer` for its faster one, which writes into the program's own memory.
    """

    default_params = None

    def __init__(self, name, copies, seed, callback):
        self.envs = [gymnasium.make(name, disable_env_checker=True) for _ in range(copies)]
        self.seed, self.callback = seed, callback
        (size,) = self.envs[0].observation_space.shape
        self.outcome = jax.ShapeDtypeStruct((copies, size + 2), jnp.float32)

    def observation_space(self, params):
        return gymnasium_space_to_gymnax_space(self.envs[0].observation_space)

    def action_space(self, params):
        return gymnasium_space_to_gymnax_space(self.envs[0].action_space)

    def reset(self, keys, params):
        first = self.seed * len(self.envs)
        return jnp.array([env.reset(seed=first + i)[0] for i, env in enumerate(self.envs)]), ()

    def step(self, keys, state, actions, params):
        if self.callback == "io":
            outcome = io_callback(self.step_in_python, self.outcome, actions)
        else:
            outcome = buffer_callback(self.step_into, self.outcome, has_side_effect=True)(actions)
        return outcome[:, :-2], state, outcome[:, -2], outcome[:, -1] > 0, {}

    def step_into(self, context, outcome, actions):
        np.asarray(outcome)[...] = self.step_in_python(actions)

    def step_in_python(self, actions):
        actions, rows = np.asarray(actions), []
        if actions.ndim == 1:  # an environment checks a Python integer faster
            actions = actions.tolist()
        for env, action in zip(self.envs, actions, strict=True):
            obs, reward, terminated, truncated, _ = env.step(action)
            if done := terminated or truncated:
                obs, _ = env.reset()
            rows.append([*obs.tolist(), reward, done])
        return np.array(rows, np.float32)


class Scored:
    """Adds to the state the returns of the episodes that ended in the last `length` steps.

    They are `[length, copies]`, and NaN where none ended.
    """

    def __init__(self, envs, length):
        self.envs, self.length, self.default_params = envs, length, envs.default_params
        self.observation_space, self.action_space = envs.observation_space, envs.action_space

    def reset(self, keys, params):
        obs, inner = self.envs.reset(keys, params)
        ended = jnp.full((self.length, len(keys)), jnp.nan, jnp.float32)
        return obs, {"inner": inner, "step": 0, "score": jnp.zeros(len(keys)), "ended": ended}

    def step(self, keys, state, actions, params):
        obs, inner, reward, done, info = self.envs.step(keys, state["inner"], actions, params)
        score, row = state["score"] + reward, state["step"] % self.length
        state = {
            "inner": inner,
            "step": state["step"] + 1,
            "score": jnp.where(done, 0, score),
            "ended": state["ended"].at[row].set(jnp.where(done, score, jnp.nan)),
        }
        return obs, state, reward, done, info
