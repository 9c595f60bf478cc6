"""Steps environments of several agents, and lays their steps out by group."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from policies.errors import RunError
from policies.parts import BadValue, all_true, snapshot
from policies.spec import EnvSpec, Spec
from rollout.envs.base import FAILURES, Actions, GroupStep, TimeStep, blamed
from rollout.envs.masks import NO_FINAL_MASK
from rollout.envs.pettingzoo import GAMES, Game, GameStep
from rollout.envs.pool import Pool
from rollout.envs.returned import finite_rewards


class MultiAgentEnvs:
    def __init__(self, pool: Pool, env_spec: EnvSpec) -> None:
        self.pool, self.name, self.env_spec = pool, pool.name, env_spec
        self.places = {
            agent: (group, len(spec.agents), index)
            for group, spec in env_spec.groups.items()
            for index, agent in enumerate(spec.agents)
        }
        self.games: list[Game] = []
        self.live: list[Any] = []

    def reset(self, seeds: Sequence[int]) -> TimeStep:
        self.env_spec = self.env_spec.afresh()
        starts = [self.pool.begin(index, self._start, seed) for index, seed in enumerate(seeds)]
        self.live = [()] * len(starts)
        return self._time_step(starts, [])

    def step(self, actions: Actions) -> TimeStep:
        decoded = {g: spec.decode(*actions[g][:2]) for g, spec in self.env_spec.groups.items()}
        results, broken = [], []
        for env, (game, live) in enumerate(zip(self.games, self.live, strict=True)):
            chosen = {
                agent: decoded[group][env * count + index]
                for agent, (group, count, index) in self.places.items()
                if agent in live
            }
            self.pool.watchdog.beats += 1
            try:
                results.append(
                    self._with_state(game, game.step(chosen))
                    if live
                    else self.pool.restart(env, self._start)
                )
            except FAILURES as error:
                broken.append(env)
                results.append(self.pool.replace(env, self._start, error))
        return self._time_step(results, broken)

    def _start(self, env: Any, seed: int | None) -> tuple[Game, GameStep, Any]:
        game = GAMES[self.env_spec.kind](env, self.env_spec)
        if not (game_step := game.reset(seed)).live:
            raise RunError(f"{self.name} has no agent to act after reset().")
        return self._with_state(game, game_step)

    def _with_state(self, game: Game, game_step: GameStep) -> tuple[Game, GameStep, Any]:
        return game, game_step, snapshot(game.env.state()) if self.env_spec.state else None

    def _time_step(self, results: list[tuple[Game, GameStep, Any]], broken: list[int]) -> TimeStep:
        self.games, game_steps, states = map(list, zip(*results, strict=True))
        terminated = [
            not game_step.live and all(agent in game_step.terminated for agent in acted)
            for game_step, acted in zip(game_steps, self.live, strict=True)
        ]
        self.live = [game_step.live for game_step in game_steps]
        groups, agents = {}, tuple[Any, ...]()
        try:
            for group, spec in self.env_spec.groups.items():
                agents = spec.agents
                groups[group] = self._group_step(spec, game_steps)
            agents = (None,)
            state = {part.name: part.encode(states) for part in self.env_spec.state}
        except BadValue as error:
            raise RunError(blamed(self.name, agents, error)) from None
        live = np.array(list(map(bool, self.live)))
        infos = {env: m.info or {} for env, m in enumerate(game_steps) if not m.live}
        return TimeStep(groups, state, live, np.array(terminated), broken, infos)

    def _group_step(self, spec: Spec, game_steps: list[GameStep]) -> GroupStep:
        cells = [(game_step, agent) for game_step in game_steps for agent in spec.agents]
        present = np.array([game_step.obs.get(agent) is not None for game_step, agent in cells])
        live = np.array([agent in game_step.live for game_step, agent in cells])
        mask, unmasked = self._masks(spec, cells) if spec.mask else (None, None)
        terminated, unobserved = np.array([a in m.terminated for m, a in cells]), None
        if any(game_step.unobserved for game_step in game_steps):
            unobserved = np.array([agent in game_step.unobserved for game_step, agent in cells])
            terminated &= ~unobserved
        return GroupStep(
            obs=_observations(spec, cells, present),
            mask=mask,
            first=np.array([agent in game_step.first for game_step, agent in cells]),
            live=live,
            reward=finite_rewards(
                [game_step.rewards.get(agent, 0.0) for game_step, agent in cells]
            ),
            terminated=terminated,
            present=np.array([a in m.obs for m, a in cells])
            if self.env_spec.kind == "turns"
            else None,
            given=[game_step.obs.get(agent) for game_step, agent in cells],
            unobserved=unobserved,
            unmasked=unmasked,
        )

    def _masks(
        self, spec: Spec, cells: list[tuple[GameStep, Any]]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The masks, and the rows of truncated agents that have none."""
        all_legal = np.ones(sum(spec.branches), dtype=bool)
        masks, unmasked = [m.masks.get(agent, all_legal) for m, agent in cells], None
        for row, (game_step, agent) in enumerate(cells):
            if masks[row] is None and agent not in game_step.live:
                if self.pool.needs_final_masks:
                    raise BadValue(row, NO_FINAL_MASK)
                unmasked = np.zeros(len(cells), bool) if unmasked is None else unmasked
                masks[row], unmasked[row] = all_legal, True
        return spec.encode_masks(masks), unmasked


def _observations(
    spec: Spec, cells: list[tuple[GameStep, Any]], present: np.ndarray
) -> dict[str, np.ndarray]:
    """Zeros stand for an agent that is not there."""
    if all_true(present):
        return spec.encode([m.obs[agent] for m, agent in cells], [agent for _, agent in cells])
    obs = {p.name: np.zeros((len(cells), *p.stored_shape), p.dtype) for p in spec.parts}
    if rows := np.flatnonzero(present).tolist():
        try:
            found = _observations(spec, [cells[row] for row in rows], present[rows])
        except BadValue as error:
            raise BadValue(rows[error.index], str(error)) from None
        for name, part in found.items():
            obs[name][rows] = part
    return obs
