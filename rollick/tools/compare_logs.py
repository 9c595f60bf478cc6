"""`compare` on logs: estimates runs and scripts beside the policy that made them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollick.estimation import estimates
from rollick.estimation.text import CAVEAT
from rollick.evaluation import Playing
from rollick.output.columns import aligned
from rollick.tools.compare import runs_in
from rollick.tools.compare_info import span


def compare(names: Sequence[str], data: str, **playing: Any) -> list[dict[str, Any]]:
    how = Playing(**playing)
    found = dict.fromkeys(one for name in names for one in runs_in(name))
    return estimates.compare({name: how.open_for_logs(name) for name in found}, data, how.seed)


def as_text(rows: Sequence[Mapping[str, Any]]) -> str:
    rows = sorted(rows, key=lambda row: (not row["best"], -row["return_mean"]))
    is_fitted = any(row["method"] == "fitted_q" for row in rows)
    interval = "Likely" if is_fitted else "95% interval"
    cells = [["", "Return", interval, "" if is_fitted else "Counts as", "Against the best"]]
    for row in rows:
        gap = f"{row['difference']:+.4g} ({span(row['difference_low'], row['difference_high'])})"
        figures = [f"{row['return_mean']:.5g}", span(row["low"], row["high"])]
        size = "" if is_fitted else f"{row['effective_sample_size']:,.0f} episodes"
        cells.append([row["name"], *figures, size, "" if row["best"] else gap])
    terms = "Returns are undiscounted, and estimates doubly robust."
    if is_fitted:
        terms = f"This is fitted Q evaluation, discounted by {rows[0]['gamma']:g}. {CAVEAT}"
    basis = f"All are estimated on the same {rows[0]['episodes']:,} logged episodes."
    return "\n".join([*aligned(cells), "", basis, terms, *_verdicts(rows)])


def _verdicts(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    best = rows[0]
    for row in rows[1:]:
        if row["within_noise"]:
            yield f"The difference between {best['name']} and {row['name']} is within the noise."
        elif not (best["doubts"] or row["doubts"]):
            yield f"{best['name']} is better than {row['name']}."
    for row in (row for row in rows if row["doubts"]):
        yield " ".join([f"Do not trust the estimate of {row['name']}.", *row["doubts"]])
