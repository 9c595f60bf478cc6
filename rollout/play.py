"""Plays whole episodes, for judging and showing a policy. Nothing is learned."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from policies.policy import Policy
from policies.spec import World
from rollout.actor import Actor, Choice, Select
from rollout.envs import adapt
from rollout.episodes import Episode, Scoreboard
from rollout.pool import Pool
from rollout.ticks import MakeEnv, Tick

MOST_ENVS = 25
LONGEST_EPISODE = 100_000
# Keeps these seeds apart from every worker's.
SEED_STREAM = 2

log = logging.getLogger("rollick")


class Step(NamedTuple):
    """One step of all environments. Those in `ended` begin anew; `counted` are their episodes,
    but for any beyond the number asked for.
    """

    before: Tick
    choices: dict[str, Choice]
    after: Tick
    ended: list[int]
    counted: list[Episode]


@dataclass(frozen=True)
class Match:
    name: str
    make_env: MakeEnv
    world: World
    policies: Mapping[str, Policy]
    select: Select
    episodes: int
    seed: int

    def play(self) -> list[Episode]:
        return [episode for step in self.steps() for episode in step.counted]

    @torch.no_grad()
    def steps(self) -> Iterator[Step]:
        """Each environment plays a set share: the first episodes to finish are the short ones."""
        left = self.episodes
        while left:
            count = min(left, MOST_ENVS)
            owed = [len(range(env, left, count)) for env in range(count)]
            actors = {group: Actor(policy, count) for group, policy in self.policies.items()}
            scoreboard = Scoreboard(self.world, count)
            seeds = np.random.SeedSequence((self.seed, left, 0, SEED_STREAM)).generate_state(count)
            with Pool(self.name, self.make_env, count) as pool:
                envs = adapt(pool, self.world)
                tick, endless = envs.reset(seeds.tolist()), list[int]()
                while left and not endless:
                    choices, actions = {}, {}
                    for group, actor in actors.items():
                        choices[group] = choice = actor.choose(tick.groups[group], self.select)
                        actions[group] = actor.policy.spec.decode(*choice[:2])
                    before, tick = tick, envs.step(actions)
                    finished = scoreboard.add(before.live, tick)
                    ended = [episode.env for episode in finished]
                    if endless := np.flatnonzero(scoreboard.lengths >= LONGEST_EPISODE).tolist():
                        log.warning("An episode was cut at %s steps.", f"{LONGEST_EPISODE:,}")
                        finished += [scoreboard.close(env) for env in endless]
                        ended = list(range(count))
                    counted = [episode for episode in finished if owed[episode.env]]
                    for episode in counted:
                        owed[episode.env] -= 1
                    left -= len(counted)
                    yield Step(before, choices, tick, ended, counted)
