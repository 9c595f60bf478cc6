"""The driver's counters, and the line of metrics that they make."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from learner.report import Means, Report
from rollick.store.checkpoints import Checkpoint
from rollick.training.recent_episodes import RECENT, RecentEpisodes
from rollick.training.summary import info_means
from rollout.episodes import Episode, RolloutStats, Statistic, joined, refuse_crashes
from rollout.limits import Limits, limit_excess

# A line of metrics is due when the number of batches has grown by this share. That gives a line
# for each of the first 50 batches, and about 75 more for each tenfold after them.
GROWTH_PER_LINE = 1 / 25
STAGES = "stepping_s", "acting_s", "shipping_s", "learning_s"
FEWEST_FOR_BEST = 30


class Metrics:
    """`sent` counts the steps on their way to the learner as well as those it has reported.

    `spent` adds up the seconds of each stage since this process took up the run. The recent
    episodes are only those of this `env_version`, which were played in the present environment.
    The `best` score so far was earned with the `best_excess` over the `limits`.
    """

    def __init__(self, checkpoint: Checkpoint | None, limits: Limits | None = None) -> None:
        self.limits, self.env_version = limits or {}, 0
        self.stage: int | None = None
        self.reset(checkpoint)

    def reset(self, checkpoint: Checkpoint | None) -> None:
        """Goes back to the checkpoint's counters, or without one to a new run's."""
        saved: Mapping[str, Any] = checkpoint.learner | checkpoint.counters if checkpoint else {}
        self.steps = self.sent = saved.get("steps", 0)
        self.updates, self.version = saved.get("updates", 0), saved.get("version", 0)
        self.episodes, self.time_s = saved.get("episodes", 0), saved.get("time_s", 0.0)
        recent = [saved.get(name, ()) for name in ("returns", "lengths", "totals")]
        costs = {name: saved.get("costs", {}).get(name, ()) for name in self.limits}
        self.recent = RecentEpisodes(recent[0], recent[1], recent[2], costs)
        self._ended: deque[Episode] = deque(maxlen=RECENT)
        self.env_failures, self.best = saved.get("env_failures", 0), saved.get("best", -math.inf)
        self.best_excess = saved.get("best_excess", 0.0)
        self.statistics = Means()
        self.group_steps: Mapping[str, int] = {}
        self._lags: list[float] = []
        self._lag = 0.0
        self._reported: dict[str, Statistic] = {}  # by the environments, since the last line
        self._last_reported: dict[str, float] = {}
        self.spent: dict[str, float] = defaultdict(float)
        self._seconds = dict.fromkeys(STAGES, 0.0)
        self._steps_at_line, self._updates_at_start = self.steps, self.updates
        self._batches = self._batches_at_line = 0
        self.start_clock()

    def start_clock(self) -> None:
        self._origin = time.monotonic() - self.time_s

    def stand_at(self, report: Report) -> None:
        """Takes over the learner's counters. Steps that were sent beyond them never arrived."""
        self.steps = self.sent = report.steps
        self.updates, self.version = report.updates, report.version
        self.group_steps = report.group_steps

    def is_best(self, score: float | None, excess: float = 0.0) -> bool:
        """Whether no checkpoint so far had less `excess` over the limits, or as little and a higher
        score. That is by default the mean recent return.

        A few episodes may be lucky ones, and set no score to beat.
        """
        if score is None:
            returns = self.recent.scores
            score = fmean(returns) if len(returns) >= FEWEST_FOR_BEST else -math.inf
        is_ahead = score > -math.inf and (-excess, score) >= (-self.best_excess, self.best)
        if is_best := is_ahead or self.best == -math.inf:
            self.best, self.best_excess = score, excess
        return is_best

    @property
    def excess(self) -> float:
        """That of the recent episodes over the limits."""
        return self._costs().get("limit_excess") or 0.0

    def _costs(self) -> dict[str, Any]:
        if not (self.limits and self.recent.returns):
            names = [f"{name}_mean" for name in self.limits]
            return dict.fromkeys([*names, "limit_excess"] if names else [])
        means = {name: fmean(own) for name, own in self.recent.costs.items()}
        named = {f"{name}_mean": mean for name, mean in means.items()}
        return named | {"limit_excess": limit_excess(means, self.limits)}

    def state(self) -> dict[str, Any]:
        """The counters that a checkpoint stores. `time_s` is that of the last line of metrics."""
        recent: dict[str, Any] = {"returns": list(self.recent.returns)}
        recent["lengths"] = list(self.recent.lengths)
        if self.limits:
            costs = {name: list(own) for name, own in self.recent.costs.items()}
            recent |= {"costs": costs, "best_excess": self.best_excess}
        if self.recent.totals:
            recent["totals"] = list(self.recent.totals)
        counters = ("episodes", "time_s", "env_failures", "best")
        return recent | {name: getattr(self, name) for name in counters}

    @property
    def clock_s(self) -> float:
        """The seconds of training until now."""
        return float(time.monotonic() - self._origin)

    @property
    def has_return_and_loss(self) -> bool:
        """A checkpoint keeps no losses, so after a resume they need a new update."""
        return bool(self.recent.returns and self.updates > self._updates_at_start)

    def count_batch(self) -> bool:
        """Counts a batch that goes to the learner, and says whether it gets a line of metrics."""
        self._batches += 1
        due = self._batches - self._batches_at_line >= int(self._batches_at_line * GROWTH_PER_LINE)
        if due:
            self._batches_at_line = self._batches
        return due

    def add_rollout(self, rollout_stats: RolloutStats) -> None:
        self.sent += rollout_stats.steps
        self.episodes += len(rollout_stats.episodes)
        if rollout_stats.env_version == self.env_version:
            self.recent.add(rollout_stats)
        self._spend(rollout_stats.seconds)
        if rollout_stats.statistics:
            self._reported = joined(self._reported, rollout_stats.statistics)
        self._ended.extend(rollout_stats.episodes[-RECENT:])
        if rollout_stats.crashes:
            refuse_crashes(self._ended, rollout_stats.crashes[-1])

    def forget_episodes(self) -> None:
        self.recent = RecentEpisodes(costs=dict.fromkeys(self.limits, ()))

    def add_report(self, report: Report) -> None:
        self.steps, self.updates, self.version = report.steps, report.updates, report.version
        self.group_steps = report.group_steps
        self.statistics.pool(report.statistics)
        self._lags.append(report.lag)
        self._spend(report.seconds)

    def _spend(self, seconds: Mapping[str, float]) -> None:
        for stage, more in seconds.items():
            self._seconds[stage] += more
            self.spent[stage] += more

    def reached(self, target: float | None) -> bool:
        returns = self.recent.scores
        is_enough = target is not None and len(returns) == RECENT and fmean(returns) >= target
        return is_enough and not self.excess

    def progress(self) -> dict[str, Any]:
        """The first metrics of a line: how far the run has come, and its recent episodes."""
        games, recent = {}, self.recent
        if recent.results:
            wins = fmean(result == 1 for result in recent.results)
            games = {"learner_return_mean": fmean(recent.returns), "win_rate": wins}
        return {
            "steps": self.steps,
            "updates": self.updates,
            "time_s": self.time_s,
            "episodes": self.episodes,
            "return_mean": fmean(recent.returns) if recent.returns else None,
            "length_mean": fmean(recent.lengths) if recent.lengths else None,
            **({"total_return_mean": fmean(recent.totals)} if recent.totals else {}),
            **{f"{group}/return_mean": fmean(own) for group, own in recent.by_group.items()},
            **games,
            **self._costs(),
            **{f"{group}/steps": steps for group, steps in self.group_steps.items()},
        }

    def _take_reported(self) -> dict[str, float | None]:
        """Where nothing new was reported, a sum is 0 and any other keeps its value."""
        new = self._reported
        values = self._last_reported | {name: one.value for name, one in new.items()}
        self._last_reported = values | {
            n: 0.0 for n, one in new.items() if one.aggregation == "sum"
        }
        self._reported = {}
        return {name: x if math.isfinite(x) else None for name, x in sorted(values.items())}

    def line(self, workers: int) -> dict[str, Any]:
        """Rates and seconds are since the line before, and seconds are summed over processes."""
        elapsed = self.clock_s - self.time_s
        self.time_s += elapsed
        self.spent["time_s"] += elapsed
        self.spent["worker_s"] += elapsed * workers
        self._lag = fmean(self._lags) if self._lags else self._lag
        metrics = {
            **self.progress(),
            **({} if self.stage is None else {"stage": self.stage}),
            "env_failures": self.env_failures,
            "policy_lag": self._lag,
            "steps_per_s": (self.steps - self._steps_at_line) / max(elapsed, 1e-9),
            "workers": workers,
            **self._seconds,
            "waiting_s": max(elapsed * (workers + 1) - sum(self._seconds.values()), 0.0),
            **info_means(self.recent.infos),
            **self._take_reported(),
            **{name: x if math.isfinite(x) else None for name, x in self.statistics.items()},
        }
        self._lags, self._seconds, self._steps_at_line = [], dict.fromkeys(STAGES, 0.0), self.steps
        self.statistics.restart()
        return metrics
