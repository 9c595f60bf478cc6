"""The worker: steps its environments with the latest weights and ships what happened."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, reduce
from typing import Any

import numpy as np

from policies.action_selection import Noise
from policies.config import Exploration, ModelConfig, Weights
from policies.parts import snapshot
from policies.spec import EnvSpec
from rollout.batch import Rollout, Series, map_arrays
from rollout.config import WorkerConfig
from rollout.device.episodes import DeviceEpisodes
from rollout.device.policies import DevicePolicies, acting_device
from rollout.device.tensors import TensorEnvs, can_step
from rollout.envs.adapters import adapt, episode_tracker
from rollout.envs.base import Envs, MakeEnv
from rollout.envs.batched import BatchedEnvs
from rollout.envs.pool import Call, Pool, Slot
from rollout.episodes import Episode, RolloutStats
from rollout.evaluate import MOST_COPIES, play_against
from rollout.evaluation_worker import EvaluationWorker
from rollout.gathering import Gatherer
from rollout.hidden_information import GameWatch
from rollout.inference import Exploring, PolicyRunner, ladder_places
from rollout.limits import costs_of
from rollout.opponents import Opponents, Opposition
from rollout.process_state import ProcessState
from rollout.rows import Rows
from rollout.sampling_trial import EPISODES_PER_COPY, MOST_EPISODES, Trial, sampling_wins

PLAYS_IN_TRAINING = "Evaluation plays in the training environment, whose episode is then cut short."
CLOSES_TRAINING = "Evaluation cannot open a copy beside training's, so those are closed for it."


class Worker(EvaluationWorker):
    """Public: `collect` and `close`. `make_vector(count)` gives a native vector environment."""

    def __init__(
        self,
        *,
        name: str,
        make_env: MakeEnv,
        make_vector: Callable[[int], Any] | None,
        env_spec: EnvSpec,
        model_config: ModelConfig,
        exploration: Exploration,
        config: WorkerConfig,
        opposition: Opposition | None,
        calls: Sequence[Call] = (),
        env_version: int = 0,
    ) -> None:
        super().__init__(env_spec, model_config, config, opposition)
        self.make_env, self.exploration, self.env_version = make_env, exploration, env_version
        self.serial = 0
        self.notices = [self.backend_notice] if self.backend_notice[0] > logging.INFO else []
        self.on_device: DevicePolicies | None = None
        self._failure: Exception | None = None
        copies = config.envs_per_worker
        seed, *seeds, spare = (
            np.random.SeedSequence(config.seed).generate_state(copies + 2).tolist()
        )
        # A worker with a process to itself has no caller whose state it must put back.
        self.process = nullcontext() if config.workers else ProcessState(seed)

        made = partial(make_vector, copies) if make_vector else make_env
        count = 1 if make_vector or env_spec.batched else copies
        slot = Slot(copies, config.index, 0, bool(env_spec.batched))
        replaces = config.workers or env_spec.is_scene  # no debugger can look into a build
        self.pool = Pool(name, made, count, spare if replaces else None, self.watchdog, slot)
        self.pool.calls += calls
        self.pool.needs_final_masks = config.needs_final_masks
        self.envs = self._adapter(is_native=bool(make_vector))
        with ExitStack() as stack:
            stack.callback(self.close)
            self.gatherer = self._gatherer(seed, seeds, spare)
            stack.pop_all()

    def _adapter(self, is_native: bool) -> Envs:
        model_config, info = self.model_config, self.config.info
        if is_native:
            return BatchedEnvs(self.pool, self.env_spec, info)
        is_team, with_state = model_config.team != "none", model_config.reads_state
        return adapt(self.pool, self.env_spec, with_state=with_state, info=info, is_team=is_team)

    def _gatherer(self, seed: int, seeds: list[int], opponents_seed: int) -> Gatherer:
        env_spec, config, envs = self.env_spec, self.config, self.envs
        tracker, policies = episode_tracker(envs, env_spec, len(seeds), config.costs), self.policies
        slots = config.index * len(seeds) + np.arange(len(seeds))
        opponents = None
        if opposition := self.opposition:
            with ProcessState(ours=True):
                opponents = Opponents(
                    envs, env_spec, tracker, opposition, self.make_policies, slots, opponents_seed
                )
        with self.process, self.watchdog.watching():
            time_step = envs.reset(seeds)
        with ProcessState(ours=True):
            if device := acting_device(config.device, envs):
                self.on_device = DevicePolicies(
                    env_spec, self.model_config, config.precision, device
                )
                policies, does = self.on_device.policies, "act"
                if isinstance(envs, BatchedEnvs) and not opponents and can_step(envs, device):
                    envs, does = TensorEnvs(envs, device), "act and gather"
                    time_step, tracker = envs.current, DeviceEpisodes(envs, config.costs)
                self.notices.append((logging.INFO, f"Workers {does} on {device}."))

            noise, in_tensors = Noise(seed, device), isinstance(envs, TensorEnvs)
            runners = {
                group: PolicyRunner(policy, policy.spec.agents, len(seeds), noise, in_tensors)
                for group, policy in policies.items()
            }
            self_play = bool(self.opposition and self.opposition.self_play)
            is_game = len(env_spec.agents) > 1 and not env_spec.pooled
            return Gatherer(
                pool=self.pool,
                envs=envs,
                time_step=time_step,
                runners=runners,
                new_rows=partial(Rows, env_spec, self.model_config, config, runners),
                tracker=tracker,
                opponents=opponents,
                is_team=self.model_config.team != "none",
                game=GameWatch(env_spec, self_play) if is_game else None,
                episodes_per_start=config.episodes_per_start,
                seed=seed,
            )

    def collect(
        self, weights: Weights, rank: tuple[int, int] = (0, 1)
    ) -> tuple[Rollout, RolloutStats]:
        """`unroll` rows of each environment. `rank` is this worker's place, and how many exist."""
        if self._failure:
            raise self._failure
        began, config, gatherer = time.perf_counter(), self.config, self.gatherer
        tracker, opponents = gatherer.tracker, gatherer.opponents
        if self.on_device:
            self.on_device.load(weights.vector)
        else:
            self.load(weights)
        if opponents and weights.opponent:
            opponents.offer(weights.opponent)
        tracker.catch_up(weights.steps)
        places = ladder_places(*rank, config.envs_per_worker)
        exploring = Exploring(
            self.exploration, weights.steps, places, config.with_log_prob, for_update=True
        )

        steps_before = tracker.steps
        with self.process, self.watchdog.watching():
            playing = time.perf_counter()
            rows, episodes = gatherer.gather(exploring)
            playing_s = time.perf_counter() - playing
        if not isinstance(rows.live, np.ndarray) and rows.live.device.type != config.keeps_on:
            rows = map_arrays(snapshot, rows)

        steps, games = tracker.steps - steps_before, opponents.games() if opponents else ()
        origin = weights.version, config.seed, self.serial
        rollout = Rollout(rows, steps, *origin, games, self.env_version)
        if config.costs:
            costs = np.array([costs_of(episodes, name) for name in config.costs])
            rollout = rollout._replace(costs=costs.T.copy())
        self.serial += 1
        crashes, self.pool.crashes = self.pool.crashes, []
        notices, self.notices = self.notices, []
        seconds = {
            "stepping_s": gatherer.stepping_s,
            "acting_s": playing_s - gatherer.stepping_s,
            "shipping_s": time.perf_counter() - began - playing_s,
        }
        return rollout, RolloutStats(
            steps,
            weights.version,
            episodes,
            seconds,
            crashes,
            notices=tuple(notices),
            env_version=self.env_version,
            under_way=tracker.under_way(config.index, config.seed),
            hidden_information=bool(gatherer.game and gatherer.game.found),
            statistics=tracker.take_statistics(),
        )

    def collect_series(
        self, weights: Weights, rank: tuple[int, int], count: int
    ) -> tuple[Series, RolloutStats]:
        rollouts, stats = zip(*(self.collect(weights, rank) for _ in range(count)), strict=True)
        return list(rollouts), reduce(RolloutStats.then, stats)

    @contextmanager
    def copies_to_play(
        self, make_env: MakeEnv | None, envs: int | None, seed: int
    ) -> Iterator[tuple[Pool, int]]:
        """New copies, beside training's. Where only one may exist, or no other can be made, it
        lends training's own, or for another `make_env` closes those first.
        """
        with self.process, ProcessState(seed), self.watchdog.watching():
            with self.pool.beside(make_env or self.make_env, MOST_COPIES, seed) as beside:
                if self._opens(beside, seed, asked=bool(make_env or envs)):
                    yield beside, envs or 1
                    return
            self.gatherer.cut()
            if not make_env or self.pool.can_become(make_env):
                self.notices.append((logging.INFO, PLAYS_IN_TRAINING))
                with self.pool.changed(make_env) if make_env else nullcontext():
                    yield self.pool, 1
                return
            self.notices.append((logging.INFO, CLOSES_TRAINING))
            self.pool.close()
            with self.pool.beside(make_env, MOST_COPIES, seed) as alone:
                yield alone, envs or 1
            self.gatherer.reset()

    def try_sampling(
        self, weights: Weights, trial: Trial, envs: int, last: bool, may_cut: bool
    ) -> bool | None:
        """Whether sampling earns more than greedy play, or None if there is no copy to play in.

        The `last` trial takes training's copies, which are done with. An earlier one opens up to
        `envs` new ones, and if it cannot, takes training's only if it `may_cut` their episodes.
        """
        self.load(weights)
        most = self.config.envs_per_worker if last else envs

        def play(pool: Pool, greedy: bool, first: int, count: int, longest: int) -> list[Episode]:
            match = self.evaluator(
                pool,
                greedy,
                episodes=count,
                seed=trial.seed,
                longest=longest,
                first=first,
                total=MOST_EPISODES,
                envs=min(most, count // EPISODES_PER_COPY + 1),
                exact=False,
            )
            return play_against(match, self.opposition)

        with self.process, ProcessState(trial.seed), self.watchdog.watching():
            with self.pool.beside(self.make_env, MOST_COPIES, trial.seed) as beside:
                if (self._is_native or not last) and self._opens(beside, trial.seed, asked=False):
                    return sampling_wins(trial, partial(play, beside))
            if not (last or may_cut):
                return None
            self.gatherer.cut()
            return sampling_wins(trial, partial(play, self.pool))

    @property
    def _is_native(self) -> bool:
        """Whether it steps the native vector form of a single environment."""
        return isinstance(self.envs, BatchedEnvs) and not self.env_spec.batched

    def _opens(self, beside: Pool, seed: int, asked: bool) -> bool:
        """Unless it is `asked` for, no copy is made beside the only one that training has."""
        may = not self.env_spec.batched and (asked or self.config.envs_per_worker > 1)
        return self._is_native or (may and beside.can_open(0, seed % 2**32))

    def call_deferred(self, method: str, *args: Any) -> None:
        """For a call whose result nobody reads. Its error is raised by the next `collect`."""
        try:
            getattr(self, method)(*args)
        except Exception as error:
            self._failure = error

    def change_env(self, make_env: MakeEnv, env_version: int) -> None:
        """From now on it plays other environments, of the same spaces."""
        self.make_env, self.env_version = make_env, env_version
        with self.process, self.watchdog.watching():
            self.gatherer.cut()
            self.pool.change(make_env)
            self.gatherer.reset()

    def call_envs(self, call: Call, keep: bool) -> list[Any]:
        with self.process, self.watchdog.watching():
            results = self.pool.call(call)
        if keep:
            self.pool.calls.append(call)
        return results

    def explore(self, exploration: Exploration) -> None:
        self.exploration = exploration

    def close(self) -> None:
        super().close()
        with self.process:
            self.pool.close()
