"""Who is in play in a scene, in which column, and what each has earned."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from policies.errors import RunError
from policies.spec import EnvSpec
from rollout.episodes import Episode

# A team's networks cannot grow. So it has this many columns for each member that was seen at once.
TEAM_ROOM = 2


@dataclass(slots=True, eq=False)
class Team:
    """One episode of one of Unity's agent groups. An agent that is in none is a team alone.

    `copy` is its place in the batch, where its members are to stay side by side. `members`
    begins with the oldest, and `group_earned` is the group reward that they have been paid.
    """

    key: tuple[int, int] | None
    player: int
    copy: int = 0
    members: "list[Agent]" = field(default_factory=list)
    group_earned: float = 0.0


@dataclass(slots=True, eq=False)
class Agent:
    """One episode of one agent. `number` counts its group's episodes in the order of their start.
    Of its `decisions`, all but perhaps the last have been `answered` with a reward.
    """

    group: str
    column: int
    team: Team
    number: int
    group_earned_before: float
    decisions: int = 0
    answered: int = 0
    earned: float = 0.0
    group_earned: float = 0.0


class Roster:
    """A group's columns are `[copies, A]` flattened, and grow by a lane of as many copies as there
    were at first. An agent takes any free column, unless it is to stay in its team's copy.
    """

    def __init__(self, env_spec: EnvSpec, copies: int, by_team: bool) -> None:
        self.copies, self._lane, self._by_team = copies, copies, by_team
        self.widths = {group: len(spec.agents) for group, spec in env_spec.groups.items()}
        self.clear()

    def clear(self) -> None:
        self.agents: dict[tuple[str, int], Agent] = {}
        self.teams: dict[tuple[int, int], Team] = {}
        self._holders: dict[str, list[Agent | None]] = {
            group: [None] * (self.copies * width) for group, width in self.widths.items()
        }
        self._copies: list[Team | None] = [None] * self.copies
        self._begun = Counter[str]()

    def begin_team(self, key: tuple[int, int] | None, player: int) -> Team:
        team = Team(key, player)
        if key:
            self.teams[key] = team
        if self._by_team:
            team.copy = self._take(self._copies, team)
        return team

    def begin(self, key: tuple[str, int], group: str, team: Team) -> Agent:
        holders, width = self._holders[group], self.widths[group]
        agent = self.agents[key] = Agent(group, 0, team, self._begun[group], team.group_earned)
        self._begun[group] += 1
        team.members.append(agent)
        if not self._by_team:
            agent.column = self._take(holders, agent)
            return agent
        try:
            agent.column = holders.index(None, team.copy * width, (team.copy + 1) * width)
        except ValueError:
            raise RunError(
                f"An agent group needs room for more than {width} agents of {group}, and a team's "
                "networks cannot grow. Set `env_args.team_size`, and train a new run."
            ) from None
        holders[agent.column] = agent
        return agent

    def _take(self, places: list[Any], taker: Agent | Team) -> int:
        if None not in places:
            self.copies += self._lane
            self._copies += [None] * self._lane
            for group, holders in self._holders.items():
                holders += [None] * (self._lane * self.widths[group])
        places[free := places.index(None)] = taker
        return free

    def pay(self, agent: Agent, own: float, shared: float) -> float:
        """The reward to learn from, of an agent's `own` and its group's.

        Each member is told of the `shared` one. A team learns from the sum of its members' rewards,
        so there only the oldest gets it.
        """
        agent.answered += 1
        agent.earned += own
        agent.group_earned += shared
        team, new = agent.team, 0.0
        if agent is team.members[0]:
            new = agent.group_earned_before + agent.group_earned - team.group_earned
            team.group_earned += new
        return own + (new if self._by_team else shared)

    def end(self, agents: list[Agent]) -> None:
        """Their columns are held until `release`, for their final observations."""
        for agent in agents:
            team = agent.team
            team.members.remove(agent)
            if team.key and not team.members:
                del self.teams[team.key]

    def release(self, agents: list[Agent]) -> None:
        for agent in agents:
            self._holders[agent.group][agent.column] = None
            if self._by_team and not agent.team.members:
                self._copies[agent.team.copy] = None

    def place_of(self, agent: Agent) -> int:
        return place_of(self.widths, agent.group, agent.column)

    def episode_of(self, agent: Agent) -> Episode:
        info = {"group_return": agent.group_earned} if agent.team.key else None
        group = agent.group if len(self.widths) > 1 else None
        place, returns, shared = self.place_of(agent), (agent.earned,), agent.group_earned
        return Episode(place, agent.answered, returns, info, group=group, shared=shared)


def place_of(groups: Collection[str], group: str, column: int) -> int:
    """One number for each column of each of the `groups`, which stays as lanes are added."""
    return column * len(groups) + list(groups).index(group)
