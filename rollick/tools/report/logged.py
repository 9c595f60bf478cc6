"""Fills in the report of a run that has no environment, from the logs that it learned from."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from policies.errors import UsageError
from policies.spec import AGENT_PART
from rollick.demos import fitting
from rollick.estimation.estimates import estimates
from rollick.store.checkpoints import Checkpoint
from rollick.tools.report import behaviour
from rollick.tools.report.contents import Mean, Report, Score
from rollick.tools.report.dependence import act, dependence
from rollick.tools.report.played import MOST_ACTIONS
from rollick.tools.report.trials import LARGE
from rollick.tools.report.watching import Situations, room_for
from rollick.training.findings import Check, number
from rollick.training.players import side_of
from rollout.inference import RecurrentState
from rollout.opponents import Trained
from rollout.scripts import Script


def examine_on_logs(
    report: Report, player: Checkpoint, rules: Sequence[Script], data: str, seed: int
) -> None:
    report.left_out.append(
        "There is no environment, so no episode is played, and there is no random play or "
        "`info` to compare with. If you have a simulator, name it with `--env`."
    )
    try:
        _describe(report, player, data, seed)
    except UsageError as error:
        report.left_out.append(f"The logs could not be read. {error}")
        return
    try:
        _estimate(report, player, rules, data, seed)
    except UsageError as error:
        report.left_out.append(f"The return is not estimated. {error}")


def _describe(report: Report, player: Checkpoint, data: str, seed: int) -> None:
    side, groups = cast(Trained, side_of(player)), player.env_spec.groups
    if any(policy.memory_size for policy in side.policies.values()):
        report.left_out.append("A policy with memory has its actions shown only in an environment.")
        return
    report.other_name = "the logs"
    for group, demos in fitting.load(data, player.env_spec).items():
        spec, live = groups[group], np.flatnonzero(demos.live)
        room = room_for(sum(array[:1].nbytes for array in demos.obs.values()))
        rows = np.random.default_rng(seed).permutation(live)[:room]
        situations = Situations(
            {part.name: demos.obs[part.name][rows] for part in spec.seen},
            None if demos.mask is None else demos.mask[rows],
            demos.first[rows],
            RecurrentState.blank(side.policies[group], len(rows)),
            demos.obs[AGENT_PART][rows, 0] if spec.has_identity else np.zeros_like(rows),
        )
        logged = behaviour.in_units(spec, (demos.continuous[rows], demos.discrete[rows]))
        actions = act(side, group, situations), logged
        every = behaviour.distributions(spec, f"{group}: " * (len(groups) > 1), *actions)
        report.actions += itertools.islice(every, MOST_ACTIONS)
        report.dependence[group] = dependence(side, group, situations)


def _estimate(
    report: Report, player: Checkpoint, rules: Sequence[Script], data: str, seed: int
) -> None:
    names = [("this policy", "policy"), *((x.name, "rule") for x in rules), ("the logs", "logs")]
    results = [one.result for one in estimates([player, *rules, None], data, seed)]
    report.scores = [
        Score(name, role, Mean(result["return_mean"], result["low"], result["high"]))
        for (name, role), result in zip(names, results, strict=True)
    ]
    ours, *others = results
    discounted = f" They are discounted by {ours['gamma']:g}." if ours["gamma"] < 1 else ""
    report.remarks = [
        f"Returns are estimated from {ours['episodes']:,} logged episodes, each with its likely "
        f"range.{discounted}",
        *dict.fromkeys(doubt for result in results for doubt in result["doubts"]),
    ]
    for (name, role), theirs in zip(names[1:], others, strict=True):
        report.checks.append(_against(role, name, ours, theirs, report.settings["steps"]))


def _against(
    kind: str, name: str, ours: dict[str, Any], theirs: dict[str, Any], steps: int
) -> Check:
    mean, other = ours["return_mean"], theirs["return_mean"]
    evidence = f"The estimates are {number(mean)} for the policy, and {number(other)} for {name}."
    if doubts := ours["doubts"] + theirs["doubts"]:
        return Check(kind, "open", " ".join([evidence, *dict.fromkeys(doubts)]))
    if mean >= other - LARGE * abs(other):
        return Check(kind, "passed", evidence)
    high = mean if ours["high"] is None else ours["high"]
    if high >= (other if theirs["low"] is None else theirs["low"]):
        return Check(kind, "open", f"{evidence} Their likely ranges overlap.")
    title, advice = f"The policy earns less than the {kind}", "Train for longer."
    evidence += " Their likely ranges do not overlap."
    return Check(kind, "found", evidence, title, advice, {"steps": 4 * steps})
