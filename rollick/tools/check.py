"""Plays an environment at random, and says what Rollick sees in it and what is wrong.

It plays through training's own adapters, so it meets whatever training would.
"""

import logging
import math
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np

from policies.parts import Part
from policies.spec import EnvSpec
from rollick.algorithms.pairings import refuse_constraints
from rollick.algorithms.registry import find_algorithm
from rollick.config.env_schema import EnvSettings
from rollick.config.schema import Settings
from rollick.loading.environments import EnvSource
from rollick.loading.probing import read_env
from rollick.loading.vector_envs import FEWEST_ENVS, find_vector_env
from rollick.tools.check_spaces import Inspector, described
from rollout.envs.adapters import adapt, episode_tracker
from rollout.envs.base import FAILURES, Actions, Envs, TimeStep, crashed
from rollout.envs.batched import BatchedEnvs
from rollout.envs.entries import entry_parts
from rollout.envs.pool import Pool, Slot
from rollout.envs.watchdog import Watchdog
from rollout.episodes import Episode
from rollout.limits import costs_of
from rollout.process_state import ProcessState, generator_states, seed_generators

MOST_STEPS, MOST_S = 20_000, 5.0
# Seeds and copies are tested in six new environments. Each may play for this share of `MOST_S`,
# and all are done without if making and playing the first takes more than the second share.
REPEAT_SHARE, SLOW_START_SHARE = 0.15, 0.5
PROGRESS_EVERY_S = 2.0
# An episode that outlasts this much random play counts as endless.
ENDLESS_STEPS = 2000
FEW_STEPS = 1000
REPEATED_EPISODES, REPEATED_STEPS = 4, 50
# Training draws seeds of 32 bits.
SEED, OTHER_SEED = 3_000_000_001, 2
NO_FINAL_OBS = (
    "No final observation comes with a time limit. So an episode's last step is not learned from, "
    "or is taken as its real end if it is unlike the other steps."
)
NO_FINAL_MASK = (
    "No action mask comes with the last observation of a truncated episode. Algorithms with "
    "Q-values, such as dqn and sac, need one and will refuse it."
)


log = logging.getLogger("rollick")


class EnvCheck:
    """`faults` spoil training; `notes` may be intended. Each fault is told once.

    `unchecked` says what there was no time for.
    """

    def __init__(self, source: EnvSource, settings: EnvSettings | None = None) -> None:
        self.source, self.settings = source, settings or EnvSettings()
        if "envs_per_worker" not in self.settings.model_fields_set:
            self.settings = self.settings.model_copy(update={"envs_per_worker": FEWEST_ENVS})
        self.facts: list[str] = []
        self.notes: list[str] = []
        self.unchecked: list[str] = []
        self.faults: dict[object, str] = {}

    def run(self) -> "EnvCheck":
        name, settings = self.source.name, self.settings
        try:
            values = settings.to_dict() | {"workers": None}
            slot = Slot(settings.envs_per_worker)
            log.info("Making %s.", name)
            team = isinstance(settings, Settings) and find_algorithm(settings.algo)[1].for_teams
            self.env_spec = read_env(self.source, settings.model.roles(), values, slot, True, team)
            self.facts += described(name, self.env_spec)
            if isinstance(settings, Settings):
                refuse_constraints(settings, find_algorithm(settings.algo)[1], self.env_spec)
            self._play()
            if not self.env_spec.batched:
                self._repeat()
            if make_vector := find_vector_env(settings, self.source, self.env_spec):
                self._play_vector_env(make_vector)
        except FAILURES as error:
            self.faults["stop"] = str(crashed(name, error)).removeprefix(f"In {name}, ")
        return self

    def report(self) -> str:
        lines = self.facts + [f"Note: {note}" for note in self.notes]
        lines += [f"Not checked: {what}" for what in self.unchecked]
        lines += [f"Fault: {fault}" for fault in self.faults.values()]
        if not self.faults:
            lines.append(
                "What was checked has no fault." if self.unchecked else "No fault was found."
            )
        return "\n".join(lines)

    @contextmanager
    def _pool(self, count: int, make_env: Callable[[], Any] | None = None) -> Iterator[Pool]:
        watchdog = Watchdog(self.settings.step_timeout_s, interrupts=True)
        pool = Pool(
            self.source.name,
            make_env or self.source,
            count,
            None,
            watchdog,
            Slot(self.settings.envs_per_worker),
        )
        with ProcessState(), closing(watchdog), watchdog.watching(), pool:
            yield pool

    def _play(self) -> None:
        rng, played, watch = np.random.default_rng(0), list[Episode](), _Stopwatch(MOST_S)
        log.info("Playing at random, for up to %g s after its first step.", MOST_S)
        with self._pool(1) as pool:
            envs = adapt(pool, self.env_spec, with_state=True, info=self._needed_info())
            copies = self.env_spec.batched.copies if self.env_spec.batched else 1
            tracker = episode_tracker(envs, self.env_spec, copies, list(self.settings.constraints))
            tracker.begin(time_step := envs.reset([SEED] * copies))
            played_in = envs.simulator if isinstance(envs, BatchedEnvs) else pool.envs[0]
            inspector = Inspector(played_in, self.env_spec, self.faults)
            if self.env_spec.pooled:
                self.unchecked.append("its observations' bounds, and whether its copies interact.")
            steps, truncated, next_line = 0, False, time.monotonic() + PROGRESS_EVERY_S
            while steps < MOST_STEPS and watch.has_time:
                inspector.inspect(before := time_step.restarted or time_step)
                time_step = watch.step(envs, self._random(before, rng))
                steps += int(before.live[0])
                played += (ended := tracker.add(before.live, time_step))
                truncated |= _is_any_truncated(self.env_spec, time_step, ended)
                self._note_missing_finals(time_step)
                if time.monotonic() > next_line:
                    log.info("Steps so far: %s. Episodes: %s.", f"{steps:,}", f"{len(played):,}")
                    next_line = time.monotonic() + PROGRESS_EVERY_S
            limit = getattr(getattr(pool.envs[0], "spec", None), "max_episode_steps", None)
            if isinstance(envs, BatchedEnvs):
                self._repeat_batch(envs, copies)
        self.notes += inspector.dark_images()
        all_steps = tracker.steps if self.env_spec.is_scene else copies * steps
        speed = all_steps / watch.steps / watch.usual_s
        self.facts.append(
            f"Speed: {speed:,.{0 if speed >= 10 else 2}f} steps a second, on one core."
        )
        self._judge_endings(played, steps, limit, truncated)

    def _needed_info(self) -> tuple[Part, ...]:
        """The entries of `info` that training would read at each step."""
        shapes = self.settings.info_shapes() if isinstance(self.settings, Settings) else {}
        return entry_parts(dict.fromkeys(self.settings.constraints, ()) | shapes)

    def _note_missing_finals(self, time_step: TimeStep) -> None:
        for step in time_step.groups.values():
            for rows, note in (step.unobserved, NO_FINAL_OBS), (step.unmasked, NO_FINAL_MASK):
                if rows is not None and note not in self.notes:
                    self.notes.append(note)

    def _judge_endings(
        self, played: list[Episode], steps: int, limit: int | None, truncated: bool
    ) -> None:
        lengths = [one.length for one in played]
        if played:
            self.facts.append(
                f"Random play: return {np.mean([one.score for one in played]):.4g} and length "
                f"{np.mean(lengths):.4g}, over {len(played):,} episodes."
            )
            self.facts += (
                f"Random play: {name}_mean {np.mean(costs_of(played, name)):.4g}, "
                f"where the limit is {most:g}."
                for name, most in self.settings.constraints.items()
            )
        if limit:
            self.facts.append(f"Time limit: {limit:,} steps.")
        has_horizon = len(lengths) > 1 and lengths.count(max(lengths)) > len(lengths) / 2
        fix = "Return truncated=True at a limit, or wrap it in gymnasium.wrappers.TimeLimit."
        if self.env_spec.is_scene:
            fix = "Set the agents' Max Step."
        if not played and not limit and steps >= ENDLESS_STEPS:
            self.faults["limit"] = f"No time limit: no episode ended in {steps:,} steps. {fix}"
        elif not played:
            self.unchecked.append(f"how an episode ends, as none did in {steps:,} steps.")
        elif not (limit or truncated or has_horizon):
            self.notes.append(f"No time limit was seen. Can a policy play for ever? {fix}")
        if steps < FEW_STEPS:
            self.unchecked.append(f"values that are rare, as there was time for {steps:,} steps.")

    def _play_vector_env(self, make_vector: Callable[[int], Any]) -> None:
        with self._pool(1, partial(make_vector, 2)) as pool:
            self._fingerprints(
                BatchedEnvs(pool, self.env_spec),
                [SEED] * 2,
                watch=_Stopwatch(MOST_S * REPEAT_SHARE),
            )

    def _random(self, time_step: TimeStep, *rngs: np.random.Generator) -> Actions:
        """Each generator draws for an equal share of the environments."""
        actions = {}
        for group, spec in self.env_spec.groups.items():
            step = time_step.groups[group]
            rows = len(step.live) // len(rngs)
            scores = np.concatenate([rng.random((rows, sum(spec.branches))) for rng in rngs])
            scores += 0 if step.mask is None else step.mask
            discrete = np.zeros((len(scores), len(spec.branches)), np.int64)
            for branch, (at, size) in enumerate(
                zip(spec.branch_starts, spec.branches, strict=False)
            ):
                discrete[:, branch] = scores[:, at : at + size].argmax(1)
            continuous = [rng.uniform(-1, 1, (rows, spec.continuous)) for rng in rngs]
            actions[group] = np.concatenate(continuous), discrete
        return actions

    def _repeat_batch(self, envs: BatchedEnvs, copies: int) -> None:
        """Only its first observations: a simulator on a GPU need not repeat to the last bit."""
        first, again = (envs.reset([SEED] * copies) for _ in range(2))
        if first.midway is None and _checksum(first, 0) != _checksum(again, 0):
            self.notes.append("The same seed gave other first observations, so no run repeats.")

    def _repeat(self) -> None:
        """All plays take as many steps as the first had time for."""
        log.info("Playing it again, to test its seeds and its copies.")
        began, watch = time.monotonic(), _Stopwatch(MOST_S * REPEAT_SHARE)
        first = self._in_new_copies([SEED], watch=watch)
        if (took := time.monotonic() - began) > MOST_S * SLOW_START_SHARE:
            self.unchecked.append(
                "whether it follows its seed, and whether its copies affect each other, as each "
                f"new copy takes {took:.0f} s to make and play."
            )
            return
        steps, is_cut = watch.steps, not watch.has_time
        if is_cut:
            self.unchecked.append(f"its seeds and copies beyond the first {steps:,} steps.")
        again, other = (self._in_new_copies([seed], steps=steps) for seed in (SEED, OTHER_SEED))
        fix = "Call super().reset(seed=seed), and draw only from self.np_random."
        if first != again:
            self.faults["seed"] = f"The seed is ignored: the same one gave other episodes. {fix}"
        elif first == other and len(set(first)) > 2:
            self.faults["seed"] = f"The seed is ignored: two gave the same episodes. {fix}"
        elif len({*first, *other}) == 1 and not is_cut:
            self.notes.append(
                "Nothing in it seems random: the same actions gave the same episodes."
            )
        if self.settings.envs_per_worker == 1 or self.env_spec.pooled:
            return
        beside = self._in_new_copies([SEED, OTHER_SEED], steps=steps)
        if beside != first and first == again and not self._draws_globally(steps):
            self.faults["copies"] = (
                "Its copies affect each other: one played other episodes beside a second than "
                "alone. Keep its state in `self`, not in a global or in the class, or set "
                "`envs_per_worker` to 1."
            )

    def _draws_globally(self, steps: int) -> bool:
        """Copies that share a global generator change each other's episodes, and do no harm."""
        with self._pool(1) as pool:
            self._fingerprints(adapt(pool, self.env_spec), [SEED], steps=steps)
            used = generator_states()
            seed_generators(SEED)
            return used != generator_states()

    def _in_new_copies(self, seeds: list[int], **limits: Any) -> list[int]:
        with self._pool(len(seeds)) as pool:
            return self._fingerprints(adapt(pool, self.env_spec), seeds, **limits)

    def _fingerprints(
        self,
        envs: Envs,
        seeds: list[int],
        *,
        steps: int = REPEATED_EPISODES * REPEATED_STEPS,
        watch: "_Stopwatch | None" = None,
    ) -> list[int]:
        """Checksums of the first environment's first episodes, which get the same actions."""
        time_step, sums, watch = envs.reset(seeds), [0], watch or _Stopwatch(math.inf)
        rngs = [np.random.default_rng(env) for env in range(len(time_step.live))]
        while len(sums) <= REPEATED_EPISODES and watch.steps < steps and watch.has_time:
            sums[-1], over = _checksum(time_step, sums[-1]), not time_step.live[0]
            time_step = watch.step(envs, self._random(time_step, *rngs))
            if over:
                sums.append(0)
                rngs[0] = np.random.default_rng(0)
        return sums[:-1] or sums


class _Stopwatch:
    """Times steps. The first and the slowest other one are not counted, as they may compile."""

    def __init__(self, budget_s: float) -> None:
        self.budget_s, self.steps = budget_s, 0
        self._began = self._elapsed_s = self._stepping_s = self._slowest_s = 0.0

    def step(self, envs: Envs, actions: Actions) -> TimeStep:
        before = time.perf_counter()
        time_step = envs.step(actions)
        after = time.perf_counter()
        if self.steps:
            self._stepping_s += after - before
            self._slowest_s = max(self._slowest_s, after - before)
        else:
            self._began = after
        self.steps, self._elapsed_s = self.steps + 1, after - self._began
        return time_step

    @property
    def has_time(self) -> bool:
        return self._elapsed_s - self._slowest_s < self.budget_s

    @property
    def usual_s(self) -> float:
        return (self._stepping_s - self._slowest_s) / (self.steps - 2)


def _checksum(time_step: TimeStep, before: int) -> int:
    """Extends the checksum `before` by the first environment's observations and rewards."""
    for step in time_step.groups.values():
        for array in (*step.obs.values(), step.reward):
            before = zlib.crc32(array[: len(array) // len(time_step.live)].tobytes(), before)
    return before


def _is_any_truncated(env_spec: EnvSpec, time_step: TimeStep, ended: list[Episode]) -> bool:
    if not env_spec.is_scene:
        return any(not time_step.terminated[one.env] for one in ended)
    return len(ended) > sum(step.terminated.sum() for step in time_step.groups.values())
