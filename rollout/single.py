"""Steps Gymnasium environments of one agent. This loop is the hottest in a worker."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from policies.spec import MASK_KEY, World
from rollout.masks import find_mask
from rollout.pool import Pool
from rollout.ticks import Seen, Tick, blame, finite_rewards, numbers_in


class SingleAgentEnvs:
    def __init__(self, pool: Pool, world: World) -> None:
        self.pool = pool
        ((self.group, self.spec),) = world.groups.items()
        self.anything = np.ones(sum(self.spec.branches), dtype=bool)
        self.ended = [True] * len(pool.envs)

    def reset(self, seeds: Sequence[int]) -> Tick:
        starts = [self.pool.begin(index, self._start, seed) for index, seed in enumerate(seeds)]
        return self._tick(starts, [], {})

    def step(self, actions: Mapping[str, list[Any]]) -> Tick:
        spec, watchdog = self.spec, self.pool.watchdog
        results: list[tuple[Any, ...]] = []
        broken, infos = [], {}
        for env, action, over in zip(self.pool.envs, actions[self.group], self.ended, strict=True):
            watchdog.beats += 1
            try:
                if over:
                    results.append(self._start(env, None))
                    continue
                obs, reward, terminated, truncated, info = env.step(action)
                done, mask = terminated or truncated, self.anything
                if done:
                    infos[len(results)] = numbers_in(info) if info else {}
                elif spec.mask or (info and MASK_KEY in info):
                    mask = find_mask(spec, env, obs, info)
                results.append((obs, mask, reward, terminated, done))
            except Exception as error:
                broken.append(len(results))
                results.append(self.pool.replace(len(results), self._start, error))
        return self._tick(results, broken, infos)

    def _start(self, env: Any, seed: int | None) -> tuple[Any, ...]:
        obs, info = env.reset(seed=seed)
        return obs, find_mask(self.spec, env, obs, info), 0.0, False, False

    def _tick(self, results: list[tuple[Any, ...]], broken: list[int], infos: Any) -> Tick:
        observations, masks, rewards, terminations, ended = zip(*results, strict=True)
        spec, first = self.spec, np.array(self.ended, dtype=bool)
        if broken:
            first[broken] = True
        self.ended = list(ended)
        live, finished = ~np.array(ended, dtype=bool), np.array(terminations, dtype=bool)
        with blame(self.pool.name, spec.agents):
            mask = spec.encode_masks(masks) if spec.mask else None
            seen = Seen(
                spec.encode(observations), mask, first, live, finite_rewards(rewards), finished
            )
        return Tick({self.group: seen}, {}, live, finished, broken, infos)
