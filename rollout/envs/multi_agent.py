"""Steps environments of several agents, and lays their steps out by group."""

from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from policies.errors import RunError
from policies.parts import BadValue, Part, all_true
from policies.spec import EnvSpec, Spec
from rollout.envs import entries
from rollout.envs.base import FAILURES, Actions, GroupStep, TimeStep, blamed
from rollout.envs.columns import Columns, Newcomers
from rollout.envs.masks import NO_FINAL_MASK
from rollout.envs.pettingzoo import GAMES, Game, GameStep
from rollout.envs.pool import Pool
from rollout.envs.returned import finite_rewards

# Each column's step and agent.
Cells = list[tuple[GameStep, Any]]


class MultiAgentEnvs:
    """A team's agents must stay `in_one_lane`."""

    def __init__(
        self, pool: Pool, env_spec: EnvSpec, info: Sequence[Part] = (), in_one_lane: bool = False
    ) -> None:
        self.pool, self.name, self.env_spec, self.info = pool, pool.name, env_spec, info
        self._in_one_lane, self._newcomers = in_one_lane, Newcomers(env_spec)
        self.columns = Columns(env_spec, 0, in_one_lane)
        self.games: list[Game] = []
        self._steps: list[GameStep] = []
        self._groups: dict[str, GroupStep] = {}

    def reset(self, seeds: Sequence[int]) -> TimeStep:
        self.env_spec = self.env_spec.afresh()
        if len(seeds) != self.columns.envs:
            self.columns = Columns(self.env_spec, len(seeds), self._in_one_lane)
        starts = [self.pool.begin(index, self._start, seed) for index, seed in enumerate(seeds)]
        return self._time_step(starts, [])

    def step(self, actions: Actions) -> TimeStep:
        chosen: list[dict[Any, Any]] = [{} for _ in self.games]
        for group, spec in self.env_spec.groups.items():
            decoded, holders = spec.decode(*actions[group][:2]), self.columns.holders[group]
            for column in self._groups[group].live.nonzero()[0].tolist():
                chosen[self.columns.env_of(group, column)][holders[column]] = decoded[column]
        results, broken = [], []
        for env, (game, last) in enumerate(zip(self.games, self._steps, strict=True)):
            self.pool.watchdog.beats += 1
            try:
                if not last.is_over:
                    results.append((game, game.step(chosen[env])))
                elif self.pool.restarts:
                    results.append(self.pool.restart(env, self._start))
                else:
                    results.append((game, GameStep({}, {}, (), state=last.state, is_over=True)))
            except FAILURES as error:
                broken.append(env)
                results.append(self.pool.replace(env, self._start, error))
        return self._time_step(results, broken)

    def _start(self, env: Any, seed: int | None) -> tuple[Game, GameStep]:
        game = GAMES[self.env_spec.kind](env, self.env_spec, self.info, self._newcomers)
        if (game_step := game.reset(seed)).is_over:
            raise RunError(f"{self.name} has no agent to act after reset().")
        return game, game_step

    def _time_step(self, results: list[tuple[Game, GameStep]], broken: list[int]) -> TimeStep:
        self.games, self._steps = map(list, zip(*results, strict=True))
        steps, columns, groups = self._steps, self.columns, {}
        for env, (game, step) in enumerate(results if self.env_spec.pooled else ()):
            columns.assign(env, game.concerned(step))
        agents: Sequence[Any] = ()
        try:
            for group, spec in self.env_spec.groups.items():
                agents = columns.holders[group]
                by_column = [step for step in steps for _ in spec.agents] * columns.lanes
                cells = list(zip(by_column, agents, strict=True))
                groups[group] = self._group_step(group, spec, cells)
            agents, states = (None,), [step.state for step in steps]
            state = {part.name: part.encode(states) for part in self.env_spec.state}
        except BadValue as error:
            raise RunError(blamed(self.name, agents, error)) from None
        self._groups = groups
        live = np.array([not step.is_over for step in steps])
        terminated = np.array([step.is_terminated for step in steps])
        infos = {env: step.info or {} for env, step in enumerate(steps) if step.is_over}
        return TimeStep(groups, state, live, terminated, broken, infos, lanes=columns.lanes)

    def _group_step(self, group: str, spec: Spec, cells: Cells) -> GroupStep:
        def among(agents: Callable[[GameStep], Collection[Any]]) -> np.ndarray:
            return np.array([agent in agents(step) for step, agent in cells])

        def if_any(field: str) -> np.ndarray | None:
            agents = attrgetter(field)
            return among(agents) if any(map(agents, self._steps)) else None

        seen, terminated = among(attrgetter("obs")), among(attrgetter("terminated"))
        waiting, unobserved = if_any("waiting"), if_any("unobserved")
        present = seen | terminated if unobserved is None else seen | terminated | unobserved
        obs = _observations(spec, cells, seen)
        mask, unmasked = self._masks(spec, cells) if spec.mask else (None, None)
        if not all_true(seen):  # those that are in play keep their latest observation
            kept = np.flatnonzero((present if waiting is None else present | waiting) & ~seen)
            for name, part in obs.items() if len(kept) else ():
                part[kept] = self._groups[group].obs[name][kept]
            if len(kept) and mask is not None:
                mask[kept] = np.asarray(self._groups[group].mask)[kept]
        told = [step.entries.get(agent, {}) for step, agent in cells] if self.info else []
        return GroupStep(
            obs=obs,
            mask=mask,
            first=among(attrgetter("first")),
            live=among(attrgetter("live")),
            reward=finite_rewards([step.rewards.get(agent, 0.0) for step, agent in cells]),
            terminated=terminated,
            present=None if all_true(present) else present,
            waiting=waiting,
            given=[step.obs.get(agent) for step, agent in cells],
            unobserved=unobserved,
            unmasked=unmasked,
            info=entries.encoded(self.info, told) if told else None,
        )

    def _masks(self, spec: Spec, cells: Cells) -> tuple[Any, np.ndarray | None]:
        """The masks, and the rows of truncated agents that have none."""
        all_legal = np.ones(sum(spec.branches), dtype=bool)
        masks, unmasked = [step.masks.get(agent, all_legal) for step, agent in cells], None
        for row, (step, agent) in enumerate(cells):
            if masks[row] is None and agent not in step.live:
                if self.pool.needs_final_masks:
                    raise BadValue(row, NO_FINAL_MASK)
                unmasked = np.zeros(len(cells), bool) if unmasked is None else unmasked
                masks[row], unmasked[row] = all_legal, True
        return spec.encode_masks(masks), unmasked


def _observations(spec: Spec, cells: Cells, seen: np.ndarray) -> dict[str, np.ndarray]:
    """Zeros stand for an agent that is not there."""
    if all_true(seen):
        names = None if spec.pooled else [agent for _, agent in cells]
        return spec.encode([step.obs[agent] for step, agent in cells], names)
    obs = {p.name: np.zeros((len(cells), *p.stored_shape), p.dtype) for p in spec.parts}
    if rows := np.flatnonzero(seen).tolist():
        try:
            found = _observations(spec, [cells[row] for row in rows], seen[rows])
        except BadValue as error:
            raise BadValue(rows[error.index], str(error)) from None
        for name, part in found.items():
            obs[name][rows] = part
    return obs
