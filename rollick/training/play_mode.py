"""Decides whether a run's checkpoints are played greedily or by sampling."""

import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from numpy.random import SeedSequence

from rollick.store.checkpoints import Checkpoint
from rollick.training.metrics import Metrics
from rollick.training.plan import Plan
from rollout.episodes import Episode, RolloutStats
from rollout.sampling_trial import FIRST_SHARE, Trial

# A trial may take this share of the steps that it speaks for. Most end after an eighth of that.
SHARE = 0.08
# One episode in each copy of a batched simulator may take this many times as much.
MOST_OVERRUN = 3
RECENT = 100
# Keeps a trial's seeds apart from training's and from evaluation's.
SEED_STREAM = 4
HEADS_WITHOUT_DISTRIBUTION = "q", "categorical_q"

# Has a worker play a trial, and says whether sampling wins. None if it could not be played.
Ask = Callable[[Trial], bool | None]

log = logging.getLogger("rollick")


class PlayMode:
    """`greedy` is for the next checkpoint. It stays as it is where a trial would cost too much.

    Under constraints it is true only if a trial of this very policy has found that it keeps them.
    """

    def __init__(self, plan: Plan, checkpoint: Checkpoint | None) -> None:
        self._plan = plan
        self.greedy = self._began_greedy = checkpoint.greedy if checkpoint else True
        self._tried_at = self._began_at = checkpoint.learner["steps"] if checkpoint else 0
        counters = checkpoint.counters if checkpoint else {}
        self._hidden_information = bool(counters.get("hidden_information"))
        if plan.algorithm.mixed_strategy:
            self._hidden_information, self.greedy = True, False
        self._limits = plan.settings.limits()
        self._recent: deque[Episode] = deque(maxlen=RECENT)

    def state(self) -> dict[str, bool]:
        """For a checkpoint's counters."""
        return {"hidden_information": self._hidden_information}

    def add_rollout(self, rollout_stats: RolloutStats) -> None:
        self._recent.extend(rollout_stats.episodes[-RECENT:])
        if self._limits:
            self.greedy = False
        # A softmax over Q-values is not a mixed strategy that was learned.
        is_mixed = self._plan.model_config.head not in HEADS_WITHOUT_DISTRIBUTION
        found = rollout_stats.hidden_information and not self._hidden_information
        if found and is_mixed and self._can_sample:
            self._hidden_information, self.greedy = True, False
            log.info("This game hides information, so the policy is played by sampling.")

    def update(self, steps: int, ask: Ask, last: bool) -> None:
        """Before the checkpoint of `steps` is saved. The `last` trial does not depend on those
        since the run was started or resumed, which the clock may have called for.
        """
        if self._limits:
            trial = self._trial(steps, steps - (self._began_at if last else self._tried_at))
            self._tried_at, self.greedy = steps, bool(trial and ask(trial) is False)
            return
        if last:
            greedy = self.decide(steps, ask, self.greedy)
        else:
            trial = self._trial(steps, steps - self._tried_at)
            is_cheap = trial and trial.first_round <= 2 * FIRST_SHARE * trial.steps
            if not (trial and (is_cheap or steps >= 2 * self._tried_at)):
                return
            self._tried_at = steps
            wins = ask(replace(trial, has_won=not self.greedy))
            greedy = self.greedy if wins is None else not wins
        if greedy != self.greedy:
            how = "greedily again" if greedy else "by sampling, which earns more than greedy play"
            log.info("From step %s, the policy is played %s.", f"{steps:,}", how)
        self.greedy = greedy

    def excess(self, metrics: Metrics) -> float:
        """That of the next checkpoint over the limits, in the mode in which it is played."""
        return 0.0 if self.greedy else metrics.excess

    def decide(self, steps: int, ask: Ask, greedy: bool) -> bool:
        """At the end of a run of `steps`, for a policy that has so far been `greedy` or not."""
        if self._hidden_information:
            return False
        trial = self._trial(steps, steps - self._began_at)
        wins = ask(replace(trial, has_won=not self._began_greedy)) if trial else None
        return greedy if wins is None else not wins

    @property
    def _can_sample(self) -> bool:
        return self._plan.model_config.head != "deterministic"

    @property
    def _explores(self) -> bool:
        """Otherwise training's returns say nothing of what sampling could earn."""
        return self._plan.algorithm.exploration(self._plan.settings).kind != "greedy"

    def _trial(self, steps: int, new_steps: int) -> Trial | None:
        if self._hidden_information or not (self._recent and self._can_sample):
            return None
        settings, lengths = self._plan.settings, [episode.length for episode in self._recent]
        trial = Trial(
            seed=SeedSequence((settings.seed, 0, steps, SEED_STREAM)).generate_state(1).item(),
            # One worker plays it, and the more there are to wait for that one, the more it costs.
            steps=int(SHARE * new_steps / max(settings.workers / 2, 1)),
            length=fmean(lengths),
            longest=2 * max(lengths),
            ceiling=max(one.score for one in self._recent) if self._explores else math.inf,
            together=settings.envs_per_worker if self._plan.env_spec.batched else 1,
            limits=self._limits,
        )
        if trial.first_round > (MOST_OVERRUN if trial.together > 1 else 1) * trial.steps:
            return None
        return replace(trial, steps=max(trial.steps, math.ceil(trial.first_round)))
