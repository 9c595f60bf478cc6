"""Plays whole episodes, to evaluate or show a policy. Nothing is learned."""

import copy
import itertools
import logging
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import SeedSequence

from policies.action_selection import Choice, Noise, greedy, uniform
from policies.policy import Output, Policy
from policies.spec import EnvSpec
from rollout.batch import map_arrays
from rollout.envs.adapters import adapt
from rollout.envs.base import GroupStep, MakeEnv, TimeStep
from rollout.envs.pool import Pool, Slot
from rollout.episodes import Episode, EpisodeTracker
from rollout.inference import PolicyRunner, Select, acting_threads
from rollout.opponents import Opposition, Seats, Side, Teams
from rollout.process_state import Acting, ProcessState
from rollout.scripts import RANDOM, Script, ScriptRunner

MOST_SLOTS = 24  # so that each of two, three, four or six sides is ours as often
# Keeps these seeds apart from every worker's.
SEED_STREAM = 2

log = logging.getLogger("rollick")


class Step(NamedTuple):
    """One step of all environments. Those in `ended` begin anew; `counted` are their episodes,
    but for any beyond the number asked for.
    """

    before: TimeStep
    choices: dict[str, Choice]
    after: TimeStep
    ended: list[int]
    counted: list[Episode]


def any_whole(episodes: list[Episode]) -> bool:
    return not all(episode.crashed for episode in episodes)


def random_play(seed: int) -> Select:
    return partial(_uniform, noise=Noise(seed))


def _uniform(_: Policy, output: Output, noise: Noise) -> Choice:
    return uniform(output, noise)


@dataclass(frozen=True)
class Evaluator:
    """The episodes are shared out among slots, and each has its own seed. At most `envs` copies
    of the environment are open, and play the slots in waves, so their number changes no result.

    A batched simulator plays one episode in each copy, and is then reset with another seed.

    An `opponent` plays all `teams` but one in each game. A given `pool` is played in, and left
    open. `look` is shown the first environment after its reset and after each step.
    """

    name: str
    make_env: MakeEnv
    env_spec: EnvSpec
    policies: Side
    select: Select
    episodes: int
    seed: int
    longest: int
    opponent: tuple[Side, Select] | None = None
    pool: Pool | None = None
    look: Callable[[Any], None] = lambda env: None
    envs: int = MOST_SLOTS
    teams: Teams = ((0,), (1,))

    def new_pool(self) -> Pool:
        slot = Slot(self.envs, batched=bool(self.env_spec.batched))
        return Pool(self.name, self.make_env, MOST_SLOTS, slot=slot)

    def play(self) -> list[Episode]:
        with ProcessState(self.seed):
            played = [episode for step in self._steps() for episode in step.counted]
        return sorted(played, key=lambda episode: episode.number)

    def steps(self) -> Iterator[Step]:
        """Between two steps, the caller has its own generators and torch modes."""
        state, steps = ProcessState(self.seed), self._steps()
        try:
            while True:
                with state:
                    step = next(steps, None)
                if step is None:
                    return
                yield step
        finally:
            with state:
                steps.close()

    def _steps(self) -> Generator[Step, None, None]:
        """Each slot plays a set share: the first episodes to finish are the short ones."""
        left, copies, cut = self.episodes, 0, False
        with (
            nullcontext(self.pool) if self.pool else self.new_pool() as pool,
            _seeding_episodes(pool),
        ):
            while left:  # a slot whose episode is cut leaves the rest of its share to new slots
                count, first = min(left, MOST_SLOTS), (self.episodes - left) * self.episodes
                if self.env_spec.batched:
                    count = copies = pool.open(0, self.seed % 2**32).num_envs
                sequence = SeedSequence((self.seed, left, 0, SEED_STREAM))
                seeds = sequence.generate_state(count).tolist()
                shares = [len(range(slot, left, count)) for slot in range(count)]
                if self.env_spec.batched:
                    shares = [min(share, 1) for share in shares]
                copies = copies or self._open_copies(pool, seeds)
                for start in range(0, count, copies):
                    wave = slice(start, min(start + copies, count))
                    for step in self._wave(pool, wave, seeds, shares[wave], first):
                        left -= len(step.counted)
                        cut |= any(step.after.live[episode.env] for episode in step.counted)
                        yield step
        if cut:
            log.warning("An episode was cut at `eval.longest`, %s steps.", f"{self.longest:,}")

    def _open_copies(self, pool: Pool, seeds: list[int]) -> int:
        """Returns how many there are: the fewest that need no more waves than `envs` would."""
        most = math.ceil(len(seeds) / math.ceil(len(seeds) / self.envs))
        if most > 1 and not self._copies_differ(pool, seeds):
            pool.close()  # so that a list of scenarios begins again
            return 1
        return next((n for n in range(1, most) if not pool.can_open(n, seeds[n])), most)

    def _copies_differ(self, pool: Pool, seeds: list[int]) -> bool:
        """Whether several copies are known to play other episodes, as one does one after another.

        An environment that takes its next scenario at each reset would play the first in each.
        """
        envs = adapt(pool, self.env_spec)
        first, again = (_start_of(envs.reset(seeds[:1]), 0) for _ in range(2))
        if first != again or not pool.can_open(1, seeds[1]):
            return False
        both = envs.reset([seeds[1], seeds[0]])
        return first != _start_of(both, 0) or first != _start_of(both, 1)

    def _wave(
        self, pool: Pool, wave: slice, seeds: list[int], owed: list[int], first: int
    ) -> Iterator[Step]:
        """Its episodes are numbered from `first`, across the slots and then in turn."""
        envs, players = adapt(pool, self.env_spec), _Players(self, wave, len(seeds), first)
        numbers = [itertools.count(first + slot, len(seeds)) for slot in range(len(seeds))[wave]]
        episode_tracker, time_step = (
            EpisodeTracker(self.env_spec, len(owed)),
            envs.reset(seeds[wave]),
        )
        episode_tracker.begin(time_step)
        cut: list[int] = []
        self.look(pool.envs[0])
        while any(owed):
            choices, actions = players.choose(before := time_step.restarted or time_step)
            time_step = envs.step(actions)
            self.look(pool.envs[0])
            finished = episode_tracker.add(before.live, time_step)
            pool.credit(len(owed), any_whole(finished))
            endless = np.flatnonzero(episode_tracker.lengths >= self.longest).tolist()
            finished += [episode_tracker.close(env) for env in endless]
            counted = [
                players.with_result(episode)._replace(number=next(numbers[episode.env]))
                for episode in finished
                if owed[episode.env]
            ]
            for episode in counted:
                owed[episode.env] = 0 if episode.env in endless else owed[episode.env] - 1
            ended = np.flatnonzero(~time_step.live).tolist() + endless
            yield Step(before.without(cut) if cut else before, choices, time_step, ended, counted)
            cut += endless


def play_against(evaluator: Evaluator, opposition: Opposition | None) -> list[Episode]:
    """The opponents that are for evaluation share its episodes."""
    if opposition is None:
        return evaluator.play()
    played, sides = [], opposition.evaluated
    for number, side in enumerate(sides):
        opponent = (
            (evaluator.policies, random_play(evaluator.seed)) if side == RANDOM else (side, greedy)
        )
        episodes = max(len(range(number, evaluator.episodes, len(sides))), 1)
        match = replace(evaluator, episodes=episodes, opponent=opponent, teams=opposition.teams)
        played += match.play()
    return played


@contextmanager
def _seeding_episodes(pool: Pool) -> Iterator[None]:
    pool.seeds_episodes = True
    try:
        yield
    finally:
        pool.seeds_episodes = False


class _Players:
    """Chooses for the slots of one `wave`, out of `count`.

    Noise and rounding depend on a batch's shape. Where they matter, the batch is filled up to
    `count` slots with repeated rows, and every wave draws the same noise.
    """

    def __init__(self, evaluator: Evaluator, wave: slice, count: int, first: int) -> None:
        self.size, self.env_spec = wave.stop - wave.start, evaluator.env_spec
        seed = evaluator.seed, first, wave.start
        discrete = not any(spec.continuous for spec in evaluator.env_spec.groups.values())
        if evaluator.select is greedy and discrete and not evaluator.opponent:
            wave, count = slice(0, self.size), self.size
        self.wave, self.rows = wave, (np.arange(count) - wave.start) % self.size
        sides = [(evaluator.policies, evaluator.select), *filter(None, [evaluator.opponent])]
        selects = [select for _, select in sides]
        self.selects = selects if wave.stop == count else copy.deepcopy(selects)
        self.runners = [
            {
                group: ScriptRunner(side, spec, (*seed, seat, place))
                if isinstance(side, Script)
                else PolicyRunner(side[group], count)
                for place, (group, spec) in enumerate(self.env_spec.groups.items())
            }
            for seat, (side, _) in enumerate(sides)
        ]
        self.opponent = evaluator.opponent and Seats(
            self.env_spec, evaluator.teams, np.arange(count)[wave]
        )
        networks = {} if isinstance(evaluator.policies, Script) else evaluator.policies
        self.acting = Acting(acting_threads(networks.values()))

    def choose(self, time_step: TimeStep) -> tuple[dict[str, Choice], dict[str, Choice]]:
        """Our choices, and the actions to take."""
        choices, actions = {}, {}
        with self.acting:
            for group in self.env_spec.groups:
                group_step = time_step.groups[group]
                ours = self.opponent.ours[group].ravel() if self.opponent else np.array(True)
                choices[group] = taken = self._choice(0, group, group_step, ours)
                if self.opponent:
                    theirs = self._choice(1, group, group_step, ~ours)
                    taken = self.opponent.merged(group, taken, theirs)
                actions[group] = taken
        return choices, actions

    def _choice(self, side: int, group: str, group_step: GroupStep, seats: np.ndarray) -> Choice:
        runner, agents = self.runners[side][group], len(self.env_spec.groups[group].agents)
        if isinstance(runner, ScriptRunner):
            return runner.choose(group_step, seats)
        if len(self.rows) > self.size:
            arrays = group_step._replace(given=None)
            group_step = map_arrays(partial(_slots, self.rows, agents), arrays)
        choice = runner.choose(group_step, self.selects[side])
        rows = slice(self.wave.start * agents, self.wave.stop * agents)
        return Choice(choice.continuous[rows], choice.discrete[rows])

    def with_result(self, episode: Episode) -> Episode:
        return self.opponent.with_result(episode) if self.opponent else episode


def _slots(rows: np.ndarray, agents: int, array: np.ndarray) -> np.ndarray:
    """The agents of the environments `rows`, from `[B * A, ...]`."""
    return array[(rows[:, None] * agents + np.arange(agents)).ravel()]


def _start_of(time_step: TimeStep, env: int) -> list[bytes]:
    parts = [part for group_step in time_step.groups.values() for part in group_step.obs.values()]
    return [part.reshape(len(time_step.live), -1)[env].tobytes() for part in parts]
