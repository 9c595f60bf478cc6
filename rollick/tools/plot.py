"""Draws learning curves. Runs that differ only in their seed make one line and a band."""

import io
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from policies.errors import UsageError, nearest
from rollick.loading.stored_run import apart_from_seed, settings_of
from rollick.store import places
from rollick.store.object_store import Url
from rollick.system.paths import METRICS
from rollick.tools.output import prepare
from rollick.training.history import Line, all_lines, points

AXES = {"steps": ("steps", "Environment steps"), "time": ("time_s", "Seconds of training")}
POINTS = 300
MOST_DIFFERENCES_NAMED = 3


class Curve(NamedTuple):
    """The mean over `runs`, with the lowest and the highest, where each run has a value.

    `stages` has each place where a run began a later stage of its curriculum, with that stage.
    """

    label: str
    runs: int
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    stages: Sequence[tuple[float, int]] = ()


def plot(runs: Sequence[str], out: str, x: str, metric: str) -> Path | Url:
    path = prepare(out, dict.fromkeys((".png", ".svg", ".pdf"), ("matplotlib",)), "view")
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    found, file = curves(runs, AXES[x][0], metric), io.BytesIO()
    with rc_context({"text.parse_math": False, "axes.spines.top": False}):
        figure = Figure((8, 4.5), 120, layout="constrained")
        axes = figure.subplots()
        for curve in found:
            label = f"{curve.label} ({curve.runs} runs)" if curve.runs > 1 else curve.label
            marker = "o" if len(curve.x) == 1 else ""
            (line,) = axes.plot(curve.x, curve.mean, label=label, marker=marker)
            axes.fill_between(curve.x, curve.low, curve.high, fc=line.get_color(), alpha=0.2)
            for place, stage in curve.stages:
                axes.axvline(place, color=line.get_color(), linestyle=":", linewidth=1)
                top = axes.get_xaxis_transform()
                axes.text(place, 1, str(stage), transform=top, ha="center", va="bottom", size=8)
        axes.set(xlabel=AXES[x][1], ylabel=metric, xlim=(0, None))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.spines.right.set_visible(False)
        axes.grid(alpha=0.3)
        figure.legend(loc="outside upper left", ncols=2 if len(found) > 3 else 1, frameon=False)
        figure.savefig(file, format=path.suffix[1:].lower())
    places.write(path, file.getvalue())
    return path


def curves(runs: Sequence[str], x: str, metric: str) -> list[Curve]:
    groups: dict[tuple[tuple[str, str], ...], list[np.ndarray]] = defaultdict(list)
    stages: dict[tuple[tuple[str, str], ...], list[tuple[float, int]]] = defaultdict(list)
    with ExitStack() as stack:
        parents = [stack.enter_context(places.metrics_to_read(one)) for one in dict.fromkeys(runs)]
        for folder in dict.fromkeys(folder for one in parents for folder in _run_folders(one)):
            key = apart_from_seed(settings_of(folder))
            groups[key].append(_points(folder, x, metric))
            stages[key] += stage_starts(all_lines(folder), x)
    alike = list(map(dict, groups))
    return [
        _curve(_label(dict(key), alike), found)._replace(stages=stages[key])
        for key, found in groups.items()
    ]


def _run_folders(path: Path) -> list[Path]:
    if not (found := sorted(file.parent for file in path.rglob(METRICS))):
        raise UsageError(
            f"There is no run with metrics in {path}. Give run folders, or their parent."
        )
    return found


def stage_starts(lines: Iterable[Line], x: str) -> list[tuple[float, int]]:
    pairs = itertools.pairwise(line for line in lines if "stage" in line and x in line)
    return [(was[x], now["stage"]) for was, now in pairs if was["stage"] != now["stage"]]


def _points(folder: Path, x: str, metric: str) -> np.ndarray:
    if not (found := points(all_lines(folder), metric, x)).size:
        keys = {x}.union(*all_lines(folder))
        why = (
            "Not every environment has ended an episode"
            if metric in keys
            else f"The nearest is `{nearest(metric, keys)}`"
        )
        raise UsageError(f"{folder} has no value of `{metric}`. {why}.")
    return found


def _curve(label: str, runs: Sequence[np.ndarray]) -> Curve:
    x = np.unique(np.concatenate([run[0] for run in runs]))
    x = x[np.unique(np.linspace(0, len(x) - 1, POINTS).astype(int))]
    y = np.stack([np.interp(x, run[0], run[1], left=np.nan, right=np.nan) for run in runs])
    # Where only some of the runs have a value, their mean would jump.
    if (shared := ~np.isnan(y).any(0)).sum() > 1:
        x, y = x[shared], y[:, shared]
    return Curve(label, len(runs), x, np.nanmean(y, 0), np.nanmin(y, 0), np.nanmax(y, 0))


def _label(settings: Mapping[str, str], groups: Sequence[Mapping[str, str]]) -> str:
    """The algorithm and the environment, and what sets these runs apart from others with both."""
    task = settings.get("algo"), settings.get("env")
    peers = [other for other in groups if (other.get("algo"), other.get("env")) == task]
    apart = [f"{k}={v}" for k, v in settings.items() if any(other.get(k) != v for other in peers)]
    env = "" if task[1] in (None, "None") else f" on {str(task[1]).rpartition(':')[2]}"
    return ", ".join([f"{task[0]}{env}", *apart[:MOST_DIFFERENCES_NAMED]])
