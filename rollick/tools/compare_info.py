"""What `compare` shows beside the mean return: numbers from `info`, the tails, and scenarios."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from policies.errors import UsageError, nearest
from rollick.training.intervals import around, is_rate, margins_of_episodes, margins_of_runs
from rollout.episodes import Episode

# The episodes of each of some runs that differ only in their seed.
Runs = Sequence[Sequence[Episode]]
# An episode's number, or None if it has none.
Measure = Callable[[Episode], float | None]

MOST_SCENARIOS_SHOWN = 30


def period(marks: Sequence[Any]) -> int:
    """After how many episodes all that was played repeats, as in a fixed list of instances."""
    periods = (n for n in range(1, len(marks) // 2 + 1) if marks[n] == marks[0])
    return next((n for n in periods if marks[n:] == marks[:-n]), len(marks))


def refuse_absent(names: Sequence[str], played: Sequence[Episode]) -> None:
    """A name that only some policies' episodes give may be an event that the others avoid."""
    for name in names:
        if not any(name in (episode.sums or ()) for episode in played):
            known = {key for episode in played for key in episode.info or ()}
            close = f" The nearest is {nearest(name, known)!r}." if known else ""
            raise UsageError(f"No step's `info` had {name!r}. Correct `--metric`.{close}")


def details(runs: Runs, names: Sequence[str]) -> dict[str, Any]:
    """For each name, its sum over an episode as `NAME_mean`, and its last value as `info_NAME`."""
    by_scenario: dict[str, list[list[Episode]]] = defaultdict(lambda: [[] for _ in runs])
    for place, run in enumerate(runs):
        for episode in run:
            if episode.scenario is not None:
                by_scenario[episode.scenario][place].append(episode)
    scenarios = {}
    for scenario, own in sorted(by_scenario.items()):
        returns = _figures(own, lambda episode: episode.score)
        found = {"episodes": max(map(len, own)), "return_mean": returns["mean"]}
        scenarios[scenario] = found | {"low": returns["low"], "high": returns["high"]}
        scenarios[scenario] |= _numbers(own, names, runs)
    return _numbers(runs, names, runs) | {"scenarios": scenarios}


def _numbers(runs: Runs, names: Sequence[str], whole: Runs) -> dict[str, Any]:
    """`runs` may be a part of the `whole`, which says if a number is a flag."""
    found = {"worst_tenth": _tenths([one.score for run in runs for one in run])[0]}
    for name in names:
        sums = _figures(runs, partial(Episode.sum_of, name=name))
        found |= {f"{name}_{figure}": value for figure, value in sums.items()}
        ends = [one.info or {} for run in whole for one in run]
        if given := [info[name] for info in ends if name in info]:
            missing = 0.0 if is_rate(given) else None
            last = _figures(runs, partial(_last, name, missing))
            found[f"info_{name}"] = last.pop("mean")
            found |= {f"info_{name}_{figure}": value for figure, value in last.items()}
    return found


def _last(name: str, missing: float | None, episode: Episode) -> float | None:
    return (episode.info or {}).get(name, missing)


def _figures(runs: Runs, measure: Measure) -> dict[str, Any]:
    """The noise of a mean is that of its episodes plus that of its runs, as for the return."""
    by_run, by_number, marks = defaultdict(list), defaultdict(list), defaultdict(list)
    for place, run in enumerate(runs):
        for episode in run:
            if (value := measure(episode)) is not None:
                by_run[place].append(value)
                by_number[episode.number].append(value)
                marks[episode.number].append(
                    (episode.start, episode.length, episode.returns, value)
                )
    if not by_run:
        return dict.fromkeys(("mean", "low", "high", "lowest_tenth", "highest_tenth"))
    means, by_episode = list(map(fmean, by_run.values())), list(map(fmean, by_number.values()))
    if not is_rate(by_episode):
        by_episode = by_episode[: period(list(marks.values()))]
    low, high = around(fmean(means), margins_of_episodes(by_episode), margins_of_runs(means))
    lowest, highest = _tenths([value for own in by_run.values() for value in own])
    tails = {"lowest_tenth": lowest, "highest_tenth": highest}
    return {"mean": fmean(means), "low": low, "high": high} | tails


def _tenths(values: Sequence[float]) -> tuple[float, float]:
    """The means of the lowest tenth and of the highest."""
    ordered, count = sorted(values), math.ceil(len(values) / 10)
    return fmean(ordered[:count]), fmean(ordered[-count:])


def tables(
    rows: Mapping[str, Mapping[str, Any]], names: Sequence[str]
) -> Iterator[list[list[str]]]:
    """The cells of a table for each number, and of one for the scenarios. `rows` are by label."""
    shown = {}  # by heading, the key of the mean and the stem of the others
    for name in names:
        shown[f"{name}, summed"] = f"{name}_mean", name
        last = f"info_{name}"
        if any(name in row.get("limits", ()) for row in rows.values()):  # which are on the sum
            continue
        if any(
            _text(row.get(last)) not in ("none", _text(row[f"{name}_mean"]))
            for row in rows.values()
        ):
            shown[f"{name}, at the end"] = last, last
    for heading, (mean, stem) in shown.items():
        cells = [["", heading, "95% interval", "Lowest tenth", "Highest tenth"]]
        for label, row in rows.items():
            interval = span(row.get(f"{stem}_low"), row.get(f"{stem}_high"))
            tails = [_text(row.get(f"{stem}_{end}_tenth")) for end in ("lowest", "highest")]
            cells.append([label, _text(row.get(mean)), interval, *tails])
        yield cells
    scenarios = sorted({name for row in rows.values() for name in row["scenarios"]})
    if len(scenarios) > MOST_SCENARIOS_SHOWN:
        yield [[f"There are {len(scenarios)} scenarios. --json gives each one's figures."]]
    elif scenarios:
        cells = [["Scenario", "", "Episodes", "Return", "95% interval", *shown]]
        for scenario in scenarios:
            for label, row in rows.items():
                if own := row["scenarios"].get(scenario):
                    returns = _text(own["return_mean"]), span(own["low"], own["high"])
                    means = (_text(own.get(mean)) for mean, _ in shown.values())
                    cells.append([scenario, label, str(own["episodes"]), *returns, *means])
        yield cells


def _text(value: float | None) -> str:
    return "none" if value is None else f"{value:.5g}"


def span(low: float | None, high: float | None) -> str:
    return "unknown" if low is None else f"{low:.4g} to {high:.4g}"
