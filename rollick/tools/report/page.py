"""Lays a report out as one HTML page, which has no script and loads nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import numpy as np

from rollick.config import credentials
from rollick.config.nested import dotted
from rollick.tools.plot import stage_starts
from rollick.tools.report.charts import Chart, Curve, Level, Scale, line_chart, step_chart
from rollick.tools.report.contents import Report
from rollick.training import findings
from rollick.training.history import points
from rollout.limits import breaks

# The metrics that get a small chart where a run has them, with what each shows.
HEALTH = {
    "length_mean": "Episode length",
    "win_rate": "Share of games won",
    "elo": "Elo rating",
    "entropy": "Entropy",
    "action_std": "Deviation of actions",
    "explained_variance": "Variance that the critic explains",
    "q_mean": "Q-value",
}
OFFLINE_LOSSES = "bc_loss", "q_loss", "state_value_loss"
MOST_INFO_CURVES, MOST_INFO_ROWS = 6, 40


def render(report: Report) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_without_secrets,
    )
    templates.filters |= {"number": findings.number, "options": findings.as_options}
    templates.filters["percent"], templates.tests["over"] = _percent, breaks
    series = report.episode.series if report.episode else []
    ends = [end for score in report.scores for end in score.returns if end is not None]
    keys = list(dict.fromkeys(key for score in report.scores for key in score.info))
    return templates.get_template("page.html").render(
        report=report,
        findings=findings.findings_among(report.checks),
        questions=findings.QUESTIONS,
        score_scale=Scale.over(ends) if ends else None,
        curves=list(_return_charts(report)),
        cost_curves=list(_cost_charts(report)),
        health=list(_health_charts(report)),
        strips=[step_chart(one.name, one.kind, one.values, one.labels) for one in series],
        info_keys=keys[:MOST_INFO_ROWS],
        more_info=len(keys[MOST_INFO_ROWS:]),
        info_curves=list(_info_charts(report)),
        settings=list(dotted(report.settings)),
    )


def _without_secrets(value: Any) -> Any:
    """Markup is a kind of str, and is our own."""
    return credentials.hidden(value) if type(value) is str else value


def _percent(share: float) -> str:
    if 0 < share < 0.005 or 0.995 <= share < 1:
        return "<1%" if share < 0.5 else ">99%"
    return f"{share:.0%}"


def _return_charts(report: Report) -> Iterator[Chart]:
    """Baselines are drawn only beside a curve of the task that they played."""
    metric, stages = findings.return_metric(report.lines), stage_starts(report.lines, "steps")
    others = [one for one in report.scores if one.role in ("rule", "random")]
    levels = [(one.name, one.role, one.returns.mean) for one in others]
    beside, apart = list[Curve](), list[Curve]()
    for role, key in ("training", metric), ("evaluation", f"eval_{metric}"):
        if (curve := points(report.lines, key)).size:
            (beside if role in report.curves_compare else apart).append((role, role, curve))
    if beside:
        yield line_chart(_title(beside), beside, levels, stages)
        yield from _close_up(beside, levels)
    if apart:
        note = "The baselines played another task, so they are not drawn here." if levels else ""
        yield line_chart(_title(apart), apart, (), stages, note)


def _title(curves: Sequence[Curve]) -> str:
    return f"Return in {' and '.join(role for _, role, _ in curves)}"


def _close_up(curves: Sequence[Curve], levels: Sequence[Level]) -> Iterator[Chart]:
    """Where random play, or a poor start, is so far below that it flattens the rest."""
    half = max(curve[0, -1] for _, _, curve in curves) / 2
    late = [
        (x, role, curve[:, curve[0] >= half]) for x, role, curve in curves if curve[0, -1] >= half
    ]
    rules, flat = [one for one in levels if one[1] == "rule"], 0.1 * _height(curves, levels)
    if 0 < _height(curves, rules) < flat:
        yield line_chart("Close up", curves, rules)
    elif rules and 0 < _height(late, rules) < flat:
        yield line_chart("The second half, close up", late, rules, start=half)


def _height(curves: Sequence[Curve], levels: Sequence[Level]) -> float:
    return float(np.ptp([*(y for _, _, own in curves for y in own[1]), *(y for _, _, y in levels)]))


def _cost_charts(report: Report) -> Iterator[Chart]:
    for name, limit in report.limits.items():
        keys = ("training", f"{name}_mean"), ("evaluation", f"eval_{name}_mean")
        curves = [(role, role, points(report.lines, key)) for role, key in keys]
        if curves := [one for one in curves if one[2].size]:
            yield line_chart(name, curves, [("limit", "found", limit)], y_ticks=4)


def _health_charts(report: Report) -> Iterator[Chart]:
    for key, title in HEALTH.items():
        if len(set((curve := points(report.lines, key))[1])) > 1:
            if key == "explained_variance":  # which has no lower bound
                curve[1] = curve[1].clip(-1)
            yield line_chart(title, [(key, "training", curve)], y_ticks=4)
    for key in OFFLINE_LOSSES:
        if (held_out := points(report.lines, f"held_out_{key}")).size or key == "bc_loss":
            curves = [
                (key, "training", points(report.lines, key)),
                ("held out", "evaluation", held_out),
            ]
            if curves := [one for one in curves if one[2].size]:
                yield line_chart(key, curves, y_ticks=4)


def _info_charts(report: Report) -> Iterator[Chart]:
    """Of the numbers that changed in training."""
    keys = [key for line in report.lines[-1:] for key in line if key.startswith("info_")]
    curves = ((key, points(report.lines, key)) for key in keys[:MOST_INFO_ROWS])
    changed = [(key, curve) for key, curve in curves if len(set(curve[1])) > 1]
    for key, curve in changed[:MOST_INFO_CURVES]:
        yield line_chart(key.removeprefix("info_"), [(key, "training", curve)], y_ticks=4)
