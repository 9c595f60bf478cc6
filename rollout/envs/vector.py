"""Steps a native vector environment, whose next-step autoreset is exactly our layout of rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import utils

from policies.errors import RunError
from policies.parts import BadValue, snapshot
from policies.spec import EnvSpec
from rollout.envs.base import FAILURES, GroupStep, TimeStep, blamed
from rollout.envs.pool import Pool
from rollout.envs.returned import (
    finite_rewards,
    numbers_in,
    read_flags,
    read_info,
    reset_values,
    step_values,
)


class VectorEnvs:
    """The pool holds one vector environment. If that raises, all its episodes are dropped."""

    def __init__(self, pool: Pool, env_spec: EnvSpec) -> None:
        self.pool = pool
        self.ended: np.ndarray
        ((self.group, self.spec),) = env_spec.groups.items()

    def reset(self, seeds: Sequence[int]) -> TimeStep:
        return self._opening(self.pool.begin(0, _start, seeds[0]), broken=False)

    def step(self, actions: Mapping[str, list[Any]]) -> TimeStep:
        (env,), chosen = self.pool.envs, actions[self.group]
        space = env.single_action_space
        if not isinstance(self.spec.nesting, int):  # a Dict or a Tuple
            empty: Any = utils.create_empty_array(space, len(chosen))
            batch = utils.concatenate(space, chosen, empty)
        else:
            batch = np.array(chosen, dtype=space.dtype)
        self.pool.watchdog.beats += 1
        try:
            obs, rewards, terminated, truncated, info = step_values(env.step(batch))
            terminated = _flags("terminated", terminated, len(chosen))
            truncated, info = _flags("truncated", truncated, len(chosen)), read_info(info)
            if np.shape(rewards := snapshot(rewards))[:1] != (len(chosen),):
                raise BadValue(0, f"the rewards are not one for each of {len(chosen)} environments")
        except FAILURES as error:
            return self._opening(self.pool.replace(0, _start, error), broken=True)
        first, self.ended = self.ended, terminated | truncated
        time_step = self._time_step(obs, first, rewards, terminated)
        if info and self.ended.any():
            time_step = time_step._replace(
                infos={i: _info_of(info, i) for i in self.ended.nonzero()[0]}
            )
        return time_step

    def _opening(self, obs: Any, broken: bool) -> TimeStep:
        count = self.pool.envs[0].num_envs
        self.ended = np.zeros(count, dtype=bool)
        time_step = self._time_step(obs, ~self.ended, np.zeros(count), self.ended)
        return time_step._replace(broken=range(count) if broken else ())

    def _time_step(
        self, obs: Any, first: np.ndarray, rewards: Any, terminated: np.ndarray
    ) -> TimeStep:
        if not isinstance(obs, np.ndarray):
            obs = list(utils.iterate(self.pool.envs[0].observation_space, snapshot(obs)))
        live = ~self.ended
        try:
            parts, rewards = self.spec.encode(obs), finite_rewards(rewards)
        except BadValue as error:
            raise RunError(blamed(self.pool.name, self.spec.agents, error)) from None
        group_step = GroupStep(parts, None, first, live, rewards, terminated)
        return TimeStep({self.group: group_step}, {}, live, terminated)


def _start(env: Any, seed: int) -> Any:
    seed %= 2**30  # ALE counts on from it, in 32 signed bits
    return reset_values(env.reset(seed=seed))[0]


def _flags(name: str, flags: Any, count: int) -> np.ndarray:
    if isinstance(flags, np.ndarray) and flags.dtype == bool and flags.shape == (count,):
        return flags.copy()
    return np.array(read_flags(name, flags, count))


def _info_of(info: Mapping[str, Any], index: int) -> dict[str, float]:
    """Gymnasium has an array for each key, and under `_key` which environments gave it."""
    given = {
        key: values[index]
        for key, values in info.items()
        if isinstance(values, np.ndarray) and not key.startswith("_") and key != "env_id"
        if f"_{key}" not in info or info[f"_{key}"][index]
    }
    return numbers_in(given)
