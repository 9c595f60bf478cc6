"""The checks that compare episodes. All players of one task meet the same seeded episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from policies.spec import Spec
from rollick.tools.compare import rows_of
from rollick.tools.report.contents import Mean, Score
from rollick.tools.report.watching import Probed
from rollick.training import findings
from rollick.training.actions import Pinned
from rollick.training.findings import Check, Lead, number
from rollick.training.intervals import Margins, around, interval_of_costs, margins_of_episodes
from rollick.training.summary import info_means
from rollout.episodes import Episode, by_team
from rollout.evaluate import Evaluator
from rollout.limits import Limits, breaks, costs_of
from rollout.opponents import Trained
from rollout.scripts import RANDOM

Episodes = Sequence[Episode]
Values = Mapping[str, Any]

# With this many episodes, a policy should be seen to lead random play.
ENOUGH = 50
# A pinned action is moved inwards by these shares of its range, for this many actions at most.
NUDGES, MOST_NUDGED = (0.001, 0.01, 0.1, 0.5), 3
# At an end of `action_range`, it is also moved outwards.
OUTWARDS = -0.25, -1.0
# A difference matters from this share of the higher return, or of that return's lead over random
# play if that is less. A return near zero is no measure, and then the second share of the lead is.
LARGE, LARGE_NEAR_ZERO = 0.05, 0.01


def mean_of(episodes: Episodes) -> float:
    return fmean(episode.score for episode in episodes)


def lead_of(ours: Episodes, theirs: Episodes) -> Lead:
    """As `compare` has it. Where all episodes repeat, more of them would add nothing, so a
    difference that has no interval is exact.
    """
    first, second = rows_of([{"ours": ours}, {"theirs": theirs}])
    row = second if first["best"] else first
    gap, low, high = row["difference"], row["difference_low"], row["difference_high"]
    if low is None and row["distinct_episodes"] < row["episodes"]:
        low = high = gap
    if row is first:
        return Lead(gap, low, high)
    return Lead(0.0 - gap, *((None, None) if low is None else (0.0 - high, 0.0 - low)))


def score_of(name: str, role: str, episodes: Episodes, policy: Episodes, limits: Limits) -> Score:
    (row,) = rows_of([{name: episodes}])
    results = [episode.result for episode in episodes if episode.result is not None]
    means, info = info_means(episode.info for episode in episodes), {}
    for key in sorted({key for episode in episodes for key in episode.info or ()}):
        mean, given = means[f"info_{key}"], [(one.info or {}).get(key) for one in episodes]
        is_whole = None not in given and len(by_team(episodes)) == len(episodes)
        has_interval = is_whole and len(set(given)) > 1
        margins = margins_of_episodes([x or 0.0 for x in given]) if has_interval else None
        info[key] = Mean(mean, *around(mean, margins))
    return Score(
        name,
        role,
        Mean(row["return_mean"], row["low"], row["high"]),
        fmean(episode.length for episode in episodes),
        None if role == "policy" else Mean(*lead_of(policy, episodes)),
        results.count(1) / len(results) if results else None,
        info,
        {key: _cost_of(episodes, key, limit) for key, limit in limits.items()},
    )


def _cost_of(episodes: Episodes, name: str, limit: float) -> Mean:
    costs = costs_of(episodes, name)
    return Mean(fmean(costs), *interval_of_costs(costs, limit))


def keeps(episodes: Episodes, limits: Limits) -> bool:
    return not any(breaks(fmean(costs_of(episodes, name)), x) for name, x in limits.items())


def against_limits(
    ours: Episodes, limits: Limits, settings: Values, best_keeps: bool
) -> list[Check]:
    whose = f"Over {len(ours)} episodes,"
    return [
        findings.against_limit(name, x, Lead(*_cost_of(ours, name, x)), whose, settings, best_keeps)
        for name, x in limits.items()
    ]


def against_random(ours: Episodes, random: Episodes, limits: Limits, settings: Values) -> Check:
    lead = lead_of(ours, random)
    evidence = (
        f"Over {len(ours)} episodes the policy earns {number(mean_of(ours))}, and random play "
        f"{number(mean_of(random))}. The difference is {lead}."
    )
    if not (lead.is_ahead or keeps(random, limits)):
        return Check("random", "skipped", f"{evidence} But random play breaks a limit.")
    scores = [[episode.score for episode in by_team(played)] for played in (ours, random)]
    return findings.against_random(lead, scores[0], scores[1], evidence, settings, ENOUGH)


def _matters(better: Episodes, worse: Episodes, random: Episodes) -> bool:
    """Whether the difference is beyond the noise, and large enough to act on."""
    lead, level = lead_of(better, worse), mean_of(better)
    scale = abs(level - mean_of(random))
    least = LARGE * min(abs(level), scale) if abs(level) > lead.mean else LARGE_NEAR_ZERO * scale
    return lead.is_ahead and lead.mean > least


def against_rules(
    ours: Episodes,
    rules: Mapping[str, Episodes],
    random: Episodes,
    limits: Limits,
    settings: Values,
) -> Check:
    if not rules:
        return Check("rule", "skipped", "No rule was given. Name one with `--rule`.")
    if not (rules := {name: played for name, played in rules.items() if keeps(played, limits)}):
        return Check("rule", "skipped", "No rule keeps the limits, so its return sets no bar.")
    name = max(rules, key=lambda name: mean_of(rules[name]))
    evidence = (
        f"The policy earns {number(mean_of(ours))}, and {name} earns "
        f"{number(mean_of(rules[name]))}. The difference is {lead_of(ours, rules[name])}."
    )
    if not _matters(rules[name], ours, random):
        if mean_of(ours) >= mean_of(rules[name]):
            return Check("rule", "passed", evidence)
        if lead_of(rules[name], ours).is_ahead:
            return Check("rule", "passed", f"{evidence} That is too small to count as a fault.")
        return Check("rule", "open", f"{evidence} That is within the noise.")
    advice = "Train for longer, and look at where the two players' actions differ."
    tried = {"steps": 4 * settings["steps"]}
    can_clone = not (settings.get("data") or settings["bc"]["demos"] or settings.get("groups"))
    if can_clone and name != RANDOM.name and not settings.get("start_from"):
        advice, tried = "Begin at the rule, and let training improve on it.", {"start_from": name}
    return Check("rule", "found", evidence, "The policy earns less than the rule", advice, tried)


def outlasting(
    ours: Episodes, rules: Mapping[str, Episodes], random: Episodes, limits: Limits
) -> str | None:
    """The evidence, if a rule earns more in episodes that last much longer."""
    short = fmean(one.length for one in ours)
    for name, theirs in rules.items():
        long = fmean(one.length for one in theirs)
        is_better = keeps(theirs, limits) and _matters(theirs, ours, random)
        if is_better and short <= findings.SHORTER * long:
            return f"{name} lasts for {number(long)} steps, and earns {number(mean_of(theirs))}."
    return None


def off_the_bounds(
    match: Evaluator,
    pinned: Sequence[Pinned],
    ours: Episodes,
    random: Episodes,
    harm: str | None,
    settings: Values,
) -> Check:
    """An action may belong at its bound, so this plays the policy with the action moved inwards."""
    if not any(np.isfinite(spec.limits).any() for spec in match.env_spec.groups.values()):
        return Check("bound", "skipped", "There is no continuous action with a bound.")
    if not pinned:
        return Check("bound", "passed", "No action stays at one of its bounds.")
    for one in pinned[:MOST_NUDGED]:
        # The distance is chosen on other episodes than it is tested on.
        few = replace(match, episodes=max(match.episodes // 10, 2), seed=match.seed + 1)
        shares = [*NUDGES, *(OUTWARDS if one.is_of_range else ())]
        tried = {share: _nudged(few, one, share).play() for share in shares}
        share = max(shares, key=lambda x: (keeps(tried[x], match.limits), mean_of(tried[x])))
        moved = _nudged(match, one, share).play()
        if keeps(moved, match.limits) and _matters(moved, ours, random):
            amount = _moved(spec := match.env_spec.groups[one.group], one, share)
            gain = (
                f"With {one.name} kept {'above' if amount > one.bound else 'below'} "
                f"{number(amount)}, the same episodes earn {number(mean_of(moved))} instead of "
                f"{number(mean_of(ours))}."
            )
            first = [one, *(other for other in pinned if other is not one)]
            ends = _better_range(spec, one, share) if match.env_spec.kind == "single" else None
            return findings.stuck_at_bounds(first, gain, settings, ends)
    if harm:
        return findings.stuck_at_bounds(pinned, harm, settings)
    which = "it" if len(pinned) == 1 else f"any one of the first {min(len(pinned), MOST_NUDGED)}"
    evidence = f"{findings.list_pinned(pinned)}. Moving {which} away was not seen to earn more."
    return Check("bound", "passed", evidence)


def _moved(spec: Spec, pinned: Pinned, share: float) -> float:
    """The value that lies this `share` of the range inwards, in the environment's units."""
    _, half, low, high = spec.scaling[:, pinned.entry]
    return float(np.clip(pinned.bound + (-2 if pinned.side else 2) * share * half, low, high))


def _nudged(match: Evaluator, pinned: Pinned, share: float) -> Evaluator:
    side, spec = match.player, match.env_spec.groups[pinned.group]
    assert isinstance(side, Trained)
    (centre, half, *_), amount = spec.scaling[:, pinned.entry], _moved(spec, pinned, share)
    limits = spec.limits.copy()
    limits[int(amount < pinned.bound), pinned.entry] = (amount - centre) / half
    return replace(match, player=Probed(side.policies, side.greedy, {pinned.group: limits}))


def _better_range(spec: Spec, pinned: Pinned, share: float) -> np.ndarray | None:
    """Twice as far out as the move that paid, or ten times as far in, if that is a narrow range."""
    if share > NUDGES[1] or not np.isfinite(ends := spec.range.astype(float)).all():
        return None
    if share < 0:
        ends[pinned.side, pinned.entry] = _moved(spec, pinned, 2 * share)
    else:
        ends[:, pinned.entry] = sorted([pinned.bound, _moved(spec, pinned, 10 * share)])
    return ends


def generalisation(
    trained: tuple[Episodes, Episodes], held_out: tuple[Episodes, Episodes], settings: Values
) -> Check:
    """Each has the policy's episodes and random play's. Held-out episodes may simply pay less, or
    be shorter, so the policy is judged by its lead over random play in each.
    """
    home, away = lead_of(*trained), lead_of(*held_out)
    evidence = (
        f"In training's environment the policy earns {number(mean_of(trained[0]))}, and leads "
        f"random play by {home}. On held-out episodes it earns {number(mean_of(held_out[0]))}, and "
        f"leads by {away}."
    )
    if not home.is_ahead or home.low is None:
        return Check("gap", "open", f"{evidence} There is no lead in training to carry over.")
    lengths = [fmean(episode.length for episode in random) for _, random in (held_out, trained)]
    scale = min(lengths[0] / lengths[1], 1.0)
    gap = scale * home.mean - away.mean
    above = 0.0 if away.high is None else away.high - away.mean
    low, _ = around(gap, Margins(scale * (home.mean - home.low), 0), Margins(above, 0))
    if gap <= findings.LARGE_GAP * scale * home.mean or mean_of(held_out[0]) >= mean_of(trained[0]):
        return Check("gap", "passed", evidence)
    if low is None or low <= 0:
        return Check("gap", "open", f"{evidence} The gap is within the noise.")
    return findings.held_out_gap(evidence, settings)
