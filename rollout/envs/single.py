"""Steps Gymnasium environments of one agent. This loop is the hottest in a worker."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from policies.errors import RunError
from policies.parts import FLOAT32, BadValue, Part, snapshot
from policies.spec import MASK_KEY, EnvSpec
from rollout.envs import entries
from rollout.envs.base import FAILURES, Actions, GroupStep, Stretch, TimeStep, blamed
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
    scenario_in,
    step_values,
)


class SingleAgentEnvs:
    def __init__(self, pool: Pool, env_spec: EnvSpec, info: Sequence[Part] = ()) -> None:
        self.pool, self.env_spec, self.info = pool, env_spec, info
        ((self.group, self.spec),) = env_spec.groups.items()
        self.all_legal = np.ones(sum(self.spec.branches), dtype=bool)
        self._last = _Rows(0, self.all_legal)
        self.steps_directly = not info
        self._scenarios: dict[int, dict[str, float]] = {}  # from each one's reset, by its `id`
        # The shape of an observation that is one vector. Such a one is kept as its bytes, which
        # are copied and joined several times quicker than arrays.
        part, *others = self.spec.parts
        self._shape = None if others or part.path or part.kind != "vector" else part.shape

    def reset(self, seeds: Sequence[int]) -> TimeStep:
        self.spec = self.env_spec.afresh().groups[self.group]
        rows = _Rows(len(seeds), self.all_legal)
        # Steps share these two, so nothing may write to them.
        self._none, self._all = np.zeros(len(seeds), bool), np.ones(len(seeds), bool)
        for index, seed in enumerate(seeds):
            rows.begin(index, *self.pool.begin(index, self._start, seed))
        return self._time_step(rows)

    def step(self, actions: Actions) -> TimeStep:
        return self._time_step(self._step_each(actions[self.group]))

    def step_into(self, action: tuple[Any, Any], stretch: Stretch, row: int) -> TimeStep | None:
        spec, rows = self.spec, self._step_each(action)
        if rows.broken:
            return self._time_step(rows)
        self._last, given = rows, self._joined(rows.observations)
        try:
            if type(given) is np.ndarray:
                stretch.obs[spec.parts[0].name][row + 1] = given.reshape(len(given), -1)
            else:
                for name, part in spec.encode(given).items():
                    stretch.obs[name][row + 1] = part
            if stretch.mask is not None:
                stretch.mask[row + 1] = spec.encode_masks(rows.masks)
            stretch.reward[row] = finite_rewards(rows.rewards)
        except BadValue as error:
            raise RunError(blamed(self.pool.name, spec.agents, error)) from None
        for index, info in rows.ended.items():
            ends = stretch.terminated if index in rows.terminated else stretch.truncated
            ends[row, index], stretch.infos[row, index] = True, info
        return None

    def go_on_from(self, time_step: TimeStep) -> None:
        """It knows which episodes have ended."""

    def _step_each(self, actions: tuple[Any, ...]) -> "_Rows":
        spec, watchdog, array_type, shape = self.spec, self.pool.watchdog, np.ndarray, self._shape
        masked, chosen = bool(spec.mask), spec.decode(actions[0], actions[1])
        rows, ended = _Rows(len(chosen), self.all_legal), self._last.ended
        observations, rewards, kept = rows.observations, rows.rewards, self.info
        for index, env, action in zip(count(), self.pool.envs, chosen):
            watchdog.beats += 1
            try:
                if index in ended:
                    self._restart(rows, index)
                    continue
                # The usual types are tested in line, as a call for each value is measurably slower.
                returned = env.step(action)
                if type(returned) is not tuple or len(returned) != 5:
                    returned = step_values(returned)
                obs, reward, terminated, truncated, info = returned
                if type(obs) is array_type and obs.dtype is FLOAT32 and obs.shape == shape:
                    observations[index] = obs.tobytes()
                else:
                    observations[index] = obs = snapshot(obs)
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
                        numbers = numbers_in(info) if info else {}
                        rows.end(index, terminated, self._scenarios.get(id(env), {}) | numbers)
                        continue
                if masked or (info and MASK_KEY in info):
                    rows.masks[index] = find_mask(spec, env, obs, info)
            except FAILURES as error:
                rows.broken.append(index)
                rows.begin(index, *self.pool.replace(index, self._start, error))
        return rows

    def _restart(self, rows: "_Rows", index: int) -> None:
        if self.pool.restarts:
            rows.begin(index, *self.pool.restart(index, self._start))
        else:
            rows.observations[index], rows.ended[index] = self._last.observations[index], {}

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
        self._scenarios[id(env)] = scenario_in(info := read_info(info))
        return self._kept(obs), find_mask(self.spec, env, obs, info)

    def _kept(self, obs: Any) -> Any:
        is_vector = type(obs) is np.ndarray and obs.dtype is FLOAT32 and obs.shape == self._shape
        return obs.tobytes() if is_vector else snapshot(obs)

    def _joined(self, kept: list[Any]) -> Any:
        """The observations, each as the environment gave it."""
        if self._shape is None:
            return kept
        if set(map(type, kept)) == {bytes}:
            return np.ndarray((len(kept), *self._shape), FLOAT32, bytearray().join(kept))
        return [self._joined([one])[0] if type(one) is bytes else one for one in kept]

    def _time_step(self, rows: "_Rows") -> TimeStep:
        spec, self._last = self.spec, rows
        live = ~self._flags(rows.ended) if rows.ended else self._all
        first, terminated = self._flags(rows.first), self._flags(rows.terminated)
        given = self._joined(rows.observations)
        try:
            mask = spec.encode_masks(rows.masks) if spec.mask else None
            obs, rewards = spec.encode(given), finite_rewards(rows.rewards)
            info = entries.encoded(self.info, rows.entries) if self.info else None
        except BadValue as error:
            raise RunError(blamed(self.pool.name, spec.agents, error)) from None
        group_step = GroupStep(obs, mask, first, live, rewards, terminated, None, given)
        if info or rows.unmasked:
            unmasked = self._flags(rows.unmasked) if rows.unmasked else None
            group_step = group_step._replace(info=info, unmasked=unmasked)
        return TimeStep({self.group: group_step}, {}, live, terminated, rows.broken, rows.ended)

    def _flags(self, indices: Collection[int]) -> np.ndarray:
        if not indices:
            return self._none
        flags = self._none.copy()
        for index in indices:
            flags[index] = True
        return flags


class _Rows:
    """One step of `envs` environments. The lists of indices are empty if all episodes go on."""

    def __init__(self, envs: int, all_legal: np.ndarray) -> None:
        self.observations: list[Any] = [None] * envs
        self.masks, self.rewards = [all_legal] * envs, [0.0] * envs
        self.entries: list[dict[str, Any]] = [{}] * envs
        self.first: list[int] = []
        self.terminated: set[int] = set()
        self.broken: list[int] = []
        self.unmasked: list[int] = []
        self.ended: dict[int, dict[str, float]] = {}  # with the numbers in their last info

    def begin(self, index: int, obs: Any, mask: Any) -> None:
        self.observations[index], self.masks[index], self.rewards[index] = obs, mask, 0.0
        self.first.append(index)

    def end(self, index: int, terminated: bool, info: dict[str, float]) -> None:
        self.ended[index] = info
        if terminated:
            self.terminated.add(index)
