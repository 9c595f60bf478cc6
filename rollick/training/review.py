"""What the driver can tell at the end of a run from what it has seen, without another step.

The first episodes stand in for random play. `rollick report` plays episodes, and so knows more.
"""

import logging
import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from policies.parts import snapshot
from rollick.runtime import Future, Lost, Runtime
from rollick.training import findings
from rollick.training.actions import Pinned, pinned_entries
from rollick.training.findings import Check, Lead, number
from rollick.training.history import some_lines
from rollick.training.intervals import Margins, around, interval_of_costs, margins_beside
from rollick.training.metrics import Metrics
from rollick.training.plan import Plan
from rollick.training.play_mode import PlayMode
from rollick.training.recent_episodes import RECENT
from rollout.episodes import Episode, RolloutStats

# The start of a run is its episodes before the first update, or else its first 100, but none from
# after this share of its steps. Of the start and of the end, at most `MOST_EPISODES` are kept.
FIRST_SHARE, MOST_EPISODES = 0.1, 1000
# The actions of about this many of the last steps are looked at.
LAST_STEPS = 2000

log = logging.getLogger("rollick")


class Review:
    """It notes the first returns, and holds on to the last rollouts if an action has a bound."""

    def __init__(self, plan: Plan, runtime: Runtime, metrics: Metrics, mode: PlayMode) -> None:
        self._mode = mode
        self._plan, self._runtime, self._metrics = plan, runtime, metrics
        self._values = plan.settings.to_dict()
        has_head_start = plan.resumed_at or plan.settings.start_from or plan.algorithm.is_offline
        self._is_starting = not (has_head_start or plan.is_self_play)
        self._earliest: list[float] = []
        self._first: list[float] = []
        self._latest: deque[float] = deque(maxlen=MOST_EPISODES)
        self._counted = self._since_start = 0
        self._any_episodes: list[Episode] = []
        specs = plan.env_spec.groups.values()
        has_bounds = any(np.isfinite(spec.limits).any() for spec in specs)
        self._keeps_rollouts = has_bounds and not plan.algorithm.is_offline
        self._rollouts: deque[tuple[Future, int]] = deque()
        self._kept_steps = 0

    def add(self, rollout: Future, rollout_stats: RolloutStats) -> None:
        """After the metrics have counted it."""
        recent = self._metrics.recent
        count, self._counted = min(recent.count - self._counted, RECENT), recent.count
        scores = list(recent.scores)[-count:] if count > 0 else []
        if self._is_starting:
            self._note_start(scores, rollout_stats)
        else:
            self._latest += scores
            self._since_start += len(scores)
        if self._keeps_rollouts:
            self._rollouts.append((rollout, rollout_stats.steps))
            self._kept_steps += rollout_stats.steps
            while self._kept_steps - self._rollouts[0][1] >= LAST_STEPS:
                self._kept_steps -= self._rollouts.popleft()[1]

    def _note_start(self, scores: list[float], rollout_stats: RolloutStats) -> None:
        metrics, first = self._metrics, self._first
        self._any_episodes += rollout_stats.episodes[:RECENT]
        self._earliest = self._earliest or scores
        first += scores
        is_late = metrics.sent >= FIRST_SHARE * self._plan.settings.steps
        is_enough = len(first) >= (RECENT if metrics.updates else MOST_EPISODES)
        self._is_starting = not (is_enough or (is_late and first))

    def say(self, folder: Path, out: Path | str, line: Mapping[str, Any]) -> None:
        """Logs the main finding, or else what is undecided. `line` is the last of the metrics."""
        pinned = self._pinned()
        checks = self._limits(line) + self._checks(folder, line, pinned)
        command = f"`rollick report {out} --out report.html`"
        if found := findings.findings_among(checks):
            main, options = found[0], findings.as_options(found[0].settings)
            log.info("Finding: %s. %s", main.title, main.evidence)
            log.info("%s%s", main.advice, f" Try {options}." if options else "")
            for other in found[1:]:
                log.info("Also: %s.", other.title)
            log.info("%s tests this further.", command)
            return
        doubts = [
            check.evidence for check in checks if check.outcome == "open" and check.kind != "limit"
        ]
        doubts += [f"{findings.list_pinned(pinned)}, which may be right."] if pinned else []
        if doubts:
            log.info("%s %s tests that.", " ".join(doubts), command)

    def _limits(self, line: Mapping[str, Any]) -> list[Check]:
        """Training samples its actions, so its costs are not those of greedy play."""
        metrics, checks = self._metrics, []
        best_keeps = metrics.best > -math.inf and not metrics.best_excess
        for name, limit in metrics.limits.items():
            if (mean := line.get(f"eval_{name}_mean")) is not None:
                ends = line.get(f"eval_{name}_low"), line.get(f"eval_{name}_high")
                whose, cost = "In the last evaluation,", Lead(mean, *ends)
            elif (costs := metrics.recent.costs[name]) and not self._mode.greedy:
                whose = "In the last episodes of training,"
                cost = Lead(fmean(costs), *interval_of_costs(list(costs), limit))
            else:
                continue
            checks.append(
                findings.against_limit(name, limit, cost, whose, self._values, best_keeps)
            )
        return checks

    def _checks(self, folder: Path, line: Mapping[str, Any], pinned: list[Pinned]) -> list[Check]:
        metrics, values, returns = self._metrics, self._values, list(self._metrics.recent.scores)
        if not returns or metrics.env_version or self._are_rivals:
            return []
        checks = self._gap(line, returns)
        if metrics.reached(self._plan.settings.stop_return):
            return checks
        lines, deviation = some_lines(folder), max(pstdev(returns), pstdev(self._first or returns))
        own = [findings.fall_from_peak(lines, deviation, values), *self._against_start(line)]
        if harms := findings.findings_among(own):
            harm = f"{harms[0].title}."
            own.append(findings.early_loss_of_entropy(lines, harm, values))
            own.append(findings.idle_critic(lines, returns, harm, values))
            own += [findings.stuck_at_bounds(pinned, harm, values)] if pinned else []
        return [*checks, *own, findings.giving_up(lines, None, values)]

    @property
    def _are_rivals(self) -> bool:
        """In a game without opponents, or where the first episodes did not show otherwise."""
        env_spec = self._plan.env_spec
        if self._plan.players or len(env_spec.agents) == 1:
            return False
        if env_spec.pooled:
            return len(env_spec.sides) > 1 or not env_spec.is_scene
        episodes = self._any_episodes
        return env_spec.kind == "turns" or not episodes or findings.are_rivals(episodes)

    def _against_start(self, line: Mapping[str, Any]) -> list[Check]:
        """The end of a run is the last quarter of its episodes."""
        first, last = self._first, list(self._latest)[-max(self._since_start // 4, 5) :]
        if not first or len(last) < 5 or self._values.get("constraints"):
            return []
        # A task may be learned within the first episodes, or be hidden by the noise of exploring.
        error = pstdev(last) * math.sqrt(1 / len(self._earliest) + 1 / len(last))
        if fmean(last) - fmean(self._earliest) > 3 * error:
            return []
        start = margins_beside(first, last)
        if (evaluated := _evaluated(line)) and _lead(*evaluated, fmean(first), start).is_ahead:
            return []
        lead = _lead(fmean(last), margins_beside(last, first), fmean(first), start)
        evidence = (
            f"The last {len(last)} episodes of training earned {number(fmean(last))}. The first "
            f"{len(first)}, in which the untrained policy acted at random, earned "
            f"{number(fmean(first))}. The difference is {lead}."
        )
        if lead.mean > findings.SMALL_LEAD * pstdev(first + last):
            return []
        check = findings.against_random(lead, last, first, evidence, self._values)
        # Unpaired episodes may hide a lead that is small beside their noise.
        return [replace(check, title="The policy was not seen to do better than random play")]

    def _gap(self, line: Mapping[str, Any], returns: list[float]) -> list[Check]:
        section, evaluated = self._plan.settings.eval, _evaluated(line)
        is_held_out = (section.env is not None or section.env_args) and section.wrappers is None
        if not (is_held_out and evaluated and self._first) or section.longest or self._plan.players:
            return []
        mean, noise = fmean(returns), margins_beside(returns, self._first)
        gain = _lead(mean, noise, fmean(self._first), margins_beside(self._first, returns))
        gap = _lead(mean, noise, *evaluated)
        # Shorter episodes pay less, however well they are played.
        is_as_long = line["eval_length_mean"] >= 0.9 * line["length_mean"]
        is_large = gain.is_ahead and gap.is_ahead and gap.mean > findings.LARGE_GAP * gain.mean
        if not (is_large and (is_as_long or evaluated[0] <= fmean(self._first))):
            return []
        evidence = (
            f"Training went from {number(fmean(self._first))} to {number(mean)}, and the last "
            f"evaluation earned {number(evaluated[0])}. The gap is {gap}. Part of it may be that "
            "the held-out episodes pay less."
        )
        return [findings.held_out_gap(evidence, self._values)]

    def _pinned(self) -> list[Pinned]:
        rollouts = []
        for future, _ in self._rollouts:
            with suppress(Lost):
                got = self._runtime.get(future)
                rollouts += got if isinstance(got, list) else [got]
        pinned, groups = list[Pinned](), self._plan.env_spec.groups
        for group, spec in groups.items() if rollouts else ():
            batches = [rollout.rows.groups[group] for rollout in rollouts]
            actions = np.concatenate([snapshot(one.continuous[one.live]) for one in batches])
            pinned += pinned_entries(
                group, spec, self._plan.model_config.head, actions, f"{group}: " * (len(groups) > 1)
            )
        return pinned


def _evaluated(line: Mapping[str, Any]) -> tuple[float, Margins | None] | None:
    prefix = "eval_total_" if "eval_total_return_mean" in line else "eval_"
    if (mean := line.get(f"{prefix}return_mean")) is None:
        return None
    if f"{prefix}low" not in line:
        return mean, None
    return mean, Margins(mean - line[f"{prefix}low"], line[f"{prefix}high"] - mean)


def _lead(ours: float, noise: Margins | None, theirs: float, other: Margins | None) -> Lead:
    """Between independent samples. If neither varies, the difference is taken as exact."""
    low, high = around(ours - theirs, noise, other and Margins(other.above, other.below))
    return Lead(*[ours - theirs] * 3) if low is None else Lead(ours - theirs, low, high)
