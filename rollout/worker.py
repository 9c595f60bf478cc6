"""The worker: steps its environments with the latest weights and ships what happened."""

import logging
import operator
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from policies.action_selection import Noise
from policies.backends.compiled import choose_backend
from policies.config import Backend, Exploration, ModelConfig, Precision, Weights
from policies.model import acting_tensors, make_policies, unpack
from policies.parts import snapshot
from policies.spec import CLOCK_PART, EnvSpec
from rollout.batch import Batch, MultiAgentBatch, Rollout, map_arrays
from rollout.buffer import RestartBuffer, RolloutBuffer, TurnBuffer, by_environment
from rollout.compiled_inference import compiled_chooser
from rollout.device.gathering import DeviceGatherer, can_gather
from rollout.device.policies import DevicePolicies, acting_device
from rollout.envs.adapters import adapt
from rollout.envs.base import Envs, GroupStep, MakeEnv, TimeStep, blame
from rollout.envs.batched import BatchedEnvs
from rollout.envs.pool import Call, Pool, Slot
from rollout.envs.watchdog import Watchdog
from rollout.episodes import Episode, EpisodeTracker, RolloutStats
from rollout.evaluate import MOST_COPIES, Evaluator, any_whole, play_against, play_if_ending
from rollout.exploration import ladder_places, selector
from rollout.hidden_information import GameWatch
from rollout.inference import PolicyRunner, acting_threads
from rollout.opponents import Opponents, Opposition, Trained
from rollout.process_state import Acting, ProcessState
from rollout.sampling_trial import EPISODES_PER_COPY, MOST_EPISODES, Trial, sampling_wins
from rollout.time_limits import TimeLimits


@dataclass(frozen=True)
class WorkerConfig:
    """`index` is the worker's place among all. `seed` gives every environment and the choice of
    actions a random stream of their own, and tells this worker's rollouts from all others.
    In a process of its own, as with `workers` above 0, an environment that raises is replaced, and
    one that hangs for `step_timeout_s` ends the process. Otherwise both end the run.
    `with_log_prob` may be off where the learner reads no log-probabilities, as from a replay.
    `device` is where it acts, and `auto` is that of its simulator's tensors. A rollout that was
    gathered on a device of the type `keeps_on` stays there. With `needs_final_masks`, the learner
    bootstraps through the legal actions, so a truncation without a mask is refused.
    """

    envs_per_worker: int
    unroll: int
    index: int
    seed: tuple[int, ...]
    step_timeout_s: float | None
    precision: Precision
    workers: int
    with_log_prob: bool = True
    backend: Backend = "auto"
    device: str = "auto"
    keeps_on: str | None = None
    needs_final_masks: bool = False


class Worker:
    """Public: `collect` and `close`. `make_vector(count)` gives a native vector environment."""

    def __init__(
        self,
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
        self.env_version = env_version
        self._failure: Exception | None = None
        self.make_env, self.env_spec, self.model_config = make_env, env_spec, model_config
        self.exploration, self.config = exploration, config
        envs = config.envs_per_worker
        self.slots = config.index * envs + np.arange(envs)
        compiled, notice = choose_backend(config.backend)
        seed, *seeds, spare = np.random.SeedSequence(config.seed).generate_state(envs + 2).tolist()
        self.opposition, self.opponent = opposition, None
        with ProcessState(ours=True):
            make = partial(make_policies, env_spec, model_config, config.precision, compiled)
            self.policies = make()
            if opposition:
                self.opponent = Opponents(env_spec, opposition, make, self.slots, spare)
        self.runners = {
            group: PolicyRunner(policy, envs) for group, policy in self.policies.items()
        }
        self.acting = Acting(acting_threads(self.policies.values()))
        self.tensors = acting_tensors(self.policies.values())
        self.turns = env_spec.kind == "turns"
        self.restarts = bool(env_spec.batched and env_spec.batched.restarts)
        buffer = TurnBuffer if self.turns else RestartBuffer if self.restarts else RolloutBuffer
        self.buffers: dict[str, Any] = {group: buffer(config.unroll) for group in env_spec.groups}
        self.episode_tracker = EpisodeTracker(env_spec, envs)
        self_play = bool(opposition and opposition.self_play)
        self.game = GameWatch(env_spec, self_play) if len(env_spec.agents) > 1 else None
        self.time_limits = TimeLimits()
        self.noise, self.serial = Noise(seed), 0
        # A worker with a process to itself has no caller whose state it must put back.
        self.process = nullcontext() if config.workers else ProcessState(seed)
        self.reseeding = np.random.default_rng(seed)
        self.must_reset = False  # true once evaluation has played in our environments
        self.notices = [notice] if notice[0] > logging.INFO else []
        self.watchdog = Watchdog(config.step_timeout_s, interrupts=not config.workers)
        made = partial(make_vector, envs) if make_vector else make_env
        count = 1 if make_vector or env_spec.batched else envs
        slot = Slot(envs, config.index, 0, bool(env_spec.batched))
        self.pool = Pool(name, made, count, spare if config.workers else None, self.watchdog, slot)
        self.pool.calls += calls
        self.pool.needs_final_masks = config.needs_final_masks
        self.envs: Envs
        if make_vector:
            self.envs = BatchedEnvs(self.pool, env_spec)
        else:
            self.envs = adapt(self.pool, env_spec, model_config.reads_state)
        self.clock = np.zeros((envs, 1), np.float32)  # the steps since each episode began
        with ExitStack() as stack:
            stack.callback(self.close)
            with self.process, self.watchdog.watching():
                self.time_step = self.envs.reset(seeds)
            self.episode_tracker.begin(self.time_step)
            self.on_device: DevicePolicies | None = None
            self.gatherer: DeviceGatherer | None = None
            if device := acting_device(config.device, self.envs):
                self._act_on(device, seed)
            stack.pop_all()

    def _act_on(self, device: torch.device, seed: int) -> None:
        with ProcessState(ours=True):
            described = self.env_spec, self.model_config, self.config.precision
            self.on_device = networks = DevicePolicies(*described, device, seed)
            self.acting = Acting(acting_threads(self.policies.values()))  # the GPU's precisions
        for group, runner in self.runners.items():
            runner.forward = partial(networks.forward_for_host, group, runner.policy)
        message, envs = f"Workers act on {device}.", self.envs
        if isinstance(envs, BatchedEnvs) and not self.opponent and can_gather(envs, device):
            sizes = self.config.unroll, self.model_config.clock
            self.gatherer = DeviceGatherer(envs, networks, self.runners, self.acting, *sizes)
            message = f"Workers act and gather on {device}."
        self.notices.append((logging.INFO, message))

    def collect(
        self, weights: Weights, rank: tuple[int, int] = (0, 1)
    ) -> tuple[Rollout, RolloutStats]:
        """`unroll` rows of each environment. `rank` is this worker's place, and how many exist."""
        if self._failure:
            raise self._failure
        began = time.perf_counter()
        unpack(weights.vector, self.tensors)
        if self.on_device:
            self.on_device.load(weights.vector)
        if self.opponent and weights.opponent:
            self.opponent.offer(weights.opponent)
        self.episode_tracker.catch_up(weights.steps)
        with self.process, self.watchdog.watching():
            playing = time.perf_counter()
            places = ladder_places(*rank, len(self.slots))
            if self.gatherer:
                rows, steps, episodes = self._gather(self.gatherer, weights.steps, places)
                stepping_s, playing_s = self.gatherer.stepping_s, time.perf_counter() - playing
            else:
                joint_rows, episodes, stepping_s = self._play(weights.steps, places)
                playing_s = time.perf_counter() - playing
                rows = self._rows(joint_rows)
                steps = int(np.sum([row.live for row in joint_rows[:-1]]))
        origin = weights.version, self.config.seed, self.serial
        games = self.opponent.games() if self.opponent else ()
        rollout = Rollout(rows, steps, *origin, games, self.env_version)
        self.serial += 1
        crashes, self.pool.crashes = self.pool.crashes, []
        seconds = {"stepping_s": stepping_s, "acting_s": playing_s - stepping_s}
        seconds["shipping_s"] = time.perf_counter() - began - playing_s
        notices, self.notices = self.notices, []
        return rollout, RolloutStats(
            steps,
            weights.version,
            episodes,
            seconds,
            crashes,
            notices=tuple(notices),
            env_version=self.env_version,
            under_way=self.episode_tracker.under_way(self.config.index, self.config.seed),
            hidden_information=bool(self.game and self.game.found),
        )

    def _gather(
        self, gatherer: DeviceGatherer, steps: int, places: np.ndarray
    ) -> tuple[MultiAgentBatch, int, list[Episode]]:
        if self.must_reset:
            self.episode_tracker.begin(self._reset())
            gatherer.restart()
        error = gatherer.play(self.exploration, steps, places, self.config.with_log_prob)
        episodes: list[Episode] = []
        with blame(self.pool.name, [None]):
            for stepped, time_step in gatherer.steps_played():
                episodes += (ended := self.episode_tracker.add(stepped, time_step))
                self.pool.credit(len(self.slots), any_whole(ended))
        if error:
            replaced = gatherer.host.replace(error)
            episodes += self.episode_tracker.add(np.zeros(len(self.slots), bool), replaced)
            gatherer.restart()
        if self.game:
            self.game.add_episodes(episodes)
        groups = {g: by_environment(one, len(self.slots)) for g, one in gatherer.take().items()}
        if self.restarts:
            groups = self.time_limits.settle(groups)
        rows = self._in_columns_time(groups)
        count = int(rows.live.sum().cpu()) + self.time_limits.left_out
        if rows.live.device.type != self.config.keeps_on:
            rows = map_arrays(snapshot, rows)
        return rows, count, episodes

    def _play(self, steps: int, places: np.ndarray) -> tuple[list[TimeStep], list[Episode], float]:
        selectors, choosers, opponent = {}, {}, self.opponent
        for group, runner in self.runners.items():
            by_agent = places.repeat(len(runner.policy.spec.agents))
            how = self.exploration, steps, by_agent, self.noise, self.config.with_log_prob
            selectors[group] = selector(*how)
            choosers[group] = None if self.on_device else compiled_chooser(runner.policy, *how)
            self.buffers[group].start(self._with_clock(self.time_step.groups[group]), runner.state)

        joint_rows, episodes, stepping_s = [self._joint_row(self.time_step)], list[Episode](), 0.0
        acting = self.acting if opponent or not all(choosers.values()) else nullcontext()
        full = any(buffer.full for buffer in self.buffers.values())
        while not full:
            before, choices, actions = self.time_step, {}, {}
            with acting:
                for group, runner in self.runners.items():
                    group_step, select = before.groups[group], selectors[group]
                    state, choose = runner.state, choosers[group]
                    choice = choose(group_step) if choose else runner.choose(group_step, select)
                    choices[group] = state, choice
                    if opponent:
                        choice = opponent.merge_actions(group, group_step, choice, select)
                    actions[group] = choice
            started = time.perf_counter()
            self.time_step = after = self._reset() if self.must_reset else self.envs.step(actions)
            stepping_s += time.perf_counter() - started
            if after.broken:
                before = before.without(after.broken)
                joint_rows[-1] = joint_rows[-1]._replace(live=before.live)
            if self.model_config.clock:
                self.clock = (self.clock + 1) * before.live[:, None]
            for group, buffer in self.buffers.items():
                acted = before.groups[group]
                if opponent:
                    acted = opponent.only_ours(group, acted)
                buffer.write(acted, *choices[group], self._with_clock(after.groups[group]))
            if after.restarted:
                self._restart(after.restarted)
            for buffer in self.buffers.values():
                full |= buffer.full
            ended = self.episode_tracker.add(before.live, after)
            if self.game:
                self.game.add_moves(before, actions, after)
                self.game.add_episodes(ended)
            episodes += map(opponent.finish, ended) if opponent else ended
            self.pool.credit(len(self.slots), bool(ended) and any_whole(ended))
            joint_rows.append(self._joint_row(self.time_step))
        return joint_rows, episodes, stepping_s

    def _restart(self, restarted: TimeStep) -> None:
        self.clock = self.clock * self.time_step.live[:, None]
        self.time_step = restarted
        for group, buffer in self.buffers.items():
            buffer.restart(self._with_clock(restarted.groups[group]))

    def _reset(self) -> TimeStep:
        """With new seeds, or training would repeat the episodes that follow evaluation's."""
        self.must_reset = False
        return self.envs.reset(self.reseeding.integers(2**32, size=len(self.slots)).tolist())

    def _with_clock(self, group_step: GroupStep) -> GroupStep:
        """Only the learner gets the clock, so it is added on the way into the batch."""
        if not self.model_config.clock:
            return group_step
        clock = self.clock.repeat(len(group_step.live) // len(self.clock), axis=0)
        return group_step._replace(obs=group_step.obs | {CLOCK_PART: clock})

    def _joint_row(self, time_step: TimeStep) -> TimeStep:
        """What belongs to the environments as a whole, and to no group."""
        timed = self.model_config.clock and self.model_config.reads_state
        state = time_step.state | {CLOCK_PART: self.clock} if timed else time_step.state
        return TimeStep({}, state, time_step.live, time_step.terminated)

    def _rows(self, joint_rows: list[TimeStep]) -> MultiAgentBatch:
        for buffer in self.buffers.values() if self.restarts else ():
            buffer.pad()
        groups = {
            g: by_environment(buffer.batch, len(self.slots)) for g, buffer in self.buffers.items()
        }
        if self.restarts:
            return self._in_columns_time(self.time_limits.settle(groups))
        if self.turns:  # columns keep their own time, so there are no joint rows
            live = np.any([batch.live.any(2) for batch in groups.values()], axis=0)
            return MultiAgentBatch(groups, {}, live, np.zeros_like(live))
        state = {
            name: np.array([row.state[name] for row in joint_rows]) for name in joint_rows[0].state
        }
        live = np.array([row.live for row in joint_rows[:-1]])
        if self.env_spec.kind == "parallel":
            groups = self.time_limits.settle(groups)
            live &= np.any([batch.live.any(2) for batch in groups.values()], axis=0)
        return MultiAgentBatch(
            groups, state, live, np.array([row.terminated for row in joint_rows[1:]])
        )

    def _in_columns_time(self, groups: dict[str, Batch]) -> MultiAgentBatch:
        """For a batched simulator, where all agents of a copy keep the same time."""
        batches = list(groups.values())
        timed = self.model_config.clock and self.model_config.reads_state
        state = {CLOCK_PART: batches[0].obs[CLOCK_PART][:, :, 0]} if timed else {}
        live = reduce(operator.or_, [batch.live.any(2) for batch in batches])
        ends = reduce(operator.and_, [batch.terminated.all(2) for batch in batches])
        return MultiAgentBatch(groups, state, live, ends)

    def evaluate(
        self,
        weights: Weights,
        episodes: int,
        seed: int,
        longest: int | None,
        make_env: MakeEnv | None = None,
        envs: int | None = None,
        greedy: bool = True,
    ) -> list[Episode]:
        """In a game, against the opponents that are for evaluation. If an episode does not end,
        there are none.

        It plays in up to `envs` new copies. Where only one copy may exist, or no other can be made,
        it plays in training's own, or for another `make_env` closes those first.
        """
        unpack(weights.vector, self.tensors)

        def play(pool: Pool, copies: int) -> list[Episode]:
            evaluator = Evaluator(
                name=pool.name,
                make_env=make_env or self.make_env,
                env_spec=self.env_spec,
                player=Trained(self.policies, greedy),
                episodes=episodes,
                seed=seed,
                longest=longest,
                envs=copies,
                pool=pool,
            )
            return play_if_ending(evaluator, self.opposition)

        with self.process, ProcessState(seed), self.watchdog.watching():
            with self.pool.beside(make_env or self.make_env, MOST_COPIES, seed) as beside:
                if self._opens(beside, seed, asked=bool(make_env or envs)):
                    return play(beside, envs or 1)
            self._cut_episodes()
            message = (
                "Evaluation plays in the training environment, whose episode is then cut short."
            )
            if make_env:
                message = (
                    "Evaluation cannot open a copy beside training's, so those are closed for it."
                )
            self.notices.append((logging.INFO, message))
            if not make_env:
                return play(self.pool, 1)
            self.pool.close()
            with self.pool.beside(make_env, MOST_COPIES, seed) as alone:
                played = play(alone, envs or 1)
            self._reopen()
            return played

    def try_sampling(
        self, weights: Weights, trial: Trial, envs: int, last: bool, may_cut: bool
    ) -> bool | None:
        """Whether sampling earns more than greedy play, or None if there is no copy to play in.

        The `last` trial takes training's copies, which are done with. An earlier one opens up to
        `envs` new ones, and if it cannot, takes training's only if it `may_cut` their episodes.
        """
        unpack(weights.vector, self.tensors)

        def play(pool: Pool, greedy: bool, first: int, count: int, longest: int) -> list[Episode]:
            evaluator = Evaluator(
                name=pool.name,
                make_env=self.make_env,
                env_spec=self.env_spec,
                player=Trained(self.policies, greedy),
                episodes=count,
                seed=trial.seed,
                longest=longest,
                first=first,
                total=MOST_EPISODES,
                envs=min(len(self.slots) if last else envs, count // EPISODES_PER_COPY + 1),
                exact=False,
                pool=pool,
            )
            return play_against(evaluator, self.opposition)

        with self.process, ProcessState(trial.seed), self.watchdog.watching():
            with self.pool.beside(self.make_env, MOST_COPIES, trial.seed) as beside:
                if (self._is_native or not last) and self._opens(beside, trial.seed, asked=False):
                    return sampling_wins(trial, partial(play, beside))
            if not (last or may_cut):
                return None
            self._cut_episodes()
            return sampling_wins(trial, partial(play, self.pool))

    @property
    def _is_native(self) -> bool:
        """Whether it steps the native vector form of a single environment."""
        return isinstance(self.envs, BatchedEnvs) and not self.env_spec.batched

    def _opens(self, beside: Pool, seed: int, asked: bool) -> bool:
        """Unless it is `asked` for, no copy is made beside the only one that training has."""
        may = not self.env_spec.batched and (asked or len(self.slots) > 1)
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
            self._cut_episodes()
            self.pool.change(make_env)
            self._reopen()

    def call_envs(self, call: Call, keep: bool) -> list[Any]:
        with self.process, self.watchdog.watching():
            results = self.pool.call(call)
        self.pool.calls += [call] * keep
        return results

    def explore(self, exploration: Exploration) -> None:
        self.exploration = exploration

    def _cut_episodes(self) -> None:
        """Ends training's episodes as a time limit would, but does not count them."""
        every = range(len(self.slots))
        self.time_step, self.must_reset = self.time_step.without(every), True
        self.episode_tracker.cut()

    def _reopen(self) -> None:
        """The next rollout still begins with the final rows of the episodes that were cut."""
        self._reset()
        self.must_reset = True

    def close(self) -> None:
        self.watchdog.close()
        with self.process:
            self.pool.close()
