"""Says which agent has which column, where several environments of several agents are stepped."""

from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

from gymnasium import spaces

from policies.errors import RunError, UsageError
from policies.roles import Roles
from policies.spaces import read_spec
from policies.spec import EnvSpec

FREE = object()


class Columns:
    """`holders` has by group the agent in each column, as `[lanes, B, A]` flattened.

    Listed agents keep their own column. In a pooled group an agent takes a free one when it
    appears, and frees it after its end. When an environment has none left, all get another lane
    of `A` columns, unless they must stay `in_one_lane`.
    """

    def __init__(self, env_spec: EnvSpec, envs: int, in_one_lane: bool) -> None:
        self.env_spec, self.envs, self.lanes, self._in_one_lane = env_spec, envs, 1, in_one_lane
        self._widths = {group: len(spec.agents) for group, spec in env_spec.groups.items()}
        self.holders: dict[str, list[Any]] = {
            group: [FREE if spec.pooled else agent for agent in spec.agents] * envs
            for group, spec in env_spec.groups.items()
        }
        self._held: list[dict[Any, tuple[str, int]]] = [{} for _ in range(envs)]

    def env_of(self, group: str, column: int) -> int:
        return column // self._widths[group] % self.envs

    def assign(self, env: int, groups: dict[Any, str]) -> None:
        """`groups` has the pooled agents that this step of the environment `env` concerns."""
        held = self._held[env]
        for agent, (group, column) in list(held.items()):
            if groups.get(agent) != group:
                del held[agent]
                self.holders[group][column] = FREE
        free = {group: self._free(env, group) for group in self.holders}
        for agent, group in groups.items():
            if agent not in held:
                held[agent] = group, (column := next(free[group]))
                self.holders[group][column] = agent

    def _free(self, env: int, group: str) -> Iterator[int]:
        width = self._widths[group]
        for lane in count():
            if lane == self.lanes:
                self._add_lane(width)
            start = (lane * self.envs + env) * width
            yield from (c for c in range(start, start + width) if self.holders[group][c] is FREE)

    def _add_lane(self, width: int) -> None:
        if self._in_one_lane:
            raise RunError(
                f"More than {width} like agents are there at once, and a team's networks have room "
                "for only that many. List all agents in `possible_agents`, or use ppo or dqn."
            )
        self.lanes += 1
        for group, holders in self.holders.items():
            holders += [FREE] * (self.envs * self._widths[group])


class Newcomers:
    """Finds the group of a pooled agent, from its spaces."""

    def __init__(self, env_spec: EnvSpec) -> None:
        self._env_spec = env_spec
        self._known: list[tuple[Collection[spaces.Space[Any]], str]] = []

    def group_of(self, env: Any, agent: Any) -> str:
        own = env.observation_space(agent), env.action_space(agent)
        for known, group in self._known:
            if known == own:
                return group
        for group, spec in self._env_spec.groups.items():
            try:
                found = read_spec(spec.agents, *own, spec.mask, Roles.of(spec.parts))
            except UsageError:
                continue
            if (found.parts, found.controls) == (spec.parts, spec.controls):
                self._known.append((own, group))
                return group
        raise RunError(
            f"Agent {agent!r} has spaces that no agent had after reset(): {own[0]} and {own[1]}. "
            "List it in `possible_agents`, or have one of its kind there from the start."
        )
