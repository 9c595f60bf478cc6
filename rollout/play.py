"""Plays whole episodes, for judging and showing a policy. Nothing is learned."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import SeedSequence

from policies.policy import Policy
from policies.selectors import Choice, Noise, uniform
from policies.spec import World
from rollout.actor import Actor, Select
from rollout.envs import adapt
from rollout.episodes import Episode, Scoreboard
from rollout.pool import Pool
from rollout.rival import Rival
from rollout.ticks import MakeEnv, Tick

MOST_ENVS = 24  # even, so that a rival has each seat as often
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


def random_play(seed: int) -> Select:
    noise = Noise(seed)
    return lambda _, output: uniform(output, noise)


@dataclass(frozen=True)
class Match:
    """An `opponent` takes one seat of each game. Faults are handled as in the pool `beside`.

    `look` is shown the first environment after its reset and after each step. At most `envs`
    copies of the environment are open at once.
    """

    name: str
    make_env: MakeEnv
    world: World
    policies: Mapping[str, Policy]
    select: Select
    episodes: int
    seed: int
    longest: int
    opponent: tuple[Mapping[str, Policy], Select] | None = None
    beside: Pool | None = None
    look: Callable[[Any], None] = lambda env: None
    envs: int = MOST_ENVS

    def play(self) -> list[Episode]:
        return [episode for step in self.steps() for episode in step.counted]

    @torch.no_grad()
    def steps(self) -> Iterator[Step]:
        """Each environment plays a set share: the first episodes to finish are the short ones."""
        left = self.episodes
        while left:
            count = min(left, MOST_ENVS)
            *seeds, spare = SeedSequence((self.seed, left, 0, SEED_STREAM)).generate_state(
                count + 1
            )
            pool = Pool(self.name, self.make_env, count)
            with self.beside.beside(self.make_env, count, spare) if self.beside else pool as pool:
                for step in self._until_cut(pool, list(map(int, seeds)), left):
                    left -= len(step.counted)
                    yield step

    def _until_cut(self, pool: Pool, seeds: list[int], episodes: int) -> Iterator[Step]:
        count, envs = len(seeds), adapt(pool, self.world)
        owed = [len(range(env, episodes, count)) for env in range(count)]
        actors = {group: Actor(policy, count) for group, policy in self.policies.items()}
        rival = Rival(self.world, self.opponent[0], np.arange(count)) if self.opponent else None
        scoreboard, tick, endless = Scoreboard(self.world, count), envs.reset(seeds), list[int]()
        self.look(pool.envs[0])
        while any(owed) and not endless:
            choices, actions = {}, {}
            for group, actor in actors.items():
                choices[group] = choice = actor.choose(tick.groups[group], self.select)
                if rival and self.opponent:
                    choice = rival.interject(group, tick.groups[group], choice, self.opponent[1])
                actions[group] = actor.policy.spec.decode(*choice[:2])
            before, tick = tick, envs.step(actions)
            self.look(pool.envs[0])
            finished = scoreboard.add(before.live, tick)
            pool.credit(count, bool(finished))
            ended = [episode.env for episode in finished]
            if endless := np.flatnonzero(scoreboard.lengths >= self.longest).tolist():
                log.warning("An episode was cut at `eval.longest`, %s steps.", f"{self.longest:,}")
                finished += [scoreboard.close(env) for env in endless]
                ended = list(range(count))
            counted = [rival.judged(one) if rival else one for one in finished if owed[one.env]]
            for episode in counted:
                owed[episode.env] -= 1
            yield Step(before, choices, tick, ended, counted)
