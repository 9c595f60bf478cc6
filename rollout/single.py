"""Steps Gymnasium environments of one agent. This loop is the hottest in a worker."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from policies.spec import MASK_KEY, World
from rollout.masks import find_mask
from rollout.ticks import Seen, Tick, blame, crashed, finite_rewards


class SingleAgentEnvs:
    def __init__(self, name: str, world: World, envs: Sequence[Any]) -> None:
        self.name, self.envs = name, envs
        ((self.group, self.spec),) = world.groups.items()
        self.anything = np.ones(sum(self.spec.branches), dtype=bool)
        self.ended = [True] * len(envs)
        self.seeds: list[int | None] = []

    def reset(self, seeds: Sequence[int]) -> Tick:
        self.ended, self.seeds = [True] * len(self.envs), list(seeds)
        return self.step({self.group: [None] * len(self.envs)})

    def step(self, actions: Mapping[str, list[Any]]) -> Tick:
        spec, masked = self.spec, self.spec.mask is not None
        observations, masks, rewards, terminations, ended = [], [], [], [], []
        try:
            for env, action, over in zip(self.envs, actions[self.group], self.ended, strict=True):
                if over:
                    obs, info = env.reset(seed=self.seeds.pop(0) if self.seeds else None)
                    reward, terminated, done = 0.0, False, False
                else:
                    obs, reward, terminated, truncated, info = env.step(action)
                    done = terminated or truncated
                if masked:
                    masks.append(self.anything if done else find_mask(spec, env, obs, info))
                elif info and MASK_KEY in info:
                    find_mask(spec, env, obs, info)  # refuses one that reset() did not give
                observations.append(obs)
                rewards.append(reward)
                terminations.append(terminated)
                ended.append(done)
        except Exception as error:
            raise crashed(self.name, error) from error
        first = np.array(self.ended, dtype=bool)
        self.ended = ended
        live, finished = ~np.array(ended, dtype=bool), np.array(terminations, dtype=bool)
        with blame(self.name, spec.agents):
            mask = spec.encode_masks(masks) if masked else None
            seen = Seen(
                spec.encode(observations), mask, first, live, finite_rewards(rewards), finished
            )
        return Tick({self.group: seen}, {}, live, finished)
