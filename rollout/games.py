"""One environment of several agents, in any of the three protocols, as a series of moments."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from policies.errors import RunError
from policies.spec import MASK_KEY, World
from rollout.masks import find_mask, split_team_mask


class Moment(NamedTuple):
    """By agent. `obs` covers those with a new observation, and `masks` the `live` among them.

    `rewards` and `terminated` are for each agent's latest action. With nobody live it is over.
    """

    obs: Mapping[Any, Any]
    masks: Mapping[Any, Any]
    live: Collection[Any]
    first: Collection[Any]
    rewards: Mapping[Any, Any]
    terminated: Collection[Any]
    infos: Collection[Any] = ()


class Game:
    def __init__(self, env: Any, world: World) -> None:
        self.env = env
        self.specs = {agent: spec for spec in world.groups.values() for agent in spec.agents}

    def reset(self, seed: int | None) -> Moment:
        raise NotImplementedError

    def step(self, actions: dict[Any, Any]) -> Moment:
        raise NotImplementedError

    def _masks(self, live: Collection[Any], obs: Mapping[Any, Any], infos: Any) -> dict[Any, Any]:
        if strangers := [agent for agent in live if agent not in self.specs]:
            raise RunError(f"Agent {strangers[0]!r} is not in `possible_agents`. List it there.")
        if blind := [agent for agent in live if agent not in obs]:
            raise RunError(f"Agent {blind[0]!r} must act, but was given no observation.")
        return {
            agent: find_mask(self.specs[agent], self.env, obs[agent], infos.get(agent) or {})
            for agent in live
        }


class TupleGame(Game):
    """Gymnasium, with a Tuple of spaces and a list of rewards. All agents end together."""

    def reset(self, seed: int | None) -> Moment:
        obs, info = self.env.reset(seed=seed)
        return self._moment(obs, info, over=False)._replace(first=self.specs)

    def step(self, actions: dict[Any, Any]) -> Moment:
        ordered = tuple(actions[agent] for agent in range(len(actions)))
        obs, rewards, terminated, truncated, info = self.env.step(ordered)
        if len(rewards) != len(ordered):
            raise RunError(f"The environment gave {len(rewards)} rewards to {len(ordered)} agents.")
        terminated, truncated = (
            all(flag) if hasattr(flag, "__len__") else flag for flag in (terminated, truncated)
        )
        moment = self._moment(obs, info, over=terminated or truncated)
        ended = self.specs if terminated else ()
        return moment._replace(rewards=dict(enumerate(rewards)), terminated=ended, infos=[info])

    def _moment(self, obs: Any, info: Mapping[str, Any], over: bool) -> Moment:
        masks = {}
        for agent, spec in () if over else self.specs.items():
            if spec.mask or MASK_KEY in info:
                mask = find_mask(spec, self.env, obs[agent], info)
                masks[agent] = split_team_mask(self.env, agent, mask, spec.mask)
        return Moment(dict(enumerate(obs)), masks, () if over else self.specs, (), {}, ())


class ParallelGame(Game):
    """PettingZoo's parallel protocol. Agents may join and leave."""

    def reset(self, seed: int | None) -> Moment:
        obs, infos = self.env.reset(seed=seed)
        live = set(self.env.agents)
        return Moment(obs, self._masks(live, obs, infos), live, live, {}, ())

    def step(self, actions: dict[Any, Any]) -> Moment:
        obs, rewards, terminations, truncations, infos = self.env.step(actions)
        live = {a for a in self.env.agents if not (terminations.get(a) or truncations.get(a))}
        # Only a truncation with a final observation can be bootstrapped from.
        cut = {a for a in obs if truncations.get(a) and not terminations.get(a)}
        terminated = actions.keys() - live - cut
        masks = self._masks(live, obs, infos)
        return Moment(obs, masks, live, live - actions.keys(), rewards, terminated, infos.values())


class TurnGame(Game):
    """PettingZoo's turn-based protocol. An agent hears of its rewards at its next turn."""

    def reset(self, seed: int | None) -> Moment:
        self.env.reset(seed=seed)
        self.playing: set[Any] = set()
        return self._next_turn()

    def step(self, actions: dict[Any, Any]) -> Moment:
        self.env.step(actions[self.env.agent_selection])
        return self._next_turn()

    def _next_turn(self) -> Moment:
        env, obs, rewards, ended, infos = self.env, {}, {}, set[Any](), []
        while env.agents:
            agent = env.agent_selection
            if agent in obs:
                raise RunError(f"Agent {agent!r} has ended, but step(None) did not remove it.")
            obs[agent], rewards[agent], terminated, truncated, info = env.last()
            if not (terminated or truncated):
                first = {agent} - self.playing
                self.playing.add(agent)
                masks = self._masks([agent], obs, {agent: info})
                return Moment(obs, masks, [agent], first, rewards, ended)
            if terminated:
                ended.add(agent)
            infos.append(info)
            self.playing.discard(agent)
            env.step(None)
        return Moment(obs, {}, (), (), rewards, ended, infos)


GAMES = {"tuple": TupleGame, "parallel": ParallelGame, "turns": TurnGame}
