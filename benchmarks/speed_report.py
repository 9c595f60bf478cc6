"""Shows the speed runs as a table and as bars. `results` holds each workload's runs by side."""

import math
from statistics import median

from benchmarks.workloads import WORKLOADS

COLUMNS = "Workload", "Side", "Median (range)", "Times as fast (range)", "Start-up", "Final return"
# A ratio does not count if our return is below the other side's by more than this share of it.
LARGEST_SHORTFALL = 0.25


def table(results):
    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    for name, runs in results.items():
        workload = WORKLOADS[name]
        for label, own in runs.items():
            figures = [run.figure for run in own]
            rows.append(
                [
                    name,
                    label,
                    f"{'Seconds' if workload.timed else 'Steps/s'}: {_spread(figures, _number)}",
                    _comparison(workload, label, runs),
                    _median_of([run.start_up_s for run in own], "{:.1f} s"),
                    _median_of([run.score for run in own], "{:,.0f}"),
                ]
            )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw(results, path):
    """Draws each side's median as a bar, and its range as a line."""
    from matplotlib.figure import Figure

    rows = math.ceil(len(results) / 2)
    figure = Figure((9, 1.6 * rows), 110, layout="constrained")
    for place, (name, runs) in enumerate(results.items(), 1):
        workload, axes = WORKLOADS[name], figure.add_subplot(rows, 2, place)
        for label, own in runs.items():
            figures = [run.figure for run in own]
            lengths = [min(one, workload.cap_s or math.inf) for one in figures]
            middle, colour = median(lengths), "tab:blue" if "Rollick" in label else "silver"
            spread = [[middle - min(lengths)], [max(lengths) - middle]]
            bars = axes.barh(label, middle, xerr=spread, color=colour, error_kw={"linewidth": 0.8})
            axes.bar_label(bars, [_number(median(figures))], padding=3)
        unit = "steps a second"
        if workload.timed:
            unit = f"seconds to a return of {workload.stop_return:,}"
        axes.set_title(f"{name}: {unit}", loc="left", size=10)
        axes.set(xticks=[], frame_on=False, xmargin=0.3, yinverted=True)
        axes.tick_params(length=0)
    figure.savefig(path)


def _fastest_peer(workload, runs):
    peers = [label for label in runs if workload.sides[label].library != "rollick"]
    fastest = min if workload.timed else max
    return fastest(peers, key=lambda label: median(run.figure for run in runs[label]), default=None)


def _comparison(workload, label, runs):
    """The speed ratios of one of our sides, each between two runs with the same seed."""
    side = workload.sides[label]
    other = side.beside or _fastest_peer(workload, runs)
    if side.library != "rollick" or other not in runs:
        return ""
    pairs = zip(runs[label], runs[other], strict=True)
    ratios = [workload.speed_ratio(ours.figure, theirs.figure) for ours, theirs in pairs]
    shown = f"{_spread(ratios, '{:.2f}'.format)} x {other}"
    if not side.beside and _learned_less(workload, runs[label], runs[other]):
        return f"{shown}; does not count, as the return is well below that of {other}"
    if side.target is None:
        return shown
    return f"{shown}; target {side.target}{'' if median(ratios) >= side.target else ', missed'}"


def _learned_less(workload, own, others):
    """In a race, all sides stop at one return. A short span may end no episode."""
    ours, theirs = (_median([run.score for run in runs]) for runs in (own, others))
    if workload.timed or ours is None or theirs is None:
        return False
    return theirs - ours > LARGEST_SHORTFALL * abs(theirs)


def _spread(values, show):
    if len(values) == 1:
        return show(values[0])
    return f"{show(median(values))} ({show(min(values))} to {show(max(values))})"


def _number(figure):
    if math.isinf(figure):
        return "not reached"
    return f"{figure:.1f}" if figure < 100 else f"{figure:,.0f}"


def _median(values):
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _median_of(values, pattern):
    middle = _median(values)
    return "" if middle is None else pattern.format(middle)
