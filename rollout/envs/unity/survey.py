"""Plays a scene at random to learn its EnvSpec, as Unity tells of a behaviour only when it acts."""

import dataclasses
import logging
from collections import Counter
from operator import itemgetter
from typing import Any

import numpy as np

from policies.errors import UsageError
from policies.roles import Roles
from policies.spec import Batching, EnvSpec, Spec
from rollout.envs.base import SimulatorLost
from rollout.envs.unity.behaviours import behaviour_and_team, read_behaviour, read_masks
from rollout.envs.unity.roster import TEAM_ROOM
from rollout.envs.unity.scene import Message, UnityScene

# Unity may list a brain that has not acted yet. It gets this many times `probe_steps` to do so.
PATIENCE = 10
# A build that fails after this many steps can be trained on, as workers replace it.
FEWEST_STEPS = 10
GOAL_SIGNAL = 1

log = logging.getLogger("rollick")


def survey(scene: UnityScene, roles: Roles, share: bool, team: bool) -> EnvSpec:
    """Each behaviour is a pooled group. The scene is batched, and its copies are the agents of the
    most numerous behaviour, with a column each. For a `team` they are Unity's agent groups.
    """
    if not share:
        raise UsageError(
            "The agents of a Unity behaviour have one network. Leave `model.share` on."
        )
    census, rng = _Census(scene, roles), np.random.default_rng(0)
    message = scene.reset(0)
    for step in range(PATIENCE * scene.probe_steps):
        census.add(message)
        if step + 1 >= scene.probe_steps and census.specs and message.infos.keys() <= census.seen:
            break
        try:
            message = scene.step(census.random_actions(message, rng))
        except SimulatorLost as error:
            if step < FEWEST_STEPS:
                raise
            log.warning("The scene was watched for only %d steps. %s", step + 1, error)
            break
    if not census.specs:
        raise UsageError("No agent of the scene asks for a decision. Give it a Decision Requester.")
    groups = {}
    for name, spec in sorted(census.specs.items()):
        members, width = census.most_members[name], 1
        if team:
            width = scene.team_size or max(TEAM_ROOM * members, 1)
        groups[name] = dataclasses.replace(spec, agents=tuple(f"{name}_{n}" for n in range(width)))
    copies = census.most_teams if team else max(census.most_agents.values(), default=1)
    sides: dict[int, tuple[str, ...]] = {}
    for name, side in sorted(map(behaviour_and_team, census.seen), key=itemgetter(1, 0)):
        sides[side] = (*sides.get(side, ()), name)
    if not scene.is_editor:  # training starts it again, with the run's seed
        scene.close()
    batched, goals = Batching(max(copies, 1), True), tuple(sorted(census.goals))
    return EnvSpec("parallel", groups, batched=batched, sides=sides, goals=goals)


class _Census:
    """The most that were there at once: agents and one group's members by behaviour, and teams."""

    def __init__(self, scene: UnityScene, roles: Roles) -> None:
        self._scene, self._roles = scene, roles
        self.specs: dict[str, Spec] = {}
        self.seen, self.goals = set[str](), set[str]()
        self.most_agents, self.most_members, self.most_teams = Counter[str](), Counter[str](), 0
        self._playing: dict[tuple[str, int], tuple[str, int, int]] = {}

    def add(self, message: Message) -> None:
        for brain, infos in message.infos.items():
            name, side = behaviour_and_team(brain)
            if infos and brain not in self.seen:
                self._meet(brain, name, infos[0])
            for info in sorted(infos, key=lambda info: not info.done):
                if info.done:
                    self._playing.pop((brain, info.id), None)
                else:
                    self._playing[brain, info.id] = name, side, info.group_id
        playing = list(self._playing.values())
        self.most_agents |= Counter(name for name, _, _ in playing)
        grouped = Counter(one for one in playing if one[2])
        for (name, _, _), members in grouped.items():
            self.most_members[name] = max(self.most_members[name], members)
        alone = len(playing) - grouped.total()
        self.most_teams = max(self.most_teams, len({one[1:] for one in grouped}) + alone)

    def _meet(self, brain: str, name: str, info: Any) -> None:
        spec = read_behaviour(self._scene.brains[brain], info, self._roles)
        if self.specs.setdefault(name, spec) != spec:
            raise UsageError(
                f"The teams of the behaviour {name} have different sensors or actions. Give them "
                "different Behavior Names."
            )
        self.seen.add(brain)
        if any(one.observation_type == GOAL_SIGNAL for one in info.observations):
            self.goals.add(name)

    def random_actions(self, message: Message, rng: np.random.Generator) -> dict[str, Any]:
        actions = {}
        for brain, infos in message.infos.items():
            if asking := [info for info in infos if not info.done]:
                spec = self.specs[behaviour_and_team(brain)[0]]
                discrete = np.zeros((len(asking), len(spec.branches)), np.int64)
                if spec.branches:
                    legal = read_masks(spec, asking)
                    scores = np.split(rng.random(legal.shape) + legal, spec.branch_starts[1:], 1)
                    discrete = np.stack([one.argmax(1) for one in scores], axis=1)
                actions[brain] = rng.uniform(-1, 1, (len(asking), spec.continuous)), discrete
        return actions
