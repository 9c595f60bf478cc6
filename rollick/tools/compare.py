"""Plays runs and scripts on the same seeded episodes, and says which differences are noise."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollick.config import env_roles
from rollick.config.env_settings import task_of
from rollick.evaluation import Playing, match_of, script_settings
from rollick.loading.players import find_script
from rollick.store import checkpoints, paths
from rollick.store.checkpoints import Checkpoint
from rollick.store.object_store import parse_url
from rollick.store.stored_run import apart_from_seed, required_env
from rollick.training.intervals import around, half_width

log = logging.getLogger("rollick")


def compare(names: Sequence[str], episodes: int, **playing: Any) -> list[dict[str, Any]]:
    """A row for each script and each group of runs. All play what the first run evaluates on."""
    how = Playing(**playing)
    found = dict.fromkeys(one for name in names for one in _runs_in(name))
    players = {name: how.open(name) for name in found}
    runs = {name: one for name, one in players.items() if isinstance(one, Checkpoint)}
    values = next(iter(runs.values())).settings if runs else script_settings(how)
    required_env(values["env"])
    (chosen := env_roles.chosen(values)).announce()
    for name, run in runs.items():
        if task_of(run.settings) != task_of(values):
            log.warning("%s has another environment, arguments or wrappers. It plays these.", name)

    # Every one is checked before the first plays.
    matches = {n: match_of(one, chosen.source, values, episodes, how) for n, one in players.items()}
    groups: dict[Any, dict[str, list[float]]] = {}
    for name, match in matches.items():
        key: Any = apart_from_seed(runs[name].trained_with) if name in runs else name
        # The same seed again is another checkpoint or copy of a run, and no independent one.
        while name in runs and any(_same_seed(runs[name], runs[n]) for n in groups.get(key, ())):
            key = (key,)
        groups.setdefault(key, {})[name] = [episode.score for episode in match.play()]
    return rows_of(list(groups.values()))


def _same_seed(one: Checkpoint, other: Checkpoint) -> bool:
    return bool(one.settings["seed"] == other.settings["seed"])


def _runs_in(name: str) -> list[str]:
    """A folder that is no run stands for the runs below it."""
    if parse_url(name) or find_script(name) or checkpoints.has_any(path := paths.existing(name)):
        return [name]
    below = sorted(one.parent for one in path.rglob(paths.METRICS))
    runs = [str(Path(name, one.relative_to(path))) for one in below if checkpoints.has_any(one)]
    return runs or [name]


def rows_of(groups: Sequence[Mapping[str, Sequence[float]]]) -> list[dict[str, Any]]:
    """Each group has every member's returns, episode by episode.

    The noise of a mean is that of its episodes plus that of its runs. A difference is taken
    episode by episode, which removes the luck that both had.
    """
    tables = [np.array(list(group.values())) for group in groups]
    top = max(tables, key=np.mean)
    rows = []
    for group, table in zip(groups, tables, strict=True):
        by_episode, by_run = table.mean(0), table.mean(1).tolist()
        mean, gaps = float(table.mean()), (by_episode - top.mean(0)).tolist()
        low, high = around(mean, half_width(by_episode.tolist(), by_run))
        width = 0.0 if table is top else half_width(gaps, by_run, top.mean(1).tolist())
        gap = mean - float(top.mean())
        gap_low, gap_high = around(gap, width)
        rows.append(
            {"name": ", ".join(group), "return_mean": mean, "low": low, "high": high}
            | {"runs": list(group), "episodes": table.shape[1], "best": table is top}
            | {"difference": gap, "difference_low": gap_low, "difference_high": gap_high}
            | {"within_noise": table is not top and (gap_high is None or gap_high >= 0)}
        )
    return rows


def as_text(rows: Sequence[Mapping[str, Any]]) -> str:
    rows = sorted(rows, key=lambda row: (not row["best"], -row["return_mean"]))
    cells = [["", "Return", "95% interval", "Against the best"]]
    for row in rows:
        gap = f"{row['difference']:+.4g} ({_span(row['difference_low'], row['difference_high'])})"
        figures = [f"{row['return_mean']:.5g}", _span(row["low"], row["high"])]
        cells.append([_short(row), *figures, "" if row["best"] else gap])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["   ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    lines += ["", f"All played the same {rows[0]['episodes']} episodes."]
    for row in rows[1:]:
        first, other = _short(rows[0]), _short(row)
        lines.append(
            f"The difference between {first} and {other} is within the noise."
            if row["within_noise"]
            else f"{first} is better than {other}."
        )
    if any(len(row["runs"]) == 1 for row in rows):
        lines.append("A single run's interval leaves out how much other seeds would differ.")
    return "\n".join(lines)


def _short(row: Mapping[str, Any]) -> str:
    first, count = row["runs"][0], len(row["runs"])
    return f"{first} ({count} seeds)" if count > 1 else first


def _span(low: float | None, high: float | None) -> str:
    return "unknown" if low is None else f"{low:.4g} to {high:.4g}"
