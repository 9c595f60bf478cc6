"""Plays whole episodes, to evaluate or show a policy. Nothing is learned."""

import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.random import SeedSequence

from policies.action_selection import Choice, Noise
from policies.errors import UsageError
from policies.spec import EnvSpec
from rollout.envs.adapters import adapt
from rollout.envs.base import Envs, MakeEnv, TimeStep
from rollout.envs.pool import Pool, Slot
from rollout.episodes import Episode, EpisodeTracker, any_whole
from rollout.inference import acting_threads
from rollout.opponents import Opposition, Seats, Side, SideRunner, Teams, Trained
from rollout.process_state import Acting, ProcessState

MOST_COPIES = 24
# Unless the user has set a limit, an episode of more steps is taken never to end.
LONGEST = 100_000
# Keeps these seeds apart from every worker's.
SEED_STREAM = 2


class EndlessEpisode(UsageError):
    """An episode reached `LONGEST`, so its return is not known."""


class Step(NamedTuple):
    """One step of all environments. Those in `ended` begin anew; `counted` are their episodes,
    but for any beyond the number asked for.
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
    one after another. A batched simulator is seeded once, and then resets its own copies.

    An episode is cut after `longest` steps. An `opponent` plays all `teams` but one in each game.
    A given `pool` is played in, and left open. `look` is shown the first environment after its
    reset and after each step.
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
            if self.env_spec.is_scene:
                from rollout.scene_evaluation import scene_steps  # which imports this module

                yield from scene_steps(self, pool)
                return
            envs, shares = adapt(pool, self.env_spec), self._shares(pool)
            if self.exact and not self.env_spec.batched:
                self._skip_to_shares(envs, shares)
            try:
                while any(shares):
                    yield from self._round(pool, envs, shares)
            finally:
                pool.next_seeds = {}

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
        """From one reset of all copies. A copy whose episode is cut waits for the next round."""
        numbers = [share[0] if share else 0 for share in shares]
        players, playing = _Players(self, numbers), np.array([bool(share) for share in shares])
        tracker, starts = EpisodeTracker(self.env_spec, len(shares)), dict[int, int]()
        pool.next_seeds = {
            env: deque(map(self.seed_of, list(share)[1:])) for env, share in enumerate(shares)
        }
        time_step = envs.reset(list(map(self.seed_of, numbers)))
        tracker.begin(time_step)
        cut: list[int] = []
        self.look(pool.envs[0])
        while playing.any():
            choices, actions = players.choose(before := time_step.restarted or time_step)
            for env in (before.live & (tracker.lengths == 0)).nonzero()[0].tolist():
                starts[env] = _checksum(before, env)
            time_step = envs.step(actions)
            self.look(pool.envs[0])
            finished = tracker.add(before.live, time_step)
            pool.credit(len(shares), any_whole(finished))
            endless = self._too_long(tracker.lengths * playing)
            counted = []
            for episode in finished + [tracker.close(env) for env in endless]:
                if playing[env := episode.env]:
                    episode = episode._replace(number=shares[env].popleft(), start=starts[env])
                    counted.append(players.finish(episode))
                    playing[env] = shares[env] and env not in endless
            ended = (~time_step.live).nonzero()[0].tolist() + endless
            yield Step(before.without(cut) if cut else before, choices, time_step, ended, counted)
            cut += endless

    def _too_long(self, lengths: np.ndarray) -> list[int]:
        envs: list[int] = (lengths >= (self.longest or LONGEST)).nonzero()[0].tolist()
        if envs and not self.longest:
            raise EndlessEpisode(
                f"An episode of {self.name} has not ended after {LONGEST:,} steps, so its return "
                "is not known. Set `eval.longest` to the number of steps that are to be scored."
            )
        return envs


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


class _Players:
    """Chooses in the copies that begin with the episodes of these `numbers`."""

    def __init__(self, evaluator: Evaluator, numbers: list[int]) -> None:
        self.env_spec, seed = evaluator.env_spec, (evaluator.seed, numbers[0])
        sides = [evaluator.player, *filter(None, [evaluator.opponent])]
        noise = Noise(SeedSequence(seed).generate_state(1).item())
        self.runners = [
            SideRunner(side, self.env_spec, len(numbers), noise, (*seed, seat))
            for seat, side in enumerate(sides)
        ]
        self.seats = evaluator.opponent and Seats(self.env_spec, evaluator.teams, np.array(numbers))
        networks = [one.policy for side in self.runners for one in side.networks.values()]
        self.acting = Acting(acting_threads(networks))

    def choose(self, time_step: TimeStep) -> tuple[dict[str, Choice], dict[str, Choice]]:
        """Our choices, and the actions to take."""
        choices, actions = {}, {}
        with self.acting:
            for group in self.env_spec.groups:
                group_step = time_step.groups[group]
                ours = self.seats.ours[group].ravel() if self.seats else np.array(True)
                choices[group] = taken = self.runners[0].choose(group, group_step, ours)
                if self.seats:
                    theirs = self.runners[1].choose(group, group_step, ~ours)
                    taken = self.seats.merged(group, taken, theirs)
                actions[group] = taken
        return choices, actions

    def finish(self, episode: Episode) -> Episode:
        if self.seats:
            episode = self.seats.with_result(episode)
            self.seats.move_on(episode.env)
        return episode


def _checksum(time_step: TimeStep, env: int) -> int:
    parts = [part for group_step in time_step.groups.values() for part in group_step.obs.values()]
    rows = [part.reshape(time_step.lanes, len(time_step.live), -1)[0, env] for part in parts]
    return zlib.crc32(b"".join(row.tobytes() for row in rows))
