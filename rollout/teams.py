"""Steps environments of several agents, and lays their moments out by group."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from policies.errors import RunError
from policies.spec import BadValue, Spec, World
from rollout.games import GAMES, Moment
from rollout.ticks import Seen, Tick, blame, crashed, finite_rewards


class TeamEnvs:
    def __init__(self, name: str, world: World, envs: Sequence[Any]) -> None:
        self.name, self.world = name, world
        self.games = [GAMES[world.kind](env, world) for env in envs]
        self.places = {
            agent: (group, len(spec.agents), index)
            for group, spec in world.groups.items()
            for index, agent in enumerate(spec.agents)
        }
        self.live: list[Any] = []
        self.seeds: list[int | None] = []

    def reset(self, seeds: Sequence[int]) -> Tick:
        self.live, self.seeds = [()] * len(self.games), list(seeds)
        return self.step({})

    def step(self, actions: Mapping[str, list[Any]]) -> Tick:
        moments, states, terminated = [], [], []
        try:
            for env, (game, live) in enumerate(zip(self.games, self.live, strict=True)):
                if live:
                    own = {
                        agent: actions[group][env * count + index]
                        for agent, (group, count, index) in self.places.items()
                        if agent in live
                    }
                    moment = game.step(own)
                elif not (moment := game.reset(self.seeds.pop(0) if self.seeds else None)).live:
                    raise RunError(f"{self.name} has no agent to act after reset().")
                moments.append(moment)
                terminated.append(not moment.live and all(a in moment.terminated for a in live))
                if self.world.state:
                    states.append(game.env.state())
        except Exception as error:
            raise crashed(self.name, error) from error
        self.live = [moment.live for moment in moments]
        groups = {}
        for group, spec in self.world.groups.items():
            with blame(self.name, spec.agents):
                groups[group] = self._seen(spec, moments)
        with blame(self.name, (None,)):
            state = {part.name: part.encode(states) for part in self.world.state}
        return Tick(groups, state, np.array(list(map(bool, self.live))), np.array(terminated))

    def _seen(self, spec: Spec, moments: list[Moment]) -> Seen:
        cells = [(moment, agent) for moment in moments for agent in spec.agents]
        present = np.array([moment.obs.get(agent) is not None for moment, agent in cells])
        live = np.array([agent in moment.live for moment, agent in cells])
        mask = None
        if spec.mask:
            anything = np.ones(sum(spec.branches), dtype=bool)
            mask = spec.encode_masks(
                [m.masks.get(a) if a in m.live else anything for m, a in cells]
            )
        return Seen(
            obs=_observations(spec, cells, present),
            mask=mask,
            first=np.array([agent in moment.first for moment, agent in cells]),
            live=live,
            reward=finite_rewards([moment.rewards.get(agent, 0.0) for moment, agent in cells]),
            terminated=np.array([agent in moment.terminated for moment, agent in cells]),
            present=np.array([a in m.obs for m, a in cells])
            if self.world.kind == "turns"
            else None,
        )


def _observations(
    spec: Spec, cells: list[tuple[Moment, Any]], present: np.ndarray
) -> dict[str, np.ndarray]:
    """Zeros stand for an agent that is not there."""
    if present.all():
        return spec.encode([moment.obs[agent] for moment, agent in cells])
    obs = {p.name: np.zeros((len(cells), *p.stored_shape), p.dtype) for p in spec.parts}
    if rows := np.flatnonzero(present).tolist():
        try:
            found = spec.encode([cells[row][0].obs[cells[row][1]] for row in rows])
        except BadValue as error:
            raise BadValue(rows[error.index], str(error)) from None
        for name, part in found.items():
            obs[name][rows] = part
    return obs
