"""What may have gone wrong in a run, in plain words. The driver uses this, so it imports no torch.

An action at a bound, a policy without entropy and a critic that explains nothing are all right in
some solved task. So they are findings only beside a `harm`: a sentence that gives evidence that
the policy could do better.
"""

import json
import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, pvariance
from typing import Any, Literal, NamedTuple

import numpy as np

from rollick.training.actions import Pinned
from rollick.training.history import Line, by_tenths, points
from rollout.episodes import Episode
from rollout.limits import breaks

Values = Mapping[str, Any]

# In the order in which findings are given: causes come before the symptoms that they explain.
QUESTIONS = {
    "limit": "Does it keep its limits?",
    "ending": "Does it avoid giving up?",
    "bound": "Are its actions free of their bounds?",
    "entropy": "Did it explore for long enough?",
    "gap": "Does it do as well on held-out episodes?",
    "random": "Is it better than random play?",
    "rule": "Is it as good as the rule?",
    "logs": "Is it as good as the logs?",
    "fell": "Did it keep what it had learned?",
    "critic": "Does the critic predict returns?",
}
# A policy is no better than random if a lead of this many deviations of a return is ruled out.
SMALL_LEAD = 0.3
# Entropy is gone once it is below this share of its start, and early within this share of steps.
# It must then stay there for most of the run, as a brief return explores little.
GONE, EARLY, MOSTLY = 0.05, 0.4, 0.8
NOTHING_EXPLAINED, MUCH_EXPLAINED = 0.1, 0.4
# The share of the gain in training that held-out episodes may lack.
LARGE_GAP = 0.25
# Episodes are much shorter at this share of a length. Their first length needs this many episodes.
SHORTER, FEWEST_LENGTHS = 2 / 3, 50
FEWEST_POINTS = 8
MOST_NAMED = 3


@dataclass(frozen=True)
class Check:
    """The answer to one of the `QUESTIONS`. It is `open` if the evidence does not decide it.

    A finding also has a `title`, `advice`, and the `settings` to try that the advice names.
    """

    kind: str
    outcome: Literal["found", "passed", "open", "skipped"]
    evidence: str
    title: str = ""
    advice: str = ""
    settings: Values = field(default_factory=dict)


class Lead(NamedTuple):
    """By how much one mean exceeds another, or zero, with its 95% interval if one is known."""

    mean: float
    low: float | None
    high: float | None

    @property
    def is_ahead(self) -> bool:
        return self.low is not None and self.low > 0

    def __str__(self) -> str:
        if self.low is None or self.high is None or self.low == self.high:
            return number(self.mean)
        return f"{number(self.mean)} (95% interval {number(self.low)} to {number(self.high)})"


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.3g}"


def findings_among(checks: Iterable[Check]) -> list[Check]:
    found = (check for check in checks if check.outcome == "found")
    return sorted(found, key=lambda check: list(QUESTIONS).index(check.kind))


def are_rivals(episodes: Sequence[Episode]) -> bool:
    """Whether one agent's gain tends to be another's loss. Their mean return then says little."""
    returns = np.array([episode.returns for episode in episodes])
    # For independent agents the two variances are equal, up to this much noise.
    share = max(1 - 3 / math.sqrt(len(returns)), 1e-9)
    return bool(returns.sum(1).var() < share * returns.var(0).sum())


def against_random(
    lead: Lead,
    ours: Sequence[float],
    theirs: Sequence[float],
    evidence: str,
    settings: Values,
    enough: float = math.inf,
) -> Check:
    """Episodes that show no lead are no evidence that there is none, unless they rule one out.

    From `enough` episodes on, it is a finding in itself that none shows.
    """
    if lead.is_ahead:
        return Check("random", "passed", evidence)
    deviation = math.sqrt((pvariance(ours) + pvariance(theirs)) / 2)
    high = lead.mean if lead.high is None else lead.high
    title, more = "The policy is no better than random play", {"steps": 4 * settings["steps"]}
    if (count := min(len(ours), len(theirs))) < 5 or high > SMALL_LEAD * deviation:
        if count < enough:
            return Check("random", "open", f"{evidence} These episodes are too few to decide.")
        title = "The policy cannot be told from random play"
    if len({*ours, *theirs}) == 1 and "rewards" in settings:
        evidence += " Every episode had the same return, so no action was seen to matter."
        advice = "If the reward is rare, add a bonus for new states, or begin with easier stages."
        return Check("random", "found", evidence, title, advice, more | {"rewards.rnd": True})
    advice = (
        "Train for longer. If the curve stays flat, check that the observation shows what the "
        "reward depends on, and if that lies in the past, set `model.memory`."
    )
    return Check("random", "found", evidence, title, advice, more)


def against_limit(
    name: str, limit: float, cost: Lead, whose: str, settings: Values, best_keeps: bool
) -> Check:
    """`cost` is the mean episode sum. A policy that uses all of its limit is over it in half of
    all samples, so only an interval that lies over it is a finding.
    """
    evidence = f"{whose} `{name}` adds up to {cost} per episode, and its limit is {limit:g}."
    if not breaks(cost.mean, limit):
        return Check("limit", "passed", evidence)
    if cost.low is not None and not breaks(cost.low, limit):
        return Check("limit", "open", f"{evidence} That is over it, but within the noise.")
    tried: dict[str, Any] = {"steps": 2 * settings["steps"]}
    if (settings.get("constraints") or {}).get(name) != limit:
        advice, tried = "It was not trained with this limit.", {f"constraints.{name}": limit}
    elif best_keeps:
        advice = (
            "An earlier checkpoint kept its limits, and `--best` takes it. Or train for longer."
        )
    else:
        advice = (
            "Train for longer. If the cost does not fall, check that a rule can keep the limit."
        )
    return Check("limit", "found", evidence, f"The limit on {name} is broken", advice, tried)


def stuck_at_bounds(
    pinned: Sequence[Pinned], harm: str, settings: Values, better_range: np.ndarray | None = None
) -> Check:
    title = "Actions are stuck at a bound" if pinned[1:] else "An action is stuck at a bound"
    advice = "Train anew, with an `action_range` that fits the sensible actions."
    tried: dict[str, Any] = {}
    if better_range is not None:
        ends = [[float(f"{end:.6g}") for end in side] for side in better_range]
        tried["action_range"] = [side[0] if len(set(side)) == 1 else side for side in ends]
    elif pinned[0].is_of_range:
        tried["action_range"] = "bounds"
    else:
        advice = (
            "Take smaller steps, so that the policy does not overshoot. If sensible actions lie "
            "in a small part of the bounds, narrow those, or for one agent set `action_range`."
        )
        smaller = ("lr", "std_start")
        tried = {key: _rounded(settings[key] / 3) for key in smaller if key in settings}
    return Check("bound", "found", f"{list_pinned(pinned)}. {harm}", title, advice, tried)


def list_pinned(pinned: Sequence[Pinned]) -> str:
    more = len(pinned) - MOST_NAMED
    return "; ".join(map(str, pinned[:MOST_NAMED])) + f"; and so are {more:,} more" * (more > 0)


def giving_up(lines: Sequence[Line], harm: str | None, settings: Values) -> Check:
    """Where every step costs, ending an episode pays, whether by success or by failure.

    Only a `harm` tells the two apart: a better player whose episodes last longer. Without one, it
    is suspect if the steps that were saved gained little, as when each ending has a penalty.
    """
    if settings["curriculum"] or settings.get("self_play"):
        why = "Under a curriculum or self-play, episodes may get shorter by design."
        return Check("ending", "skipped", why)
    known = [line for line in lines if (line.get("episodes") or 0) >= FEWEST_LENGTHS]
    curves = points(known, "length_mean"), points(known, return_metric(lines))
    if min(curve.shape[1] for curve in curves) < FEWEST_POINTS:
        return Check("ending", "skipped", "The run has too few episodes to tell.")
    (long, short), (start, end) = ((curve[1, 0], by_tenths(curve)[-1]) for curve in curves)
    evidence = (
        f"In training, episodes went from {number(long)} steps to {number(short)}, and their "
        f"return from {number(start)} to {number(end)}."
    )
    if not (start < end < 0 and short <= SHORTER * long):
        return Check("ending", "passed", evidence)
    step_cost = (end - start) / (long - short)
    penalty = -end - step_cost * short
    is_penalised = penalty > step_cost * long
    advice = "If ending is a failure, give it a larger penalty, or pay for each step that lasts."
    tried = {}
    # Under this discount, to go on for ever costs a quarter of the penalty.
    gamma = max(1 - _rounded(4 * step_cost / penalty), 0.5) if is_penalised else 1
    if gamma < settings.get("gamma", 0):
        advice += " A lower `gamma` also makes going on cheaper."
        tried["gamma"] = round(gamma, 6)
    if harm:
        title = "The policy has learned to give up, as ending costs less than going on"
        return Check("ending", "found", f"{evidence} {harm}", title, advice, tried)
    if not is_penalised:
        return Check("ending", "passed", f"{evidence} Nothing shows that their end is a failure.")
    doubt = "The policy may have learned to give up, which a rule that lasts longer would show."
    options = f" Try {as_options(tried)}." if tried else ""
    return Check("ending", "open", f"{evidence} {doubt} {advice}{options}")


def early_loss_of_entropy(lines: Sequence[Line], harm: str | None, settings: Values) -> Check:
    """Of continuous actions it takes the deviation, as their entropy has no zero."""
    metric = "action_std" if points(lines, "action_std").size else "entropy"
    steps, values = points(lines, metric)
    if len(steps) < FEWEST_POINTS:
        why = "The run is too short to tell." if len(steps) else "The metrics have no `entropy`."
        return Check("entropy", "skipped", why)
    # The first update may already have taken most of it.
    start = max(values.max(), math.log(2) if metric == "entropy" else 0)
    evenly = np.linspace(steps[0], steps[-1], 200)
    is_low = np.interp(evenly, steps, values) < GONE * start
    is_gone = [is_low[at] and is_low[at:].mean() >= MOSTLY for at in range(len(evenly))]
    if not any(is_gone) or (gone_at := evenly[np.argmax(is_gone)]) > EARLY * steps[-1]:
        evidence = f"`{metric}` went from {number(values[0])} to {number(values[-1])}"
        return Check("entropy", "passed", f"{evidence}, and did not vanish early.")
    evidence = (
        f"`{metric}` was below {number(GONE * start)} by step {gone_at:,.0f} of {steps[-1]:,.0f}, "
        "and mostly stayed there."
    )
    if _rose_late(points(lines, return_metric(lines))):
        return Check("entropy", "passed", f"{evidence} The return went on rising.")
    if not harm:
        return Check("entropy", "passed", f"{evidence} Nothing shows that this did harm.")
    tried = {"lr": _rounded(settings["lr"] / 3)}
    if "entropy_final" in settings:
        tried["entropy_weight"] = _rounded(max(3 * settings["entropy_weight"], 0.03))
    elif "entropy_share" in settings and metric == "entropy":
        tried["entropy_share"] = _rounded((1 + settings["entropy_share"]) / 2)
    title = "Entropy was gone too early, so the policy stopped exploring"
    advice = "Keep the policy from settling before it has tried the alternatives."
    return Check("entropy", "found", f"{evidence} {harm}", title, advice, tried)


def _rose_late(curve: np.ndarray) -> bool:
    """Whether the second half of the run added a quarter to what the first half had gained."""
    if not curve.size:
        return False
    tenths, start = by_tenths(curve), curve[1, 0]
    gained = tenths[:5].max() - start
    return bool(gained > 0 and tenths[7:].min() - start > 1.25 * gained)


def return_metric(lines: Sequence[Line]) -> str:
    """In a Unity scene, a policy is judged with its group rewards."""
    has_total = any("total_return_mean" in line for line in lines)
    return "total_return_mean" if has_total else "return_mean"


def fall_from_peak(lines: Sequence[Line], deviation: float, settings: Values) -> Check:
    """`deviation` is that of one episode's return, and says how far the curve moves by chance."""
    if settings["curriculum"] or settings.get("self_play") or settings.get("constraints"):
        why = "Under a curriculum, self-play or constraints, the return may fall by design."
        return Check("fell", "skipped", why)
    curve, counts = points(lines, return_metric(lines)), points(lines, "episodes")
    if curve.shape[1] < FEWEST_POINTS or not counts.size:
        return Check("fell", "skipped", "The run has too few returns to tell.")
    tenths, (start, end) = by_tenths(curve), curve[1, [0, -1]]
    peak, at = tenths.max(), np.interp(tenths.argmax() + 0.5, [0, 10], curve[0, [0, -1]])
    noise = 4 * deviation * math.sqrt(2 / np.clip(np.interp(at, *counts), 1, 100))
    evidence = (
        f"The training return began at {number(start)}, was {number(peak)} around step "
        f"{at:,.0f}, and ended at {number(end)}."
    )
    if not (0 < noise < min(peak - start, peak - end) and peak - end > (peak - start) / 2):
        return Check("fell", "passed", evidence)
    title = "The policy lost more than half of what it had learned"
    advice = "Evaluate during training, so that `--best` has the peak, and take smaller steps."
    tried = {"lr": _rounded(settings["lr"] / 3)}
    if not settings["eval"]["every_steps"]:
        tried["eval.every_steps"] = max(settings["steps"] // 20, 1)
    return Check("fell", "found", evidence, title, advice, tried)


def idle_critic(
    lines: Sequence[Line],
    returns: Sequence[float],
    harm: str | None,
    settings: Values,
    predictable: float = 0.0,
) -> Check:
    """A linear fit to the observations explains the share `predictable` of the returns."""
    steps, values = points(lines, "explained_variance")
    if len(steps) < FEWEST_POINTS:
        why = "The metrics have no `explained_variance`."
        return Check("critic", "skipped", "The run is too short to tell." if len(steps) else why)
    explained = float(np.median(values[steps >= steps[-1] / 2]))
    evidence = f"`explained_variance` was {explained:.2f} in the second half of the run."
    if explained >= NOTHING_EXPLAINED:
        return Check("critic", "passed", evidence)
    title = "The critic explains nothing"
    if predictable >= MUCH_EXPLAINED:
        evidence += f" A linear fit to the observations explains {predictable:.2f} of the returns."
        advice = "The returns can be predicted, so let the critic learn more."
        tried: dict[str, Any] = {}
        if settings.get("normalize_rewards") is False:
            tried["normalize_rewards"] = True
        if "value_weight" in settings:
            tried["value_weight"] = max(2 * settings["value_weight"], 0.5)
        return Check("critic", "found", evidence, title, advice, tried)
    if not returns or math.sqrt(pvariance(returns)) <= 0.05 * abs(fmean(returns)):
        why = "The returns hardly vary, so there is nothing to explain."
        return Check("critic", "passed", f"{evidence} {why}")
    if not harm:
        why = "The returns may vary by chance alone, and nothing shows that it did harm."
        return Check("critic", "passed", f"{evidence} {why}")
    advice = (
        "The returns vary for reasons that the observation does not show. Add those to it, or "
        "give the policy memory. If they are pure chance, use a larger `batch`."
    )
    memory = {"model.memory": "gru"} if settings["model"]["memory"] == "none" else {}
    return Check("critic", "found", f"{evidence} {harm}", title, advice, memory)


def held_out_gap(evidence: str, settings: Values) -> Check:
    title = "The policy earns less on held-out episodes than in training"
    advice = (
        "Train on more varied episodes, with more data or with domain randomisation. Evaluate "
        "during training, so that `--best` has the checkpoint that did best on held-out ones."
    )
    every = settings["eval"]["every_steps"] or max(settings["steps"] // 20, 1)
    tried: dict[str, Any] = {"eval.every_steps": every}
    if settings["eval"]["every_steps"] and (hidden := settings["model"]["hidden"]):
        advice = (
            "Train on more varied episodes, with more data or with domain randomisation, or with "
            "a smaller network. `--best` has the checkpoint that did best on held-out ones."
        )
        tried = {"model.hidden": [max(size // 2, 1) for size in hidden]}
    return Check("gap", "found", evidence, title, advice, tried)


def as_options(settings: Values) -> str:
    """As they would be given to `rollick train`."""

    def option(key: str, value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        return f"--set {shlex.quote(f'{key}={text}')}"

    return " ".join(option(key, value) for key, value in settings.items())


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
