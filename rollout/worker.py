"""The worker: steps its environments with the latest weights and ships what happened."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from policies.design import Design, Precision, Weights
from policies.model import acting_tensors, make_policies, unpack
from policies.selectors import Noise, greedy
from policies.spec import CLOCK_PART, World
from rollout.actor import Actor, acting_threads
from rollout.batch import Rows, Shipment
from rollout.envs import adapt
from rollout.episodes import Episode, Receipt, Scoreboard
from rollout.exploration import Exploration, ladder_places
from rollout.horizon import HorizonWatch
from rollout.native import NativeEnvs
from rollout.play import MOST_SLOTS, Match, random_play
from rollout.pool import Pool
from rollout.process_state import Acting, ProcessState
from rollout.rival import PastSelf
from rollout.tape import Tape, TurnTape, by_environment
from rollout.ticks import Envs, MakeEnv, Seen, Tick
from rollout.watchdog import Watchdog


@dataclass(frozen=True)
class Config:
    """`index` is the worker's place among all. `seed` gives every environment and the choice of
    actions a random stream of their own, and tells this worker's shipments from all others.
    In a process of its own, as with `workers` above 0, an environment that raises is replaced, and
    one that hangs for `step_timeout_s` ends the process. Otherwise both end the run.
    """

    envs_per_worker: int
    unroll: int
    index: int
    seed: tuple[int, ...]
    step_timeout_s: float | None
    precision: Precision
    self_play: bool
    workers: int


class Worker:
    """Public: `collect` and `close`. `make_vector(count)` gives a native vector environment."""

    def __init__(
        self,
        name: str,
        make_env: MakeEnv,
        make_vector: Callable[[int], Any] | None,
        world: World,
        design: Design,
        exploration: Exploration,
        config: Config,
    ) -> None:
        self.make_env, self.world, self.design = make_env, world, design
        self.exploration, self.config = exploration, config
        envs = config.envs_per_worker
        self.slots = config.index * envs + np.arange(envs)
        with ProcessState(ours=True):
            self.policies = make_policies(world, design, config.precision)
            self.rival = None
            if config.self_play:
                past = make_policies(world, design, config.precision)
                self.rival = PastSelf(world, past, self.slots)
        self.actors = {group: Actor(policy, envs) for group, policy in self.policies.items()}
        self.acting = Acting(acting_threads(self.policies.values()))
        self.tensors = acting_tensors(self.policies.values())
        self.turns = world.kind == "turns"
        self.tapes: dict[str, Tape | TurnTape] = {
            group: (TurnTape if self.turns else Tape)(config.unroll) for group in world.groups
        }
        self.scoreboard = Scoreboard(world, envs)
        self.horizon = None if design.clock else HorizonWatch()
        own, *seeds, spare = np.random.SeedSequence(config.seed).generate_state(envs + 2).tolist()
        self.noise, self.serial = Noise(own), 0
        # A worker with a process to itself has no caller whose state it must put back.
        self.process = nullcontext() if config.workers else ProcessState(own)
        self.reseeding = np.random.default_rng(own)
        self.must_reset = False  # true once evaluation has played in our environments
        self.notices: list[tuple[int, str]] = []
        self.watchdog = Watchdog(config.step_timeout_s, interrupts=not config.workers)
        made = (partial(make_vector, envs), 1) if make_vector else (make_env, envs)
        self.pool = Pool(name, *made, spare if config.workers else None, self.watchdog)
        self.envs: Envs
        if make_vector:
            self.envs = NativeEnvs(self.pool, world)
        else:
            self.envs = adapt(self.pool, world, design.reads_state)
        self.clock = np.zeros((envs, 1), np.float32)  # the steps since each episode began
        with ExitStack() as stack:
            stack.callback(self.close)
            with self.process, self.watchdog.watching():
                self.tick = self.envs.reset(seeds)
            stack.pop_all()

    def collect(self, weights: Weights, rank: tuple[int, int] = (0, 1)) -> tuple[Shipment, Receipt]:
        """`unroll` rows of each environment. `rank` is this worker's place, and how many exist."""
        began = time.perf_counter()
        unpack(weights.vector, self.tensors)
        if self.rival and weights.opponent:
            self.rival.offer(weights.opponent)
        with self.process, self.watchdog.watching():
            playing = time.perf_counter()
            ticks, episodes, stepping_s = self._play(weights.steps, rank)
            playing_s = time.perf_counter() - playing
        steps = int(np.sum([tick.live for tick in ticks[:-1]]))
        origin = weights.version, self.config.seed, self.serial
        games = self.rival.games(episodes) if self.rival else ()
        shipment = Shipment(self._rows(ticks), steps, *origin, games)
        self.serial += 1
        crashes, self.pool.crashes = self.pool.crashes, []
        seconds = {"stepping_s": stepping_s, "acting_s": playing_s - stepping_s}
        seconds["shipping_s"] = time.perf_counter() - began - playing_s
        notices, self.notices = self.notices, []
        if self.horizon and self.horizon.warning:
            notices.append((logging.WARNING, self.horizon.warning))
            self.horizon = None
        return shipment, Receipt(steps, weights.version, episodes, seconds, crashes, tuple(notices))

    def _play(self, steps: int, rank: tuple[int, int]) -> tuple[list[Tick], list[Episode], float]:
        selectors, rival = {}, self.rival
        places = ladder_places(*rank, len(self.slots))
        for group, actor in self.actors.items():
            own = places.repeat(len(actor.policy.spec.agents))
            selectors[group] = self.exploration.selector(steps, own, self.noise)
            self.tapes[group].start(self._with_clock(self.tick.groups[group]), actor.past)

        ticks, episodes, stepping_s = [self._joint_row(self.tick)], list[Episode](), 0.0
        while not any(tape.full for tape in self.tapes.values()):
            before, choices, actions = self.tick, {}, {}
            with self.acting:
                for group, actor in self.actors.items():
                    seen, select = before.groups[group], selectors[group]
                    past, choice = actor.past, actor.choose(seen, select)
                    choices[group] = past, choice
                    if rival:
                        choice = rival.interject(group, seen, choice, select)
                    actions[group] = actor.policy.spec.decode(choice.continuous, choice.discrete)
            started = time.perf_counter()
            self.tick = after = self._reset() if self.must_reset else self.envs.step(actions)
            stepping_s += time.perf_counter() - started
            if after.broken:
                before = before.without(after.broken)
                ticks[-1] = ticks[-1]._replace(live=before.live)
            if self.design.clock:
                self.clock = (self.clock + 1) * before.live[:, None]
            for group, tape in self.tapes.items():
                seen = self._with_clock(after.groups[group])
                tape.write(before.groups[group], *choices[group], seen)
            ended = self.scoreboard.add(before.live, after)
            episodes += map(rival.judged, ended) if rival else ended
            if self.horizon:
                self.horizon.add(before, after, ended, self.scoreboard.lengths)
            self.pool.credit(len(self.slots), bool(ended))
            ticks.append(self._joint_row(after))
        return ticks, episodes, stepping_s

    def _reset(self) -> Tick:
        """With new seeds, or training would repeat the episodes that follow evaluation's."""
        self.must_reset = False
        return self.envs.reset(self.reseeding.integers(2**32, size=len(self.slots)).tolist())

    def _with_clock(self, seen: Seen) -> Seen:
        """Only the learner gets the clock, so it is added on the way into the batch."""
        if not self.design.clock:
            return seen
        clock = self.clock.repeat(len(seen.live) // len(self.clock), axis=0)
        return seen._replace(obs=seen.obs | {CLOCK_PART: clock})

    def _joint_row(self, tick: Tick) -> Tick:
        """What belongs to the environments as a whole, and to no group."""
        timed = self.design.clock and self.design.reads_state
        state = tick.state | {CLOCK_PART: self.clock} if timed else tick.state
        return Tick({}, state, tick.live, tick.terminated)

    def _rows(self, ticks: list[Tick]) -> Rows:
        groups = {g: by_environment(tape.batch, len(self.slots)) for g, tape in self.tapes.items()}
        if self.rival:
            groups = {group: self.rival.without(group, batch) for group, batch in groups.items()}
        if self.turns:  # columns keep their own time, so there are no joint rows
            live = np.any([batch.live.any(2) for batch in groups.values()], axis=0)
            return Rows(groups, {}, live, np.zeros_like(live))
        state = {name: np.stack([tick.state[name] for tick in ticks]) for name in ticks[0].state}
        live = np.stack([tick.live for tick in ticks[:-1]])
        return Rows(groups, state, live, np.stack([tick.terminated for tick in ticks[1:]]))

    def evaluate(self, weights: Weights, episodes: int, seed: int, longest: int) -> list[Episode]:
        """Greedily. Under self-play the other side plays at random.

        It plays in new copies, at most as many as training has. Where only one copy may exist, or
        no other can be made, it plays in training's own.
        """
        unpack(weights.vector, self.tensors)
        opponent = (self.policies, random_play(seed)) if self.rival else None
        described = self.pool.name, self.make_env, self.world, self.policies, greedy
        match = partial(Match, *described, episodes, seed, longest, opponent)
        beside = self.pool.beside(self.make_env, MOST_SLOTS, seed)
        with self.process, ProcessState(seed), self.watchdog.watching(), beside:
            envs = len(self.slots)
            if isinstance(self.envs, NativeEnvs) or (envs > 1 and beside.can_open(0, seed % 2**32)):
                return match(beside, envs=envs).play()
            self._cut_episodes()
            return match(self.pool, envs=1).play()

    def _cut_episodes(self) -> None:
        """Ends training's episodes as a time limit would, but does not count them."""
        every = range(len(self.slots))
        self.tick, self.must_reset = self.tick.without(every), True
        for env in every:
            self.scoreboard.close(env)
        message = "Evaluation plays in the training environment, whose episode is then cut short."
        self.notices.append((logging.INFO, message))

    def close(self) -> None:
        self.watchdog.close()
        with self.process:
            self.pool.close()
