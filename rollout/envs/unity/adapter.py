"""Lays a scene's messages out in columns. A scene never ends: each agent has its own episodes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from policies.errors import RunError, UsageError
from policies.parts import BadValue, Part, all_true
from policies.roles import Roles
from policies.spec import EnvSpec, Spec
from rollout.arrays import widened
from rollout.envs.base import FAILURES, OURS, Actions, GroupStep, TimeStep, blamed
from rollout.envs.pool import Pool
from rollout.envs.returned import finite_rewards
from rollout.envs.unity import behaviours
from rollout.envs.unity.roster import Agent, Roster
from rollout.envs.unity.scene import Message, UnityScene

# Agents, each with its AgentInfo and the reward to learn from.
Heard = list[tuple[Agent, Any, float]]


class _Brain(NamedTuple):
    group: str
    side: int


class SceneEnvs:
    """The scene in `pool`, whose copies are its agents, or if it `is_team` its agent groups.

    A step has those that ask again and those that end. The episodes that begin in the same message
    are its `restarted`. A team's copy is `paused` unless one of its members is heard of.

    In a game, `player_of(side)` says who plays an episode that begins on one of Unity's teams.
    After each step, `acted` counts our decisions, `born` has the agents that have begun, `ended`
    those that have ended with their last reward, and `statistics` what the scene has reported.
    """

    def __init__(self, pool: Pool, env_spec: EnvSpec, info: Sequence[Part], is_team: bool) -> None:
        if info:
            raise UsageError(f"Unity's agents have no `info`, and so no {info[0].path[0]!r}.")
        self.pool, self.env_spec, self._is_team = pool, env_spec, is_team
        self.player_of: Callable[[int], int] | None = None
        self.roster = Roster(env_spec, 0, is_team)
        self.acted = 0
        self.born: list[Agent] = []
        self.ended: list[tuple[Agent, float]] = []
        self.statistics: list[tuple[str, float, str]] = []

    def reset(self, seeds: Sequence[int]) -> TimeStep:
        """It begins with a copy for each seed, and uses the first seed."""
        if not self.roster.copies:
            self.roster = Roster(self.env_spec, len(seeds), self._is_team)
        return self._begin(self.pool.begin(0, self._start, seeds[0]))

    def _start(self, scene: UnityScene, seed: int) -> Message:
        self.scene = scene
        with self.pool.watchdog.watching(making=True):
            return scene.reset(seed)

    def _begin(self, message: Message) -> TimeStep:
        self.roster.clear()
        self._brains: dict[str, _Brain] = {}
        self._columns = {group: _Columns(spec) for group, spec in self.env_spec.groups.items()}
        after = self._read(message)
        first = after.restarted or after
        groups = {
            group: step._replace(present=None, paused=self._nobody(step.live))
            for group, step in first.groups.items()
        }
        return first._replace(groups=groups, paused=self._nobody(first.live))

    def _nobody(self, like: np.ndarray) -> np.ndarray | None:
        return np.zeros_like(like) if self._is_team else None

    def step(self, actions: Actions) -> TimeStep:
        answers, self.acted = {}, 0
        for brain, agents in self._asking.items():
            group, columns = agents[0].group, [agent.column for agent in agents]
            continuous, discrete = actions[group][:2]
            answers[brain] = continuous[columns].clip(-1, 1), discrete[columns]
            for agent in agents:
                agent.decisions += 1
                self.acted += agent.team.player == OURS
        self.pool.watchdog.beats += 1
        try:
            message = self.scene.step(answers)
        except FAILURES as error:
            broken, self.acted = range(self.roster.copies), 0
            return self._begin(self.pool.replace(0, self._start, error))._replace(broken=broken)
        return self._read(message)

    def _read(self, message: Message) -> TimeStep:
        """Unity keeps an agent's id for its next episode, which may begin in the same message."""
        roster, self.statistics, self.born = self.roster, message.statistics, []
        ending, going_on, asking, new = Heard(), Heard(), [], []
        for brain, infos in message.infos.items():
            if infos and brain not in self._brains:
                self._brains[brain] = self._meet(brain, infos[0])
            for info in infos:
                if not info.done:
                    asking.append((brain, info))
                elif agent := roster.agents.pop((brain, info.id), None):
                    ending.append((agent, info, roster.pay(agent, info.reward, info.group_reward)))
        for brain, info in asking:
            if agent := roster.agents.get((brain, info.id)):
                going_on.append((agent, info, roster.pay(agent, info.reward, info.group_reward)))
            else:
                new.append((brain, info))
        ended = [agent for agent, _, _ in ending]
        roster.end(ended)
        self.ended = [(agent, info.reward + info.group_reward) for agent, info, _ in ending]

        beginning = []
        for brain, info in new:
            if self._is_team and (self._brains[brain].side, info.group_id) in roster.teams:
                going_on.append((self._welcome(brain, info), info, 0.0))
            else:
                beginning.append((brain, info))
        after = self._time_step(ending + going_on, None)
        roster.release(ended)
        if beginning:
            begun = [(self._welcome(brain, info), info, 0.0) for brain, info in beginning]
            after = after._replace(restarted=self._time_step(begun, after))

        self._asking: dict[str, list[Agent]] = defaultdict(list)
        for brain, info in asking:
            self._asking[brain].append(roster.agents[brain, info.id])
        return after

    def _meet(self, brain: str, info: Any) -> _Brain:
        group, side = behaviours.behaviour_and_team(brain)
        if (spec := self.env_spec.groups.get(group)) is None:
            raise RunError(
                f"The behaviour {group} has no network, as none of its agents acted in the scene's "
                f"first {self.scene.probe_steps} steps. Raise `env_args.probe_steps`, or have one "
                "act at the start, and train a new run."
            )
        roles = Roles.of(spec.parts)
        found = behaviours.read_behaviour(self.scene.brains[brain], info, roles)
        if (found.parts, found.controls) != (spec.parts, spec.controls):
            raise RunError(
                f"{brain} has other sensors or actions than {group} had when the run began. Keep "
                "them the same, or give it another Behavior Name."
            )
        return _Brain(group, side)

    def _welcome(self, brain: str, info: Any) -> Agent:
        roster, (group, side) = self.roster, self._brains[brain]
        key = (side, info.group_id) if info.group_id else None
        player = self.player_of(side) if self.player_of else OURS
        team = (key and roster.teams.get(key)) or roster.begin_team(key, player)
        self.born.append(agent := roster.begin((brain, info.id), group, team))
        return agent

    def _time_step(self, heard: Heard, earlier: TimeStep | None) -> TimeStep:
        """`earlier` is the first part of the same message."""
        copies, groups = self.roster.copies, {}
        for group, columns in self._columns.items():
            own = [one for one in heard if one[0].group == group]
            size = copies * self.roster.widths[group]
            try:
                groups[group] = columns.step(own, size, earlier and earlier.groups[group])
            except BadValue as error:
                raise RunError(blamed(self.pool.name, [group], error)) from None
        terminated = np.zeros(copies, bool)
        if not self._is_team:
            return TimeStep(groups, {}, ~terminated, terminated)

        live, paused = np.zeros(copies, bool), np.ones(copies, bool)
        for columns in self._columns.values():
            live |= columns.playing.reshape(copies, -1).any(1)
        paused[[agent.team.copy for agent, _, _ in heard]] = False
        terminated = ~(live | paused)
        terminated[[agent.team.copy for agent, info, _ in heard if info.max_step_reached]] = False
        for group, step in groups.items():
            groups[group] = step._replace(paused=paused.repeat(self.roster.widths[group]))
        return TimeStep(groups, {}, live, terminated, paused=paused)


class _Columns:
    """One group's latest observations and masks. Zeros stand for an agent that is not there."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._parts = spec, behaviours.unity_inputs(spec)
        self._obs = {
            part.name: np.zeros((0, *part.stored_shape), part.dtype) for part in spec.parts
        }
        self._forbidden = np.zeros((0, sum(spec.branches)), bool)
        self.playing, self._player = np.zeros(0, bool), np.zeros(0, np.int64)
        self._gone: list[int] = []

    def step(self, heard: Heard, size: int, earlier: GroupStep | None) -> GroupStep:
        """Its arrays are new ones, as the last step's may still be read."""
        obs = self._obs = {name: widened(part, size).copy() for name, part in self._obs.items()}
        self.playing, player = widened(self.playing, size), widened(self._player, size).copy()
        self._player, self._forbidden = player, widened(self._forbidden, size)
        if self._gone:
            for array in (*obs.values(), self._forbidden):
                array[self._gone] = 0
        first, live, present, terminated = np.zeros((4, size), bool)
        if earlier:
            first[: len(earlier.first)], live[: len(earlier.live)] = earlier.first, earlier.live

        self._gone, columns = [], []
        for agent, info, _ in heard:
            columns.append(column := agent.column)
            if not agent.decisions:
                first[column], player[column] = True, agent.team.player
            if info.done:
                self._gone.append(column)
                terminated[column] = not info.max_step_reached
        reward = np.zeros(size, np.float32)
        if heard:
            at, infos = np.array(columns), [info for _, info, _ in heard]
            reward[at] = finite_rewards([paid for _, _, paid in heard])
            for name, part in behaviours.read_observations(self._parts, infos).items():
                obs[name][at] = part
            if self._spec.branches:
                self._forbidden[at] = ~self._legal(infos)
            present[at] = live[at] = self.playing[at] = True
            if self._gone:
                live[self._gone] = self.playing[self._gone] = False
        waiting = self.playing & ~live
        return GroupStep(
            obs=obs,
            mask=~self._forbidden if self._spec.branches else None,
            first=first,
            live=live,
            reward=reward,
            terminated=terminated,
            present=None if all_true(present) else present,
            given=_Given(self._parts, obs),
            waiting=waiting if np.count_nonzero(waiting) else None,
            player=player,
        )

    def _legal(self, infos: list[Any]) -> np.ndarray:
        """Nobody acts on an episode's last mask, so it may allow nothing. Then all is legal."""
        legal = behaviours.read_masks(self._spec, infos)
        is_open = np.logical_or.reduceat(legal, self._spec.branch_starts, axis=1)
        for row, branch in () if all_true(is_open) else np.argwhere(~is_open):
            if not infos[row].done:
                raise BadValue(row, f"the action mask allows nothing in branch {branch}")
            legal[row] = True
        return legal


@dataclass
class _Given:
    """Each column's observation in Unity's shapes, for a script that asks for it."""

    parts: list[Part]
    obs: dict[str, np.ndarray]

    def __getitem__(self, column: int) -> dict[Any, np.ndarray]:
        rows = {part: self.obs[part.name][column : column + 1] for part in self.parts}
        return {part.path[0]: part.restore(row)[0].copy() for part, row in rows.items()}
