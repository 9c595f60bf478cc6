"""One environment of several agents, in any of the three protocols, as a series of steps."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from policies.errors import RunError
from policies.parts import BadValue, snapshot
from policies.spec import MASK_KEY, EnvSpec
from rollout.envs.masks import final_mask, find_mask, split_team_mask
from rollout.envs.returned import (
    by_agent,
    call_reset,
    is_info_list,
    is_one_reward,
    numbers_in,
    read_flag,
    read_flags,
    read_info,
    read_reward,
    reset_values,
    shown,
    step_values,
)


class GameStep(NamedTuple):
    """By agent. `obs` covers those with a new observation, and `masks` the live or truncated.

    `rewards` and `terminated` are for each agent's latest action. With nobody live it is over, and
    `info` has the numbers in the last infos. Of the `terminated`, the `unobserved` were in fact
    truncated then, with no final observation. Nothing here is shared with the environment.
    """

    obs: Mapping[Any, Any]
    masks: Mapping[Any, Any]
    live: Collection[Any]
    first: Collection[Any]
    rewards: Mapping[Any, Any]
    terminated: Collection[Any]
    info: dict[str, float] | None = None
    unobserved: Collection[Any] = ()


class Game:
    def __init__(self, env: Any, env_spec: EnvSpec) -> None:
        self.env = env
        self.specs = {agent: spec for spec in env_spec.groups.values() for agent in spec.agents}

    def reset(self, seed: int | None) -> GameStep:
        raise NotImplementedError

    def step(self, actions: dict[Any, Any]) -> GameStep:
        raise NotImplementedError

    def _masks(
        self, live: Collection[Any], cut: Collection[Any], obs: Mapping[Any, Any], infos: Any
    ) -> dict[Any, Any]:
        """For the agents that must act, and those that were `cut` by a time limit."""
        masks = {}
        for agent in live:
            if agent not in self.specs:
                raise RunError(f"Agent {agent!r} is not in `possible_agents`. List it there.")
            if obs.get(agent) is None:
                raise RunError(f"Agent {agent!r} must act, but was given no observation.")
            masks[agent] = self._mask(agent, obs[agent], infos.get(agent))
        for agent in cut:
            if (spec := self.specs.get(agent)) and spec.mask:
                find = partial(self._mask, agent, obs[agent], infos.get(agent))
                masks[agent] = final_mask(spec, find)
        return masks

    def _mask(self, agent: Any, obs: Any, info: Any) -> Any:
        info = info if type(info) is dict else read_info(info)
        return find_mask(self.specs[agent], self.env, obs, info)


class TupleGame(Game):
    """Gymnasium, with a Tuple of spaces and a reward for each or for all. All end together."""

    def reset(self, seed: int | None) -> GameStep:
        obs, info = reset_values(call_reset(self.env, seed))
        obs = self._each("observations", obs)
        masks = self._masks(self.specs, (), obs, self._infos(info))
        return GameStep(obs, masks, self.specs, self.specs, {}, ())

    def step(self, actions: dict[Any, Any]) -> GameStep:
        count = len(self.specs)
        returned = self.env.step(tuple(actions[agent] for agent in range(count)))
        obs, rewards, terminated, truncated, info = step_values(returned)
        if is_one_reward(rewards := snapshot(rewards)):
            rewards = [rewards] * count
        obs, rewards = self._each("observations", obs), self._each("rewards", rewards)
        terminated = read_flags("terminated", terminated, count)
        truncated, infos = read_flags("truncated", truncated, count), self._infos(info)
        if not all(terminated[agent] or truncated[agent] for agent in range(count)):
            return GameStep(
                obs, self._masks(self.specs, (), obs, infos), self.specs, (), rewards, ()
            )
        ended = {agent for agent in range(count) if terminated[agent]}
        masks = self._masks((), self.specs.keys() - ended, obs, infos)
        numbers = numbers_in(*info) if is_info_list(info) else numbers_in(read_info(info))
        return GameStep(obs, masks, (), (), rewards, ended, numbers)

    def _each(self, name: str, values: Any) -> dict[int, Any]:
        values, count = snapshot(values), len(self.specs)
        try:
            if len(values) == count:
                return {agent: values[agent] for agent in range(count)}
        except (TypeError, LookupError):
            pass
        raise BadValue(0, f"the {name} are {shown(values)}, not one for each of {count} agents")

    def _infos(self, info: Any) -> Mapping[int, Any]:
        """There is one info for all agents, or a list of them."""
        self._joint = not is_info_list(info)
        return dict.fromkeys(self.specs, read_info(info)) if self._joint else dict(enumerate(info))

    def _mask(self, agent: Any, obs: Any, info: Any) -> Any:
        source = self.specs[agent].mask
        if not source and MASK_KEY not in read_info(info):
            return None
        mask = super()._mask(agent, obs, info)
        is_own = source == "info" and not self._joint
        return mask if is_own else split_team_mask(self.env, agent, mask, source)


class ParallelGame(Game):
    """PettingZoo's parallel protocol. Agents may join and leave."""

    def reset(self, seed: int | None) -> GameStep:
        obs, infos = reset_values(call_reset(self.env, seed))
        obs, live = snapshot(by_agent("observations", obs, self.specs)), set(self.env.agents)
        return GameStep(obs, self._masks(live, (), obs, read_info(infos)), live, live, {}, ())

    def step(self, actions: dict[Any, Any]) -> GameStep:
        acted = set(actions)  # the environment may empty the dict
        obs, rewards, terminations, truncations, infos = step_values(self.env.step(actions))
        obs, infos = snapshot(by_agent("observations", obs, self.specs)), read_info(infos)
        pairs = by_agent("rewards", rewards, self.specs).items()
        rewards = {agent: r if type(r) is float else read_reward(r) for agent, r in pairs}
        ended = self._flagged("terminations", terminations)
        cut = self._flagged("truncations", truncations) - ended
        live = set(self.env.agents) - ended - cut
        # Only a truncation with a final observation can be bootstrapped from.
        unobserved = {agent for agent in cut if obs.get(agent) is None} if cut else cut
        cut = cut - unobserved
        masks = self._masks(live, cut, obs, infos)
        game_step = GameStep(obs, masks, live, live - acted, rewards, acted - live - cut)
        if unobserved and not live:
            game_step = game_step._replace(unobserved=unobserved & acted)
        if live or all(type(info) is dict and not info for info in infos.values()):
            return game_step
        by_agents = [info for info in infos.values() if isinstance(info, Mapping)]
        return game_step._replace(info=numbers_in(infos, *by_agents))

    def _flagged(self, name: str, flags: Any) -> set[Any]:
        """One flag, alone or under the key "__all__", speaks for the agents that have none."""
        if type(flags) is dict and flags.keys() == self.specs.keys():
            return {a for a, flag in flags.items() if flag is not False and read_flag(name, flag)}
        if not isinstance(flags, Mapping):
            return set(self.specs) if read_flag(name, flags) else set()
        pairs = by_agent(name, flags, self.specs).items()
        raised = {agent for agent, flag in pairs if flag is not False and read_flag(name, flag)}
        return raised | (self.specs.keys() - flags.keys()) if "__all__" in raised else raised


class TurnGame(Game):
    """PettingZoo's turn-based protocol. An agent hears of its rewards at its next turn."""

    def reset(self, seed: int | None) -> GameStep:
        call_reset(self.env, seed)
        self.playing: set[Any] = set()
        return self._next_turn()

    def step(self, actions: dict[Any, Any]) -> GameStep:
        self.env.step(actions[self.env.agent_selection])
        return self._next_turn()

    def _next_turn(self) -> GameStep:
        env, obs, rewards, ended, infos = self.env, {}, {}, set[Any](), []
        masks: dict[Any, Any] = {}
        while env.agents:
            agent = env.agent_selection
            if agent in obs:
                raise RunError(f"Agent {agent!r} has ended, but step(None) did not remove it.")
            observed, reward, terminated, truncated, info = env.last()
            obs[agent], rewards[agent] = snapshot(observed), read_reward(reward)
            terminated = read_flag("terminated", terminated)
            if not (terminated or read_flag("truncated", truncated)):
                first = {agent} - self.playing
                self.playing.add(agent)
                masks |= self._masks([agent], (), obs, {agent: info})
                return GameStep(obs, masks, [agent], first, rewards, ended)
            if terminated or observed is None:
                ended.add(agent)
            else:
                masks |= self._masks((), [agent], obs, {agent: info})
            infos.append(numbers_in(read_info(info)))
            self.playing.discard(agent)
            env.step(None)
        return GameStep(obs, masks, (), (), rewards, ended, numbers_in(*infos))


GAMES = {"tuple": TupleGame, "parallel": ParallelGame, "turns": TurnGame}
