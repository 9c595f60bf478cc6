"""Plays whole episodes, to evaluate or show a policy. Nothing is learned."""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.random import SeedSequence

from policies.action_selection import Choice, Noise
from policies.errors import UsageError
from policies.parts import Part
from policies.spec import EnvSpec
from rollout.envs.adapters import adapt, episode_tracker
from rollout.envs.base import OURS, Envs, MakeEnv, TimeStep
from rollout.envs.pool import Pool, Slot
from rollout.episodes import Episode, Start, any_whole
from rollout.inference import acting_threads
from rollout.limits import Limits
from rollout.opponents import Opposition, Side, SideRunner, Trained
from rollout.process_state import Acting, ProcessState
from rollout.seats import Seats, Teams

MOST_COPIES = 24
# Unless the user has set a limit, an episode of more steps is taken never to end.
LONGEST = 100_000
# Keeps these seeds apart from every worker's.
SEED_STREAM = 2


class EndlessEpisode(UsageError):
    """An episode reached `LONGEST`, so its return is not known."""


class Step(NamedTuple):
    """One step of all environments. The places in `ended` begin anew; `counted` are their
    episodes, but for any beyond the number asked for. In `before`, no opponent's agent is live.
    """

    before: TimeStep
    choices: dict[str, Choice]
    after: TimeStep
    ended: list[int]
    counted: list[Episode]


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Plays the episodes with the numbers from `first` on. Each number has its own seed and seat.
    If those are a part of a longer evaluation, that has `total` episodes.

    Each of at most `envs` copies of the environment plays a set share, because the first episodes
    to finish are the short ones. If it is `exact`, the episodes are those that one copy would play
    one after another. A batched simulator is seeded once, and then resets its own copies. In a
    Unity scene each agent has its own episodes, and the first to begin are counted.

    An episode is cut after `longest` steps. An `opponent` plays all `teams` but one in each game.
    A given `pool` is played in, and left open. `look` is shown the first environment after its
    reset and after each step. Episodes have the sums of the entries of `info` that are `summed`.
    """

    name: str
    make_env: MakeEnv
    env_spec: EnvSpec
    player: Side
    episodes: int
    seed: int
    longest: int | None
    first: int = 0
    total: int | None = None
    envs: int = 1
    exact: bool = True
    opponent: Side | None = None
    teams: Teams = ((0,), (1,))
    pool: Pool | None = None
    summed: Sequence[Part] = ()
    limits: Limits = field(default_factory=dict)  # for whoever sums the episodes up
    look: Callable[[Any], None] = lambda env: None

    def new_pool(self) -> Pool:
        slot = Slot(self.envs, batched=bool(self.env_spec.batched))
        return Pool(self.name, self.make_env, MOST_COPIES, slot=slot)

    def play(self) -> list[Episode]:
        with ProcessState(self.seed):
            played = [episode for step in self._steps() for episode in step.counted]
        return sorted(played, key=lambda episode: episode.number)

    def steps(self) -> Generator[Step, None, None]:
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

    def seed_of(self, number: int) -> int:
        rounds, place = divmod(number, MOST_COPIES)
        return (self._first_seeds[place] + rounds) % 2**32

    @cached_property
    def _first_seeds(self) -> list[int]:
        sequence = SeedSequence((self.seed, self.total or self.episodes, 0, SEED_STREAM))
        return sequence.generate_state(MOST_COPIES).tolist()

    def _steps(self) -> Generator[Step, None, None]:
        with nullcontext(self.pool) if self.pool else self.new_pool() as pool:
            try:
                for envs, shares in self._rounds(pool):
                    yield from self._round(pool, envs, shares)
            finally:
                pool.next_seeds = {}

    def _rounds(self, pool: Pool) -> Iterator[tuple[Envs, list[deque[int]]]]:
        """Each begins with a reset, and has by copy the numbers of the episodes that are left."""
        if self.env_spec.is_scene and (batched := self.env_spec.batched):
            # We keep our side for a round, and all agents take their numbers from one share.
            numbers = range(self.first, self.first + self.episodes)
            sides = len(self.teams) if self.opponent else 1
            for side in range(min(sides, self.episodes)):
                envs = adapt(pool, self.env_spec, info=self.summed)
                yield envs, [deque(numbers[side::sides])] * batched.copies
            return
        envs, shares = adapt(pool, self.env_spec, info=self.summed), self._shares(pool)
        if self.exact and not self.env_spec.batched:
            self._skip_to_shares(envs, shares)
        while any(shares):
            pool.next_seeds = {
                env: deque(map(self.seed_of, list(share)[1:])) for env, share in enumerate(shares)
            }
            yield envs, shares

    def _shares(self, pool: Pool) -> list[deque[int]]:
        """Opens the copies, and gives the numbers of each one's episodes."""
        numbers, seed = range(self.first, self.first + self.episodes), self.seed_of(self.first)
        if self.env_spec.batched:
            copies = pool.open(0, seed).num_envs
            return [deque(numbers[copy::copies]) for copy in range(copies)]
        most = min(self.envs, self.episodes, len(pool.envs))
        # What a player draws or keeps would depend on the episodes that it plays beside this one.
        sides = filter(None, (self.player, self.opponent))
        if self.exact and not all(isinstance(one, Trained) and one.greedy for one in sides):
            most = 1
        copies = max(next((n for n in range(most) if not pool.can_open(n, seed)), most), 1)
        return [deque(share.tolist()) for share in reversed(np.array_split(numbers, copies))]

    def _skip_to_shares(self, envs: Envs, shares: list[deque[int]]) -> None:
        """An environment may take its next scenario at each reset. So each copy is reset for the
        episodes before its own. The first copies have the last shares.
        """
        for number in range(self.first, shares[0][0]):
            envs.reset([self.seed_of(number)] * sum(share[0] > number for share in shares))

    def _round(self, pool: Pool, envs: Envs, shares: list[deque[int]]) -> Iterator[Step]:
        """A copy whose episode is cut waits for the next round. An agent of a scene plays on."""
        numbers = [share[0] if share else 0 for share in shares]
        players, tally = _Players(self, envs, numbers), _Tally(shares)
        summed = [str(part.path[0]) for part in self.summed]
        tracker = episode_tracker(envs, self.env_spec, len(shares), summed)
        tracker.begin(time_step := envs.reset(list(map(self.seed_of, numbers))))
        self.look(pool.envs[0])
        # An agent of a scene may be silent, so steps that count no episode are limited too.
        fruitless, most_fruitless = 0, LONGEST + (self.longest or 0) * len(shares)
        while not tally.is_done:
            choices, actions = players.choose(before := time_step.restarted or time_step)
            tally.begin(tracker.starts(before))
            time_step = envs.step(actions)
            self.look(pool.envs[0])
            finished = tracker.add(before.live, time_step)
            pool.credit(len(shares), any_whole(finished))
            counted = tally.count(finished)
            tally.forget(time_step.broken)
            cut = [one for one in tracker.places(self.longest or LONGEST) if one in tally.under_way]
            counted += tally.count(list(map(tracker.close, cut)))
            fruitless = 0 if counted else fruitless + 1
            if (cut and not self.longest) or fruitless > most_fruitless:
                raise EndlessEpisode(
                    f"An episode of {self.name} has not ended after {LONGEST:,} steps, so its "
                    "return is not known. Set `eval.longest` to the number of steps to be scored."
                )
            stopped = [] if self.env_spec.is_scene else cut
            ended = {*(~time_step.live).nonzero()[0].tolist(), *(one.env for one in finished)}
            seen = before.without(tally.waiting) if tally.waiting else before
            seen = players.seats.only_ours(seen) if players.seats else seen
            yield Step(seen, choices, time_step, [*ended, *stopped], players.finish(counted))
            tally.waiting += stopped


def play_against(evaluator: Evaluator, opposition: Opposition | None) -> list[Episode]:
    """The opponents that are for evaluation share its episodes."""
    if opposition is None:
        return evaluator.play()
    played, sides = list[Episode](), opposition.evaluated
    for number, side in enumerate(sides):
        played += replace(
            evaluator,
            episodes=max(len(range(number, evaluator.episodes, len(sides))), 1),
            first=evaluator.first + len(played),
            total=evaluator.total or evaluator.episodes,
            opponent=side,
            teams=opposition.teams,
        ).play()
    return played


def play_if_ending(evaluator: Evaluator, opposition: Opposition | None) -> list[Episode]:
    """No episodes if one does not end. A run goes on, as a later policy may end them all."""
    try:
        return play_against(evaluator, opposition)
    except EndlessEpisode:
        return []


class _Tally:
    """Numbers episodes as they begin, each from the share of its copy. The copies in `waiting` get
    no more numbers.
    """

    def __init__(self, shares: list[deque[int]]) -> None:
        self._shares, self._teams = shares, dict[Hashable, int]()
        self.under_way: dict[int, dict[str, Any]] = {}  # by place, fields for its Episode
        self.waiting: list[int] = []

    @property
    def is_done(self) -> bool:
        left = (share for copy, share in enumerate(self._shares) if copy not in self.waiting)
        return not (self.under_way or any(left))

    def begin(self, starts: list[Start]) -> None:
        for place, checksum, team in starts:
            if place in self.under_way:  # it had begun before the reset, and was not reported
                self._give_back(place)
            if place not in self.waiting and (share := self._shares[place % len(self._shares)]):
                number = share.popleft()
                first = team and self._teams.setdefault(team, number)
                self.under_way[place] = {"number": number, "start": checksum, "team": first}

    def count(self, episodes: list[Episode]) -> list[Episode]:
        """Those that have a number."""
        numbered = self.under_way
        return [one._replace(**numbered.pop(one.env)) for one in episodes if one.env in numbered]

    def forget(self, broken: Sequence[int]) -> None:
        """The next episodes take the place of those that were lost with these copies."""
        for place in reversed(list(self.under_way)) if broken else ():
            if place % len(self._shares) in broken:
                self._give_back(place)

    def _give_back(self, place: int) -> None:
        self._shares[place % len(self._shares)].appendleft(self.under_way.pop(place)["number"])


class _Players:
    """Chooses in the copies that begin with the episodes of these `numbers`."""

    def __init__(self, evaluator: Evaluator, envs: Envs, numbers: list[int]) -> None:
        env_spec, seed = evaluator.env_spec, (evaluator.seed, numbers[0])
        sides = [evaluator.player, *filter(None, [evaluator.opponent])]
        noise = Noise(SeedSequence(seed).generate_state(1).item())
        self.runners = [
            SideRunner(side, env_spec, len(numbers), noise, (*seed, seat))
            for seat, side in enumerate(sides)
        ]
        self.env_spec = env_spec
        self.seats = evaluator.opponent and Seats(
            envs, env_spec, evaluator.teams, np.array(numbers)
        )
        networks = [one.policy for side in self.runners for one in side.networks.values()]
        self.acting = Acting(acting_threads(networks))

    def choose(self, time_step: TimeStep) -> tuple[dict[str, Choice], dict[str, Choice]]:
        """Our choices, and the actions to take."""
        choices, actions = {}, {}
        with self.acting:
            for group in self.env_spec.groups:
                step = time_step.groups[group]
                ours = self.seats.players(group, step) == OURS if self.seats else np.array(True)
                choices[group] = actions[group] = self.runners[0].choose(group, step, ours)
                if self.seats:
                    actions[group] = self.runners[1].take_over(group, step, ~ours, choices[group])
        return choices, actions

    def finish(self, episodes: list[Episode]) -> list[Episode]:
        """With their results. In each copy's next game, we play the next team."""
        if not self.seats or self.env_spec.is_scene:
            return episodes
        episodes = list(map(self.seats.with_result, episodes))
        for episode in episodes:
            self.seats.move_on(episode.env)
        return episodes
