"""Plays runs and scripts on the same seeded episodes, and says which differences are noise."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from policies.errors import UsageError
from rollick.algorithms.pairings import TAKEN_NAMES
from rollick.evaluation import Playing, match_of, script_settings
from rollick.loading.environments import EnvSource
from rollick.loading.stored_run import apart_from_seed, required_env
from rollick.output.columns import aligned
from rollick.store import checkpoints
from rollick.store.checkpoints import Checkpoint
from rollick.store.object_store import parse_url
from rollick.system import paths
from rollick.tools.compare_info import details, period, refuse_absent, span, tables
from rollick.tools.same_task import sources_of
from rollick.training.intervals import (
    around,
    is_rate,
    margins_of_episodes,
    margins_of_gaps,
    margins_of_runs,
)
from rollick.training.players import find_script
from rollout.envs.entries import optional_parts
from rollout.episodes import Episode, by_team
from rollout.evaluate import Evaluator
from rollout.limits import Limits, broken_limits, limit_excess
from rollout.scripts import Script

# Rewards are float32, so returns that differ by less than this share may be equal.
ROUNDING = 1e-6


def compare(
    names: Sequence[str], episodes: int, metrics: Sequence[str] = (), **playing: Any
) -> list[dict[str, Any]]:
    """A row for each script and each group of runs. All play what the first run evaluates on.

    `metrics` are keys of `info`. All are held to every run's constraints, each at its first limit.
    """
    if taken := [name for name in metrics if name in TAKEN_NAMES]:
        raise UsageError(
            f"`{taken[0]}_mean` is another figure. Give that key of `info` a new name."
        )
    how = Playing(**playing)
    found = dict.fromkeys(one for name in names for one in runs_in(name))
    players = {name: how.open(name) for name in found}
    runs = {name: one for name, one in players.items() if isinstance(one, Checkpoint)}
    first = next(iter(runs.values())).settings if runs else script_settings(how)
    required_env(first["env"])
    own = {name: run.settings for name, run in runs.items()}
    own |= {name: first for name in players if name not in runs}
    sources, limits = sources_of(own), dict[str, float]()
    for settings in own.values():
        limits = settings.get("constraints", {}) | limits
    first = first | {"constraints": limits}
    others = [name for name in dict.fromkeys(metrics) if name not in limits]
    # Every one is checked before the first plays.
    matches = {
        name: match_of(
            run, sources[name], first | {"wrappers": own[name]["wrappers"]}, episodes, how
        )
        for name, run in runs.items()
    }
    leading = next(iter(matches.values()), None)
    for name, one in players.items():
        if isinstance(one, Script):
            matches[name] = match_of_script(one, leading, sources[name], first, episodes, how)
    groups: dict[Any, dict[str, list[Episode]]] = {}
    for name in players:
        match = matches[name]
        key: Any = apart_from_seed(runs[name].trained_with) if name in runs else name
        # The same seed again is another checkpoint or copy of a run, and no independent one.
        while name in runs and any(_same_seed(runs[name], runs[n]) for n in groups.get(key, ())):
            key = (key,)
        summed = (*match.summed, *optional_parts(others))
        groups.setdefault(key, {})[name] = dataclasses.replace(match, summed=summed).play()
    refuse_absent(others, [one for own in groups.values() for run in own.values() for one in run])
    return rows_of(list(groups.values()), limits, others)


def match_of_script(
    script: Script,
    of_run: Evaluator | None,
    source: EnvSource,
    values: Mapping[str, Any],
    episodes: int,
    how: Playing,
) -> Evaluator:
    """A script takes the run's place, so that it has the same agents, sides and spaces.

    A run that learned from a table sees the environment as rows, and a script does not.
    """
    if of_run is None or of_run.env_spec.table:
        return match_of(script, source, values, episodes, how)
    return dataclasses.replace(of_run, player=script)


def _same_seed(one: Checkpoint, other: Checkpoint) -> bool:
    return bool(one.settings["seed"] == other.settings["seed"])


def runs_in(name: str) -> list[str]:
    """A folder that is no run stands for the runs below it."""
    if parse_url(name) or find_script(name) or checkpoints.has_any(path := paths.existing(name)):
        return [name]
    below = sorted(one.parent for one in path.rglob(paths.METRICS))
    runs = [str(Path(name, one.relative_to(path))) for one in below if checkpoints.has_any(one)]
    return runs or [name]


def rows_of(
    groups: Sequence[Mapping[str, Sequence[Episode]]],
    limits: Limits | None = None,
    metrics: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """Each group has every member's episodes. The best has the highest return among those with the
    least excess over the `limits`.

    The noise of a mean is that of its episodes plus that of its runs. A difference is taken
    episode by episode, which removes the luck that both had. A Unity scene cannot repeat its
    episodes, so there the differences keep the luck of both, and the interval is as much wider.
    """
    means = [[fmean(one.score for one in run) for run in group.values()] for group in groups]
    first = next(iter(groups[0].values()))
    more = [_beside_return(list(group.values()), limits or {}, metrics) for group in groups]
    excesses = [own.get("limit_excess", 0.0) for own in more]
    groups = _independent(groups)
    scores = [np.array([[one.score for one in run] for run in group.values()]) for group in groups]
    best = min(range(len(groups)), key=lambda place: (excesses[place], -fmean(means[place])))
    top, rows = scores[best], []
    for group, table, own, excess in zip(groups, scores, means, excesses, strict=True):
        mean, of_runs = fmean(own), margins_of_runs(own)
        by_episode = table.mean(0).tolist()
        if not is_rate(by_episode):  # successes that look alike may still be chance
            by_episode = by_episode[: _period(list(group.values()))]
        low, high = around(mean, margins_of_episodes(by_episode), of_runs)
        distinct = _period([*group.values(), *groups[best].values()])
        gap, gaps = mean - fmean(means[best]), (table.mean(0) - top.mean(0))[:distinct].tolist()
        of_gaps = margins_of_gaps(gaps, ROUNDING * max(np.abs(table).max(), np.abs(top).max()))
        noises = of_gaps, of_runs, margins_of_runs(means[best])
        gap_low, gap_high = (0.0, 0.0) if table is top else around(gap, *noises)
        is_rival = table is not top and excess == excesses[best]
        rows.append(
            {"name": ", ".join(group), "return_mean": mean, "low": low, "high": high}
            | {"runs": list(group), "episodes": len(first), "distinct_episodes": distinct}
            | {"same_episodes": first[0].team is None, "best": table is top}
            | {"difference": gap, "difference_low": gap_low, "difference_high": gap_high}
            | {"within_noise": is_rival and (gap_high is None or gap_high >= 0)}
        )
    return [row | own for row, own in zip(rows, more, strict=True)]


def _beside_return(
    runs: Sequence[Sequence[Episode]], limits: Limits, metrics: Sequence[str]
) -> dict[str, Any]:
    names = [*limits, *metrics]
    found: dict[str, Any] = {"metrics": names} | details(runs, names)
    if not limits:
        return found
    costs = {name: found[f"{name}_mean"] for name in limits}
    return found | {"limits": dict(limits), "limit_excess": limit_excess(costs, limits)}


def _independent(
    groups: Sequence[Mapping[str, Sequence[Episode]]],
) -> list[dict[str, Sequence[Episode]]]:
    """With one episode for each team, and equally many for all."""
    teams = [{name: by_team(run) for name, run in group.items()} for group in groups]
    count = min(len(run) for group in teams for run in group.values())
    return [{name: run[:count] for name, run in group.items()} for group in teams]


def _period(played: Sequence[Sequence[Episode]]) -> int:
    same = zip(*played, strict=True)
    return period([[(one.start, one.length, one.returns) for one in own] for own in same])


def as_text(rows: Sequence[Mapping[str, Any]]) -> str:
    rows = sorted(rows, key=lambda r: (not r["best"], r.get("limit_excess", 0), -r["return_mean"]))
    metrics = rows[0]["metrics"]
    cells = [["", "Return", "95% interval", "Against the best"]]
    if metrics:
        cells[0].append("Worst tenth")
    for row in rows:
        gap = f"{row['difference']:+.4g} ({span(row['difference_low'], row['difference_high'])})"
        figures = f"{row['return_mean']:.5g}", span(row["low"], row["high"])
        worst = [f"{row['worst_tenth']:.5g}"] if metrics else []
        cells.append([_short(row), *figures, "" if row["best"] else gap, *worst])
    lines = []
    for table in cells, *tables({_short(row): row for row in rows}, metrics):
        lines += [*aligned(table), ""]
    lines += [*_what_was_played(rows), *_verdicts(rows)]
    if any(len(row["runs"]) == 1 for row in rows):
        lines.append("A single run's interval leaves out how much other seeds would differ.")
    return "\n".join(lines)


def _verdicts(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    first = _short(rows[0])
    if rows[0].get("limit_excess"):
        yield f"None keeps the limits. {first} comes closest."
    for row in rows:
        if row.get("limit_excess"):
            yield f"{_short(row)} breaks a limit: {broken_limits(row, row['limits'])}."
        elif row["within_noise"]:
            yield f"The difference between {first} and {_short(row)} is within the noise."
        elif not row["best"]:
            yield f"{first} is better than {_short(row)}."


def _what_was_played(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    episodes, distinct = rows[0]["episodes"], max(row["distinct_episodes"] for row in rows)
    if rows[0]["same_episodes"]:
        yield f"All played the same {episodes} episodes."
        if distinct < episodes:
            yield f"They repeat after {distinct}, and repeats are no further evidence."
        return
    yield f"Each played {episodes} episodes of its own, as a Unity scene cannot repeat them."
    yield "A return is one agent's, with its group reward."
    if distinct < episodes:
        yield f"They count as {distinct}, as teammates and repeats are no further evidence."


def _short(row: Mapping[str, Any]) -> str:
    first, count = row["runs"][0], len(row["runs"])
    return f"{first} ({count} seeds)" if count > 1 else first
