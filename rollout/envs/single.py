"""Steps Gymnasium environments of one agent. This loop is the hottest in a worker."""

from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from policies.errors import RunError
from policies.parts import BadValue, Part, snapshot
from policies.spec import MASK_KEY, EnvSpec
from rollout.envs import entries
from rollout.envs.base import FAILURES, Actions, GroupStep, TimeStep, blamed
from rollout.envs.masks import NO_FINAL_MASK, final_mask, find_mask
from rollout.envs.pool import Pool
from rollout.envs.returned import (
    call_reset,
    final_obs_in,
    finite_rewards,
    numbers_in,
    read_flag,
    read_info,
    read_reward,
    reset_values,
    step_values,
)


class SingleAgentEnvs:
    def __init__(self, pool: Pool, env_spec: EnvSpec, info: Sequence[Part] = ()) -> None:
        self.pool, self.env_spec, self.info = pool, env_spec, info
        ((self.group, self.spec),) = env_spec.groups.items()
        self.all_legal = np.ones(sum(self.spec.branches), dtype=bool)
        self.restarting: list[bool] = []
        self._observations: list[Any] = []

    def reset(self, seeds: Sequence[int]) -> TimeStep:
        self.spec = self.env_spec.afresh().groups[self.group]
        rows = _Rows(len(seeds), self.all_legal)
        for index, seed in enumerate(seeds):
            rows.begin(index, *self.pool.begin(index, self._start, seed))
        return self._time_step(rows)

    def step(self, actions: Actions) -> TimeStep:
        spec, watchdog, array_type = self.spec, self.pool.watchdog, np.ndarray
        masked, chosen = bool(spec.mask), spec.decode(*actions[self.group][:2])
        rows = _Rows(len(self.restarting), self.all_legal)
        observations, rewards, kept = rows.observations, rows.rewards, self.info
        for index, env, action, restarts in zip(count(), self.pool.envs, chosen, self.restarting):
            watchdog.beats += 1
            try:
                if restarts:
                    self._restart(rows, index)
                    continue
                # The usual types are tested in line, as a call for each value is measurably slower.
                returned = env.step(action)
                if type(returned) is not tuple or len(returned) != 5:
                    returned = step_values(returned)
                obs, reward, terminated, truncated, info = returned
                observations[index] = obs = obs.copy() if type(obs) is array_type else snapshot(obs)
                rewards[index] = reward if type(reward) is float else read_reward(reward)
                if type(info) is not dict:
                    info = read_info(info)
                if kept:
                    rows.entries[index] = entries.picked(kept, info)
                if terminated is not False or truncated is not False:
                    terminated = read_flag("terminated", terminated)
                    if read_flag("truncated", truncated) or terminated:
                        if not terminated and (masked or info):
                            self._truncate(rows, index, env, info)
                        rows.end(index, terminated, numbers_in(info) if info else {})
                        continue
                if masked or (info and MASK_KEY in info):
                    rows.masks[index] = find_mask(spec, env, obs, info)
            except FAILURES as error:
                rows.broken.append(index)
                rows.begin(index, *self.pool.replace(index, self._start, error))
        return self._time_step(rows)

    def _restart(self, rows: "_Rows", index: int) -> None:
        if self.pool.restarts:
            rows.begin(index, *self.pool.restart(index, self._start))
        else:
            rows.observations[index], rows.ended[index] = self._observations[index], True

    def _truncate(self, rows: "_Rows", index: int, env: Any, info: Any) -> None:
        """An environment that has reset itself, as gymnax's does, has its last state in `info`."""
        if (final := final_obs_in(info)) is not None:
            rows.observations[index] = snapshot(final)
        if not self.spec.mask:
            return
        find = partial(find_mask, self.spec, env, rows.observations[index], info)
        if (mask := final_mask(self.spec, find)) is not None:
            rows.masks[index] = mask
        elif self.pool.needs_final_masks:
            raise BadValue(index, NO_FINAL_MASK)
        else:
            rows.unmasked.append(index)

    def _start(self, env: Any, seed: int | None) -> tuple[Any, Any]:
        """The first observation of an episode, and its mask."""
        obs, info = reset_values(call_reset(env, seed))
        return snapshot(obs), find_mask(self.spec, env, obs, read_info(info))

    def _time_step(self, rows: "_Rows") -> TimeStep:
        spec, live = self.spec, ~rows.ended
        self.restarting, self._observations = rows.ended.tolist(), rows.observations
        try:
            mask = spec.encode_masks(rows.masks) if spec.mask else None
            obs, rewards = spec.encode(rows.observations), finite_rewards(rows.rewards)
            info = entries.encoded(self.info, rows.entries) if self.info else None
        except BadValue as error:
            raise RunError(blamed(self.pool.name, spec.agents, error)) from None
        group_step = GroupStep(
            obs,
            mask,
            rows.first,
            live,
            rewards,
            rows.terminated,
            given=rows.observations,
            info=info,
        )
        if rows.unmasked:
            group_step = group_step._replace(unmasked=np.isin(range(len(live)), rows.unmasked))
        groups = {self.group: group_step}
        return TimeStep(groups, {}, live, rows.terminated, rows.broken, rows.infos)


class _Rows:
    """One step of `envs` environments. The flags start as those of an episode that goes on."""

    def __init__(self, envs: int, all_legal: np.ndarray) -> None:
        self.observations: list[Any] = [None] * envs
        self.masks, self.rewards = [all_legal] * envs, [0.0] * envs
        self.entries: list[dict[str, Any]] = [{}] * envs
        self.first, self.ended = np.zeros(envs, bool), np.zeros(envs, bool)
        self.terminated = np.zeros(envs, bool)
        self.broken: list[int] = []
        self.unmasked: list[int] = []
        self.infos: dict[int, dict[str, float]] = {}

    def begin(self, index: int, obs: Any, mask: Any) -> None:
        self.observations[index], self.masks[index] = obs, mask
        self.rewards[index], self.first[index] = 0.0, True

    def end(self, index: int, terminated: bool, info: dict[str, float]) -> None:
        self.ended[index], self.terminated[index], self.infos[index] = True, terminated, info
