"""One environment of several agents, in any of the three protocols, as a series of steps."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from policies.errors import RunError
from policies.parts import BadValue, Part, snapshot
from policies.spec import MASK_KEY, EnvSpec, Spec
from rollout.envs.columns import Newcomers
from rollout.envs.entries import picked, state_method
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

NOTHING: Mapping[Any, Any] = MappingProxyType({})
# An episode in which no agent has been asked for this many steps was meant to be over.
MOST_IDLE_STEPS = 100_000


class GameStep(NamedTuple):
    """By agent. Those that are `live` must choose now, and those `waiting` have chosen before.

    `obs` covers the live and those that end with a final observation, and `masks` the live and the
    truncated. The `unobserved` were truncated with no final observation. `entries` are those of
    each agent's info that are kept. If it `is_over`, `info` has the numbers in the last infos.
    Nothing here is shared with the environment.
    """

    obs: Mapping[Any, Any]
    masks: Mapping[Any, Any]
    live: Collection[Any]
    first: Collection[Any] = ()
    rewards: Mapping[Any, Any] = NOTHING
    terminated: Collection[Any] = ()
    waiting: Collection[Any] = ()
    unobserved: Collection[Any] = ()
    entries: Mapping[Any, Any] = NOTHING
    state: Any = None
    is_over: bool = False
    is_terminated: bool = False
    info: dict[str, float] | None = None


class Game:
    """One episode. `playing` has the agents that have begun and not ended."""

    def __init__(
        self, env: Any, env_spec: EnvSpec, info: Sequence[Part], newcomers: Newcomers
    ) -> None:
        self.env, self.env_spec, self.info = env, env_spec, info
        self._newcomers = newcomers if env_spec.pooled else None
        self._state = state_method(env) if env_spec.state else None
        self.groups = {
            agent: group
            for group, spec in env_spec.groups.items()
            for agent in (() if spec.pooled else spec.agents)
        }
        self.playing: set[Any] = set()

    def reset(self, seed: int | None) -> GameStep:
        raise NotImplementedError

    def step(self, actions: dict[Any, Any]) -> GameStep:
        raise NotImplementedError

    def concerned(self, step: GameStep) -> dict[Any, str]:
        """The groups of the pooled agents that need a column in this step. Others are forgotten.

        The reward of an agent that has ended needs one too, as it counts in the episode's return.
        """
        ended = *step.terminated, *step.unobserved
        self.groups = {agent: self.groups[agent] for agent in (*step.obs, *step.waiting, *ended)}
        paid = [agent for agent, reward in step.rewards.items() if reward and agent != "__all__"]
        return dict.fromkeys(paid, next(iter(self.env_spec.groups))) | self.groups

    def _spec(self, agent: Any) -> Spec:
        if agent not in self.groups:
            if not self._newcomers:
                raise RunError(
                    f"Agent {agent!r} is not in `possible_agents`. List it there, or leave "
                    "`possible_agents` out, so that agents may have any names."
                )
            self.groups[agent] = self._newcomers.group_of(self.env, agent)
        return self.env_spec.groups[self.groups[agent]]

    def _step(
        self,
        obs: Mapping[Any, Any],
        infos: Mapping[Any, Any],
        rewards: Mapping[Any, Any],
        live: set[Any],
        terminated: set[Any],
        truncated: set[Any],
        is_over: bool,
    ) -> GameStep:
        """From what the environment gave. `obs` has no None."""
        before = self.playing
        terminated, truncated = terminated & before, truncated & before
        # Only a truncation with a final observation can be bootstrapped from.
        unobserved = truncated - obs.keys()
        if not is_over:
            terminated, unobserved = terminated | unobserved, set()
        self.playing = (before - terminated - truncated) | live
        if len(obs) != len(live):
            obs = {a: x for a, x in obs.items() if a in live or a in terminated or a in truncated}
        masks = {}
        for agent in obs:
            find = partial(self._mask, agent, obs[agent], infos.get(agent))
            if agent in live:
                masks[agent] = find()
            elif agent in truncated and (spec := self._spec(agent)).mask:
                masks[agent] = final_mask(spec, find)
        entries = {
            agent: picked(self.info, read_info(infos.get(agent)), needed=agent in obs)
            for agent in (before if self.info else ())
        }
        return GameStep(
            obs=obs,
            masks=masks,
            live=live,
            first=live - before,
            rewards=rewards,
            terminated=terminated,
            waiting=self.playing - live,
            unobserved=unobserved,
            entries=entries,
            state=self._read_state(),
            is_over=is_over,
            is_terminated=is_over and not truncated,
        )

    def _read_state(self) -> Any:
        return snapshot(self._state()) if self._state else None

    def _mask(self, agent: Any, obs: Any, info: Any) -> Any:
        info = info if type(info) is dict else read_info(info)
        return find_mask(self._spec(agent), self.env, obs, info)


class TupleGame(Game):
    """Gymnasium, with a Tuple of spaces and a reward for each or for all. All end together."""

    def reset(self, seed: int | None) -> GameStep:
        obs, info = reset_values(call_reset(self.env, seed))
        obs, infos = self._each("observations", obs), self._infos(info)
        return self._step(obs, infos, {}, set(self.groups), set(), set(), False)

    def step(self, actions: dict[Any, Any]) -> GameStep:
        count, agents = len(self.groups), self.playing
        returned = self.env.step(tuple(actions[agent] for agent in range(count)))
        obs, rewards, terminated, truncated, info = step_values(returned)
        if is_one_reward(rewards := snapshot(rewards)):
            rewards = [rewards] * count
        given = self._each("observations", obs), self._infos(info), self._each("rewards", rewards)
        terminated = read_flags("terminated", terminated, count)
        truncated = read_flags("truncated", truncated, count)
        if not all(terminated[agent] or truncated[agent] for agent in agents):
            return self._step(*given, agents, set(), set(), False)
        ended = {agent for agent in agents if terminated[agent]}
        numbers = numbers_in(*info) if is_info_list(info) else numbers_in(read_info(info))
        return self._step(*given, set(), ended, agents - ended, True)._replace(info=numbers)

    def _each(self, name: str, values: Any) -> dict[int, Any]:
        values, count = snapshot(values), len(self.groups)
        try:
            if len(values) == count:
                return {agent: values[agent] for agent in range(count)}
        except (TypeError, LookupError):
            pass
        raise BadValue(0, f"the {name} are {shown(values)}, not one for each of {count} agents")

    def _infos(self, info: Any) -> Mapping[int, Any]:
        """There is one info for all agents, or a list of them."""
        self._joint = not is_info_list(info)
        return dict.fromkeys(self.groups, read_info(info)) if self._joint else dict(enumerate(info))

    def _mask(self, agent: Any, obs: Any, info: Any) -> Any:
        source = self._spec(agent).mask
        if not source and MASK_KEY not in read_info(info):
            return None
        mask = super()._mask(agent, obs, info)
        is_own = source == "info" and not self._joint
        return mask if is_own else split_team_mask(self.env, agent, mask, source)


class ParallelGame(Game):
    """PettingZoo's parallel protocol. An agent chooses if it is in `agents` and has an observation.
    Otherwise it waits, until a flag ends it.
    """

    _idle_steps = 0

    def reset(self, seed: int | None) -> GameStep:
        obs, infos = reset_values(call_reset(self.env, seed))
        obs, listed = self._observations(obs), set(self.env.agents)
        return self._step(obs, read_info(infos), {}, listed & obs.keys(), set(), set(), not listed)

    def step(self, actions: dict[Any, Any]) -> GameStep:
        chose = set(actions)  # the environment may empty the dict
        obs, rewards, terminations, truncations, infos = step_values(self.env.step(actions))
        obs, infos = self._observations(obs), read_info(infos)
        pairs = self._by_agent("rewards", rewards).items()
        rewards = {agent: r if type(r) is float else read_reward(r) for agent, r in pairs}
        ended = self._flagged("terminations", terminations)
        cut = self._flagged("truncations", truncations) - ended
        listed, rest = set(self.env.agents) - ended - cut, self.playing - ended - cut
        self._idle_steps = 0 if chose else self._idle_steps + 1
        if self._idle_steps > MOST_IDLE_STEPS:
            raise RunError(
                f"No agent has had a turn for {MOST_IDLE_STEPS:,} steps. One that is to act needs "
                "an observation, and an episode ends with `terminations` or `truncations`."
            )
        if listed or self._all_wait(rest, obs, terminations):
            return self._step(obs, infos, rewards, listed & obs.keys(), ended, cut, False)
        cut |= rest - chose if cut else set()  # those that were waiting end as the others do
        step = self._step(obs, infos, rewards, set(), ended | (rest - cut), cut, True)
        by_agents = [info for info in infos.values() if isinstance(info, Mapping)]
        return step._replace(info=numbers_in(infos, *by_agents))

    def _all_wait(self, rest: set[Any], obs: Mapping[Any, Any], terminations: Any) -> bool:
        """An empty `agents` ends the episode, unless the step shows that the `rest` only wait:
        they are missing from it, and either nobody has ended, or their own flags are false.
        """
        if not rest or not rest.isdisjoint(obs):
            return False
        is_flagged = isinstance(terminations, Mapping) and rest <= terminations.keys()
        return rest == self.playing or is_flagged

    def _by_agent(self, name: str, values: Any) -> Mapping[Any, Any]:
        is_any_name = self._newcomers and isinstance(values, Mapping)
        return by_agent(name, values, values if is_any_name else self.groups)

    def _observations(self, obs: Any) -> dict[Any, Any]:
        pairs = snapshot(self._by_agent("observations", obs)).items()
        return {agent: one for agent, one in pairs if one is not None}

    def _flagged(self, name: str, flags: Any) -> set[Any]:
        """One flag, alone or under the key "__all__", speaks for the agents that have none."""
        if not isinstance(flags, Mapping):
            return self.playing.union(self.env.agents) if read_flag(name, flags) else set()
        pairs = self._by_agent(name, flags).items()
        raised = {agent for agent, flag in pairs if flag is not False and read_flag(name, flag)}
        if "__all__" in raised:
            raised |= self.playing.union(self.env.agents) - flags.keys()
        return raised


class TurnGame(Game):
    """PettingZoo's turn-based protocol. An agent hears of its rewards at its next turn."""

    def reset(self, seed: int | None) -> GameStep:
        call_reset(self.env, seed)
        return self._next_turn()

    def step(self, actions: dict[Any, Any]) -> GameStep:
        self.env.step(actions[self.env.agent_selection])
        return self._next_turn()

    def _next_turn(self) -> GameStep:
        env, obs, rewards, infos = self.env, {}, {}, {}
        live, ended, cut = set[Any](), set[Any](), set[Any]()
        self._last_state = super()._read_state()  # before the agents that have ended are removed
        while env.agents:
            agent = env.agent_selection
            if agent in rewards:
                raise RunError(f"Agent {agent!r} has ended, but step(None) did not remove it.")
            observed, reward, terminated, truncated, info = env.last()
            rewards[agent] = read_reward(reward)
            if observed is not None:
                obs[agent] = snapshot(observed)
            terminated = read_flag("terminated", terminated)
            if not (terminated or read_flag("truncated", truncated)):
                if observed is None:
                    raise RunError(f"Agent {agent!r} must act, but was given no observation.")
                infos[agent], live = info, {agent}
                break
            infos[agent] = snapshot(read_info(info))
            (ended if terminated or observed is None else cut).add(agent)
            env.step(None)
        if live:
            return self._step(obs, infos, rewards, live, ended, cut, False)
        step = self._step(obs, infos, rewards, live, self.playing - cut, cut, True)
        return step._replace(info=numbers_in(*map(numbers_in, infos.values())))

    def _read_state(self) -> Any:
        return self._last_state


GAMES = {"tuple": TupleGame, "parallel": ParallelGame, "turns": TurnGame}
