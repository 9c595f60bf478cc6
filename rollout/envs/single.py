"""Steps Gymnasium environments of one agent. This loop is the hottest in a worker."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from policies.spec import MASK_KEY, EnvSpec, snapshot
from rollout.envs.base import FAILURES, GroupStep, TimeStep, blame
from rollout.envs.masks import final_mask, find_mask
from rollout.envs.pool import Pool
from rollout.envs.returned import (
    call_reset,
    finite_rewards,
    numbers_in,
    read_flag,
    read_info,
    read_reward,
    reset_values,
    step_values,
)


class SingleAgentEnvs:
    def __init__(self, pool: Pool, env_spec: EnvSpec) -> None:
        self.pool = pool
        ((self.group, self.spec),) = env_spec.groups.items()
        self.anything = np.ones(sum(self.spec.branches), dtype=bool)
        self.ended: list[bool] = []

    def reset(self, seeds: Sequence[int]) -> TimeStep:
        starts = [self.pool.begin(index, self._start, seed) for index, seed in enumerate(seeds)]
        self.ended = [True] * len(starts)
        return self._time_step(starts, [], {})

    def step(self, actions: Mapping[str, list[Any]]) -> TimeStep:
        spec, watchdog, array_type = self.spec, self.pool.watchdog, np.ndarray
        results: list[tuple[Any, ...]] = []
        broken, infos = [], {}
        for env, action, over in zip(self.pool.envs, actions[self.group], self.ended, strict=False):
            watchdog.beats += 1
            try:
                if over:
                    results.append(self._start(env, None))
                    continue
                # The usual types are tested in line, as a call for each value would be felt.
                returned = env.step(action)
                if type(returned) is not tuple or len(returned) != 5:
                    returned = step_values(returned)
                obs, reward, terminated, truncated, info = returned
                obs = obs.copy() if type(obs) is array_type else snapshot(obs)
                if type(reward) is not float:
                    reward = read_reward(reward)
                if terminated is not False:
                    terminated = read_flag("terminated", terminated)
                if truncated is not False:
                    truncated = read_flag("truncated", truncated)
                if type(info) is not dict:
                    info = read_info(info)
                done, mask = terminated or truncated, self.anything
                if done:
                    infos[len(results)] = numbers_in(info) if info else {}
                    if spec.mask and not terminated:
                        mask = final_mask(spec, partial(find_mask, spec, env, obs, info))
                elif spec.mask or (info and MASK_KEY in info):
                    mask = find_mask(spec, env, obs, info)
                results.append((obs, mask, reward, terminated, done))
            except FAILURES as error:
                broken.append(len(results))
                results.append(self.pool.replace(len(results), self._start, error))
        return self._time_step(results, broken, infos)

    def _start(self, env: Any, seed: int | None) -> tuple[Any, ...]:
        obs, info = reset_values(call_reset(env, seed))
        return snapshot(obs), find_mask(self.spec, env, obs, read_info(info)), 0.0, False, False

    def _time_step(self, results: list[tuple[Any, ...]], broken: list[int], infos: Any) -> TimeStep:
        observations, masks, rewards, terminations, ended = zip(*results, strict=True)
        spec, first = self.spec, np.array(self.ended, dtype=bool)
        if broken:
            first[broken] = True
        self.ended = list(ended)
        live, finished = ~np.array(ended, dtype=bool), np.array(terminations, dtype=bool)
        with blame(self.pool.name, spec.agents):
            mask = spec.encode_masks(masks) if spec.mask else None
            seen = GroupStep(
                spec.encode(observations), mask, first, live, finite_rewards(rewards), finished
            )
        return TimeStep({self.group: seen}, {}, live, finished, broken, infos)
