"""Reads a run's metrics back, as curves. The driver uses this, so it imports no torch."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rollick.store import pieces
from rollick.store.folder import parse_metrics

MOST_LINES = 2000

Line = Mapping[str, Any]


def all_lines(run: Path) -> Iterator[Line]:
    """Damaged lines are passed over, as is the half line of a live run."""
    return filter(None, map(parse_metrics, pieces.read_metrics(run).splitlines()))


def some_lines(run: Path) -> list[Line]:
    """About `MOST_LINES` of them, evenly spaced, and as many of those with an evaluation."""
    texts, kept = pieces.read_metrics(run).splitlines(), set[int]()
    evaluated = [at for at, text in enumerate(texts) if b'"eval_return_mean"' in text]
    for places in (range(len(texts)), evaluated):
        kept.update(places[:: len(places) // MOST_LINES + 1], places[-1:])
    return list(filter(None, (parse_metrics(texts[at]) for at in sorted(kept))))


def points(lines: Iterable[Line], metric: str, x: str = "steps") -> np.ndarray:
    """`[2, N]`, in the order of `x`. Lines without both numbers are passed over."""
    found = []
    for line in lines:
        with suppress(ValueError, LookupError, TypeError, OverflowError):
            found.append((float(line[x]), float(line[metric])))
    pairs = np.reshape(sorted(found, key=lambda point: point[0]), (-1, 2))
    return pairs[np.isfinite(pairs).all(1)].T


def by_tenths(curve: np.ndarray) -> np.ndarray:
    """The mean of a curve over each tenth of its steps, however its points are spaced."""
    steps, values = curve
    return np.interp(np.linspace(steps[0], steps[-1], 200), steps, values).reshape(10, -1).mean(1)
