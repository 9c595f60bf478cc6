"""Fills in the report of a run that has an environment, by playing it."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import pstdev
from typing import Any

from policies.errors import RunError, UsageError
from rollick.config.env_schema import tracks_of
from rollick.evaluation import Playing, match_of
from rollick.loading import env_roles, trust
from rollick.loading.env_settings import task_of
from rollick.loading.stored_run import open_run
from rollick.store.checkpoints import Checkpoint
from rollick.tools.compare import match_of_script
from rollick.tools.report import behaviour, trials
from rollick.tools.report.contents import Report
from rollick.tools.report.dependence import dependence
from rollick.tools.report.trials import Episodes
from rollick.tools.report.watching import Watched, watch
from rollick.training import findings
from rollick.training.actions import Pinned, pinned_entries
from rollick.training.findings import Check
from rollick.training.history import points
from rollick.training.players import teams_of
from rollout.evaluate import LONGEST, Evaluator
from rollout.opponents import Trained
from rollout.scripts import RANDOM, Script

Values = Mapping[str, Any]

# By default each player has about this many steps, in a number of episodes within this range.
STEPS, EPISODES, USUAL_EPISODES = 50_000, (5, 1000), 100
# Without `eval.longest`, an episode is cut here, unless training's were nearly as long.
CUT_AT = 10_000
MOST_ACTIONS = 24
HELD_OUT = "These episodes are held out, so first close the gap."
UNFINISHED = "These episodes are of the curriculum's last stage, which training has not reached."

log = logging.getLogger("rollick")


class Examination:
    """`folder` is the run's on this disk, or its checkpoint file."""

    def __init__(self, report: Report, folder: Path, player: Checkpoint, how: Playing) -> None:
        self.report, self.folder, self.player, self.how = report, folder, player, how
        self.trained = player.trained_with
        if how.opponent is None and (
            self.trained.get("self_play") or self.trained.get("opponents")
        ):
            self.how = replace(how, opponent=RANDOM.name)
        usual = points(report.lines, "length_mean")[1].max(initial=0)
        self.own_cut = player.settings["eval"]["longest"]
        longest = self.own_cut or min(max(CUT_AT, int(3 * usual)), LONGEST)
        self.values = player.settings | {"eval": player.settings["eval"] | {"longest": longest}}
        self.chosen = env_roles.chosen(self.values)

    def run(self, rules: Sequence[Script], episodes: int | None) -> None:
        report = self.report
        self.chosen.announce()
        match, watched, random = self._beside_random(episodes)
        if self._needs_opponent(match, watched.episodes, random):
            self.how = replace(self.how, opponent=RANDOM.name)
            match, watched, random = self._beside_random(episodes)
        by_rule = {rule.name: watch(self._match_of_rule(rule, match)) for rule in rules}
        ours, theirs = watched.episodes, {name: one.episodes for name, one in by_rule.items()}
        report.env, report.episodes = self.chosen.description, match.episodes
        report.opponent = None if self.how.opponent is None else str(self.how.opponent)
        report.limits = dict(match.limits)
        players = [
            ("this policy", "policy", ours),
            *((x, "rule", own) for x, own in theirs.items()),
        ]
        players.append(("random play", "random", list(random)))
        report.scores = [trials.score_of(*player, ours, match.limits) for player in players]
        report.other_name = next(iter(by_rule), None)
        self._describe(match, watched, next(iter(by_rule.values()), None))
        self._check(match, watched, random, theirs)

    def _beside_random(self, episodes: int | None) -> tuple[Evaluator, Watched, Episodes]:
        """Unless `episodes` are given, a lead that is not plain gets more of them."""
        affordable = episodes or self._affordable_episodes()
        for count in sorted({episodes or min(affordable, USUAL_EPISODES), affordable}):
            match = self._match(count)
            log.info("Playing %d episodes with the policy, and with each baseline.", count)
            watched, random = watch(match), replace(match, player=RANDOM).play()
            lead = trials.lead_of(watched.episodes, random)
            is_settled = (
                lead.low is None or lead.high is None or lead.high < 0 or lead.low > lead.mean / 2
            )
            if is_settled:
                break
        return match, watched, random

    def _match(self, episodes: int) -> Evaluator:
        return match_of(self.player, self.chosen.source, self.values, episodes, self.how)

    def _match_of_rule(self, rule: Script, match: Evaluator) -> Evaluator:
        source = self.chosen.source
        return match_of_script(rule, match, source, self.values, match.episodes, self.how)

    def _affordable_episodes(self) -> int:
        """By two episodes of each, as random play may take far longer than the policy, or less."""
        pilot = replace(self._match(2), seed=self.how.seed + 1)
        played = pilot.play() + replace(pilot, player=RANDOM).play()
        fewest, most = EPISODES
        return min(max(STEPS // max(*(one.length for one in played), 1), fewest), most)

    def _needs_opponent(self, match: Evaluator, ours: Episodes, random: Episodes) -> bool:
        """Between rivals who all play the policy, the mean return need not show their skill."""
        env_spec = match.env_spec
        if match.opponent or trials.lead_of(ours, random).is_ahead:
            return False
        try:
            teams_of(env_spec, self.trained.get("teams"))
        except UsageError:
            return False
        return env_spec.is_scene or findings.are_rivals(random)

    def _describe(self, match: Evaluator, watched: Watched, rule: Watched | None) -> None:
        report, groups = self.report, match.env_spec.groups
        assert isinstance(match.player, Trained)
        for group, spec in groups.items():
            if (actions := watched.actions(group)) is None:
                report.left_out.append(f"The group {group} made no decision in these episodes.")
                continue
            other = None
            if rule and (theirs := rule.actions(group)):
                other = behaviour.in_units(rule.env_spec.groups[group], theirs)
            every = behaviour.distributions(spec, self._prefix(group), actions, other)
            report.actions += itertools.islice(every, MOST_ACTIONS)
            if (count := spec.continuous + len(spec.branches)) > MOST_ACTIONS:
                report.left_out.append(
                    f"Only {MOST_ACTIONS} of the {count:,} entries of the action are drawn. All "
                    "are checked."
                )
            report.dependence[group] = dependence(match.player, group, watched.situations[group])
            if report.episode is None:
                whole, ranked = watched.tracks[group], [x.name for x in report.dependence[group]]
                tracks = whole or watched.unfinished[group]
                report.episode = behaviour.walkthrough(spec, tracks, bool(whole), ranked)
        if any(watched.unfinished.values()):
            report.left_out.append("The actions are those of the first decisions, and not of all.")
        if any(part.kind in ("image", "set") for part in match.env_spec.parts):
            report.left_out.append(
                "The episode shows no images or sets. `rollick watch` films an environment."
            )

    def _prefix(self, group: str) -> str:
        return f"{group}: " * (len(self.player.env_spec.groups) > 1)

    def _check(
        self, match: Evaluator, watched: Watched, random: Episodes, rules: Mapping[str, Episodes]
    ) -> None:
        report, settings, ours = self.report, self.trained, watched.episodes
        checks = [
            trials.against_random(ours, random, match.limits, settings),
            trials.against_rules(ours, rules, random, match.limits, settings),
        ]
        every = itertools.chain(ours, random, *rules.values())
        is_cut = not self.own_cut and any(one.length >= (match.longest or 0) for one in every)
        if is_cut:
            note = f"Episodes were cut after {match.longest:,} steps, which `eval.longest` changes."
            report.left_out.append(note)
            checks = [_undecided(check, note) for check in checks]
        stages, reached = settings["curriculum"], self.player.counters.get("stage", 0)
        if reached < len(stages) - len(tracks_of(stage.get("track") for stage in stages)):
            checks = [
                _explained(check, UNFINISHED, steps=2 * settings["steps"]) for check in checks
            ]
        returns = list(self.player.counters.get("returns") or [one.score for one in ours])
        deviation = max(pstdev(returns), pstdev(one.score for one in random))
        checks.append(findings.fall_from_peak(report.lines, deviation, settings))
        gap, is_trainings = self._gap(match, (ours, random))
        harm = next((f"{one.title}." for one in findings.findings_among(checks)), None)
        if gap.outcome == "found":  # which is then why the policy is behind
            harm, checks = None, [_explained(check, HELD_OUT) for check in checks]

        pinned, predictable = list[Pinned](), 0.0
        for group, spec in match.env_spec.groups.items():
            if actions := watched.actions(group):
                head = self.player.model_config.head
                pinned += pinned_entries(group, spec, head, actions[0], self._prefix(group))
        if is_trainings and match.env_spec.kind == "single" and "gamma" in settings:
            tracks = [track for own in watched.tracks.values() for track in own]
            predictable = behaviour.predictable_share(tracks, settings["gamma"])
        counters = self.player.counters
        best_keeps = counters.get("best_excess") == 0 and counters["best"] > -math.inf
        outlasts = trials.outlasting(ours, rules, random, match.limits) if harm else None
        report.checks = [
            *trials.against_limits(ours, match.limits, settings, best_keeps and not self.how.best),
            *checks,
            trials.off_the_bounds(match, pinned, ours, random, harm, settings),
            findings.giving_up(report.lines, outlasts, settings),
            findings.early_loss_of_entropy(report.lines, harm, settings),
            findings.idle_critic(report.lines, returns, harm, settings, predictable),
            gap,
        ]
        if not is_cut:
            report.curves_compare = self._comparable_curves(is_trainings)

    def _comparable_curves(self, is_trainings: bool) -> set[str]:
        trained, against = self.trained, [self.how.opponent] if self.how.opponent else []
        found, opponents = set(), trained.get("opponents") or []
        is_steady = not (trained["curriculum"] or trained.get("self_play") or self.own_cut)
        if is_trainings and is_steady and opponents == against:
            found.add("training")
        evaluated = trained["eval"]["opponents"] or opponents
        evaluated = evaluated or [RANDOM.name] * bool(trained.get("self_play"))
        if evaluated == against and not self.how.settings and self._is_own_env:
            found.add("evaluation")
        return found

    @property
    def _is_own_env(self) -> bool:
        """A run that could not name its environment is taken to be given that one again."""
        return self.how.env is None or self.trained["env"] is None

    def _gap(self, match: Evaluator, held_out: tuple[Episodes, Episodes]) -> tuple[Check, bool]:
        """And whether the episodes that were played are of training's own task."""
        stored = open_run(self.folder, self.how.best, trust=self.how.trust).settings
        role = env_roles.trained(stored, -1)
        role["env"] = role["env"] or self.values["env"]
        is_same = task_of(role) == task_of(self.values)
        role["wrappers"] = self.values["wrappers"]  # which may change the rewards
        if task_of(role) == task_of(self.values):
            why = "Evaluation plays training's environment. `eval.env_args` can hold episodes out."
            return Check("gap", "skipped", why), is_same
        try:
            named = {"env": stored["env"], "env_args": role["env_args"]}
            trust.require(self.folder, trust.items_of(named), self.how.trust)
            source = env_roles.chosen(role).source
            home = match_of(self.player, source, self.values | role, match.episodes, self.how)
            trained = home.play(), replace(home, player=RANDOM).play()
        except (UsageError, RunError) as error:
            why = f"Training's environment could not be played. {str(error).splitlines()[0]}"
            return Check("gap", "skipped", why), False
        return trials.generalisation(trained, held_out, self.trained), False


def _explained(check: Check, advice: str, **settings: Any) -> Check:
    """With other advice, if it finds the policy behind a baseline."""
    if check.outcome != "found" or check.kind not in ("random", "rule"):
        return check
    return replace(check, advice=advice, settings=settings)


def _undecided(check: Check, why: str) -> Check:
    if check.outcome != "found":
        return check
    return Check(check.kind, "open", f"{check.evidence} {why}")
