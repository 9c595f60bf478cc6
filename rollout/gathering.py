"""The loop that gathers rollouts, for every protocol and on every device: act, step, write."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from policies.action_selection import Choice
from policies.errors import RunError
from rollout.batch import MultiAgentBatch
from rollout.direct import play_directly
from rollout.envs.base import Actions, DirectEnvs, Envs, TimeStep
from rollout.envs.pool import Pool
from rollout.episodes import Episode, EpisodeTracker, any_whole
from rollout.hidden_information import GameWatch
from rollout.inference import Exploring, PolicyRunner, acting_threads
from rollout.opponents import Opponents
from rollout.process_state import Acting
from rollout.rows import Rows


class Gatherer:
    """It goes on from `time_step`, a reset of `envs`. `new_rows` makes Rows that begin at one.

    With `episodes_per_start`, a rollout is one whole episode of each environment, and that many
    neighbouring environments get the same seed.
    """

    def __init__(
        self,
        *,
        pool: Pool,
        envs: Envs,
        time_step: TimeStep,
        runners: Mapping[str, PolicyRunner],
        new_rows: Callable[[TimeStep], Rows],
        tracker: EpisodeTracker,
        opponents: Opponents | None,
        is_team: bool,
        game: GameWatch | None,
        episodes_per_start: int | None,
        seed: int,
    ) -> None:
        self.pool, self.envs, self.time_step, self.runners = pool, envs, time_step, runners
        self.tracker, self.opponents, self.game = tracker, opponents, game
        self._is_team = is_team
        self.rows, self._new_rows = new_rows(self._for_rows(time_step)), new_rows
        self.episodes_per_start = episodes_per_start
        self.stepping_s = 0.0
        self._acting = Acting(acting_threads(runner.policy for runner in runners.values()))
        self._reseeding = np.random.default_rng(seed)
        self._is_cut = False
        is_plain = not (opponents or episodes_per_start) and self.rows.are_plain
        self.direct = envs if is_plain and isinstance(envs, DirectEnvs) else None
        tracker.begin(time_step)

    def gather(self, exploring: Exploring) -> tuple[MultiAgentBatch, list[Episode]]:
        """The next rows, and the episodes that ended in them."""
        for runner in self.runners.values():
            runner.explore(exploring)
        if self.opponents:
            self.opponents.explore(exploring)
        self.stepping_s = 0.0
        if self.episodes_per_start:
            episodes = self._play_whole_episodes(self.episodes_per_start)
        else:
            if self._is_cut:
                self.rows.restart(self._for_rows(self.reset()))
                self._is_cut = False
            episodes = self._play_directly() + self._play(lambda: self.rows.full)
        return self.rows.take(), episodes

    def _play_directly(self) -> list[Episode]:
        """Fills the rollout the quick way, if the environment and the policy allow that."""
        ((group, runner), *_), envs, episodes = self.runners.items(), self.direct, []
        chooser, buffer = runner.compiled, self.rows.buffers[group]
        if not (envs and envs.steps_directly and chooser and chooser.encodes):
            return []
        while not buffer.full:
            played = play_directly(envs, chooser, buffer, self.tracker, self.time_step)
            self.time_step, ended = played.time_step, played.episodes
            self.stepping_s += played.stepping_s
            if played.crash:
                choices = {group: played.crash[0]}
                ended += self._write(choices, choices, played.crash[1])
            episodes += self._finished(ended)
        return episodes

    def _play(self, is_done: Callable[[], bool]) -> list[Episode]:
        needs_torch = self.opponents or any(one.needs_torch for one in self.runners.values())
        acting, episodes = self._acting if needs_torch else nullcontext(), list[Episode]()
        while not is_done():
            if ended := self._step(acting):
                episodes += self._finished(ended)
        return episodes + self._finished(self.tracker.flush())

    def _step(self, acting: AbstractContextManager[None]) -> list[Episode]:
        """One pass of the loop. It returns the episodes that ended."""
        before, opponents = self.time_step, self.opponents
        with acting:
            choices = {g: runner.choose(before.groups[g]) for g, runner in self.runners.items()}
            actions = opponents.merge_actions(before, choices) if opponents else choices

        began = time.perf_counter()
        after = self.envs.step(actions)
        self.stepping_s += time.perf_counter() - began
        return self._write(choices, actions, after)

    def _write(
        self, choices: Mapping[str, Choice], actions: Actions, after: TimeStep
    ) -> list[Episode]:
        before, opponents = self.time_step, self.opponents
        if after.broken:
            before = before.without(after.broken)
        ended = self.tracker.add(before.live, after)
        ours = opponents.seats.only_ours(before) if opponents else before
        self.rows.write(ours, choices, self._for_rows(after, ended))
        self.time_step = after.restarted or after

        if self.game:
            self.game.add_moves(before, actions, after)
        self.pool.credit(len(before.live))
        return ended

    def _for_rows(self, time_step: TimeStep, ended: Sequence[Episode] = ()) -> TimeStep:
        """A team's critic and reward take in every agent of the rows, so opponents are left out."""
        if self.opponents and self._is_team:
            return self.opponents.seats.our_team(time_step, ended)
        return time_step

    def _finished(self, ended: list[Episode]) -> list[Episode]:
        self.pool.credit(0, any_whole(ended))
        if self.game:
            self.game.add_episodes(ended)
        return list(map(self.opponents.finish, ended)) if self.opponents else ended

    def _play_whole_episodes(self, per_start: int) -> list[Episode]:
        """After a crash all begin again, as a part of an episode has no return to compare."""
        episodes = []
        while True:
            self.rows = self._new_rows(self._for_rows(self.reset(per_start)))
            with self.pool.without_restarts():
                episodes += self._play(self._has_ended)
            if not self.time_step.broken:
                break
            self.tracker.cut()
        if self.time_step.live.any():
            raise RunError(
                "An episode is longer than `unroll`, and with `episodes_per_start` a rollout must "
                "hold it whole. Raise `unroll`, or give the environment a shorter time limit."
            )
        return episodes

    def _has_ended(self) -> bool:
        return bool(self.rows.full or self.time_step.broken or not self.time_step.live.any())

    def cut(self) -> None:
        """Ends the episodes under way as a time limit would, but does not count them."""
        self._is_cut = True
        self.tracker.cut()

    def reset(self, per_start: int = 1) -> TimeStep:
        """With new seeds, or training would repeat the episodes that follow evaluation's."""
        seeds = self._reseeding.integers(2**32, size=len(self.time_step.live) // per_start)
        self.time_step = self.envs.reset(seeds.repeat(per_start).tolist())
        self.tracker.begin(self.time_step)
        return self.time_step
