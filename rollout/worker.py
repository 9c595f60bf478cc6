"""The worker: steps its environments with the latest weights and ships what happened."""

import time
from contextlib import ExitStack

import numpy as np
import torch

from policies.design import Design, Weights
from policies.model import acting_tensors, unpack
from policies.policy import Policy
from policies.selectors import Noise
from policies.spec import World
from rollout.actor import Actor
from rollout.batch import Rows, Shipment
from rollout.envs import adapt
from rollout.episodes import Receipt, Scoreboard
from rollout.exploration import Exploration
from rollout.pool import Pool
from rollout.tape import Tape, TurnTape, by_environment
from rollout.ticks import MakeEnv, Tick
from rollout.watchdog import Watchdog


class Worker:
    """Holds `envs` environments, of which `collect` ships `unroll` rows each.

    `index` is its place among the workers. `seed` gives every environment and the choice of
    actions a random stream of their own, and tells this worker's shipments from all others.
    With `step_timeout_s`, an environment that hangs ends this process, and one that raises is
    replaced.
    """

    def __init__(
        self,
        name: str,
        make_env: MakeEnv,
        world: World,
        design: Design,
        exploration: Exploration,
        envs: int,
        unroll: int,
        index: int = 0,
        seed: tuple[int, ...] = (0,),
        step_timeout_s: float | None = None,
    ) -> None:
        self.exploration, self.unroll, self.seed = exploration, unroll, seed
        self.slots = index * envs + np.arange(envs)
        self.actors = {g: Actor(Policy(spec, design), envs) for g, spec in world.groups.items()}
        self.tensors = acting_tensors(actor.policy for actor in self.actors.values())
        self.turns = world.kind == "turns"
        self.tapes: dict[str, Tape | TurnTape] = {
            group: TurnTape(unroll) if self.turns else Tape(unroll) for group in world.groups
        }
        self.scoreboard = Scoreboard(world, envs)
        own, *env_seeds, spare = np.random.SeedSequence(seed).generate_state(envs + 2).tolist()
        self.noise, self.serial = Noise(own), 0
        self.watchdog = Watchdog(step_timeout_s)
        self.pool = Pool(name, make_env, envs, spare if step_timeout_s else None, self.watchdog)
        self.envs = adapt(self.pool, world)
        with ExitStack() as stack, self.watchdog.watching():
            stack.callback(self.pool.close)
            self.tick = self.envs.reset(env_seeds)
            stack.pop_all()

    def collect(self, weights: Weights) -> tuple[Shipment, Receipt]:
        # Inference mode also spares each small operation its version counting.
        with torch.no_grad(), torch.inference_mode(), self.watchdog.watching():
            return self._collect(weights)

    def _collect(self, weights: Weights) -> tuple[Shipment, Receipt]:
        began, stepping_s = time.perf_counter(), 0.0
        unpack(weights.vector, self.tensors)
        selectors = {}
        for group, actor in self.actors.items():
            slots = self.slots.repeat(len(actor.policy.spec.agents))
            selectors[group] = self.exploration.selector(weights.steps, slots, self.noise)
            self.tapes[group].start(self.tick.groups[group], actor.past)

        ticks, episodes = [self.tick._replace(groups={})], []
        while not any(tape.full for tape in self.tapes.values()):
            before, choices, actions = self.tick, {}, {}
            for group, actor in self.actors.items():
                past, choice = actor.past, actor.choose(before.groups[group], selectors[group])
                choices[group] = past, choice
                actions[group] = actor.policy.spec.decode(choice.continuous, choice.discrete)
            started = time.perf_counter()
            self.tick = after = self.envs.step(actions)
            stepping_s += time.perf_counter() - started
            if after.broken:
                before = before.without(after.broken)
                ticks[-1] = ticks[-1]._replace(live=before.live)
            for group, tape in self.tapes.items():
                tape.write(before.groups[group], *choices[group], after.groups[group])
            episodes += (ended := self.scoreboard.add(before.live, after))
            self.pool.credit(len(self.slots), bool(ended))
            ticks.append(Tick({}, after.state, after.live, after.terminated))

        steps = int(np.sum([tick.live for tick in ticks[:-1]]))
        shipment = Shipment(self._rows(ticks), steps, weights.version, self.seed, self.serial)
        self.serial += 1
        crashes, self.pool.crashes = self.pool.crashes, []
        acting_s = time.perf_counter() - began - stepping_s
        return shipment, Receipt(steps, weights.version, episodes, stepping_s, acting_s, crashes)

    def _rows(self, ticks: list[Tick]) -> Rows:
        groups = {g: by_environment(tape.batch, len(self.slots)) for g, tape in self.tapes.items()}
        if self.turns:  # columns keep their own time, so there are no joint rows
            live = np.any([batch.live.any(2) for batch in groups.values()], axis=0)
            return Rows(groups, {}, live, np.zeros_like(live))
        state = {name: np.stack([tick.state[name] for tick in ticks]) for name in ticks[0].state}
        live = np.stack([tick.live for tick in ticks[:-1]])
        return Rows(groups, state, live, np.stack([tick.terminated for tick in ticks[1:]]))

    def close(self) -> None:
        self.pool.close()
