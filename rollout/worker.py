"""The worker: steps its environments with the latest weights and ships what happened."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from policies.design import Design, Precision, Weights
from policies.model import acting_tensors, make_policies, unpack
from policies.selectors import Noise, greedy
from policies.spec import CLOCK_PART, World
from rollout.actor import Actor
from rollout.batch import Rows, Shipment
from rollout.envs import adapt
from rollout.episodes import Episode, Receipt, Scoreboard
from rollout.exploration import Exploration, ladder_places
from rollout.native import NativeEnvs
from rollout.play import Match, random_play
from rollout.pool import Pool
from rollout.rival import PastSelf
from rollout.tape import Tape, TurnTape, by_environment
from rollout.ticks import Envs, MakeEnv, Seen, Tick
from rollout.watchdog import Watchdog


@dataclass(frozen=True)
class Config:
    """`index` is the worker's place among all. `seed` gives every environment and the choice of
    actions a random stream of their own, and tells this worker's shipments from all others.
    With `step_timeout_s`, an environment that hangs ends this process, and one that raises is
    replaced.
    """

    envs_per_worker: int
    unroll: int
    index: int
    seed: tuple[int, ...]
    step_timeout_s: float | None
    precision: Precision
    self_play: bool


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
        self.policies = make_policies(world, design, config.precision)
        self.actors = {group: Actor(policy, envs) for group, policy in self.policies.items()}
        self.tensors = acting_tensors(self.policies.values())
        self.rival = None
        if config.self_play:
            self.rival = PastSelf(world, make_policies(world, design, config.precision), self.slots)
        self.turns = world.kind == "turns"
        self.tapes: dict[str, Tape | TurnTape] = {
            group: (TurnTape if self.turns else Tape)(config.unroll) for group in world.groups
        }
        self.scoreboard = Scoreboard(world, envs)
        own, *seeds, spare = np.random.SeedSequence(config.seed).generate_state(envs + 2).tolist()
        self.noise, self.serial = Noise(own), 0
        self.watchdog = Watchdog(config.step_timeout_s)
        made = (partial(make_vector, envs), 1) if make_vector else (make_env, envs)
        self.pool = Pool(name, *made, spare if config.step_timeout_s else None, self.watchdog)
        self.envs: Envs
        if make_vector:
            self.envs = NativeEnvs(self.pool, world)
        else:
            self.envs = adapt(self.pool, world, design.reads_state)
        self.clock = np.zeros((envs, 1), np.float32)  # the steps since each episode began
        with ExitStack() as stack, self.watchdog.watching():
            stack.callback(self.close)
            self.tick = self.envs.reset(seeds)
            stack.pop_all()

    def collect(self, weights: Weights, rank: tuple[int, int] = (0, 1)) -> tuple[Shipment, Receipt]:
        """`unroll` rows of each environment. `rank` is this worker's place, and how many exist."""
        began = time.perf_counter()
        unpack(weights.vector, self.tensors)
        if self.rival and weights.opponent:
            self.rival.offer(weights.opponent)
        # Inference mode also spares each small operation its version counting.
        with torch.no_grad(), torch.inference_mode(), self.watchdog.watching():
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
        return shipment, Receipt(steps, weights.version, episodes, seconds, crashes)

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
            for group, actor in self.actors.items():
                past, choice = actor.past, actor.choose(before.groups[group], selectors[group])
                choices[group] = past, choice
                if rival:
                    choice = rival.interject(group, before.groups[group], choice, selectors[group])
                actions[group] = actor.policy.spec.decode(choice.continuous, choice.discrete)
            started = time.perf_counter()
            self.tick = after = self.envs.step(actions)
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
            self.pool.credit(len(self.slots), bool(ended))
            ticks.append(self._joint_row(after))
        return ticks, episodes, stepping_s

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
        """Greedily, in new environments. Under self-play the other side plays at random."""
        unpack(weights.vector, self.tensors)
        opponent = (self.policies, random_play(seed)) if self.rival else None
        described = self.pool.name, self.make_env, self.world, self.policies, greedy
        with self.watchdog.watching():
            return Match(*described, episodes, seed, longest, opponent, self.pool).play()

    def close(self) -> None:
        self.watchdog.close()
        self.pool.close()
