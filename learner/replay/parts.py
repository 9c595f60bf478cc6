"""Deals a saved replay out again, for a run that resumes with another size or number of learners.

A chain of blocks, which is one environment's rows, stays together.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from learner.sharing import Share

Saved = Mapping[str, Any]


def deal(parts: Sequence[Saved], share: Share, blocks: int) -> dict[str, Any]:
    """One learner's part, as if a ring of `blocks` had saved it. The oldest blocks may not fit.

    In each part's `arrays`, the first says which block follows each block.
    """
    parts = [part for part in parts if not part.get("is_copy")]
    ages = [_oldest_first(part) for part in parts]
    sizes = [len(order) for order in ages]
    starts = np.cumsum([0, *sizes[:-1]])
    following = np.concatenate([p["arrays"][0] + at for p, at in zip(parts, starts, strict=True)])
    recency = np.concatenate([np.linspace(0, 1, size) for size in sizes])
    order = np.concatenate([one + at for one, at in zip(ages, starts, strict=True)])
    order = order[recency.argsort(kind="stable")]

    chains = np.arange(len(order))
    for block in order:
        chains[following[block]] = chains[block]
    kept = order[np.isin(chains[order], _own_chains(chains, share))][-blocks:]

    arrays = []
    for pieces in zip(*(part["arrays"] for part in parts), strict=True):
        whole = np.concatenate(pieces)
        rows = len(whole) // max(len(order), 1)
        arrays.append(whole[(kept[:, None] * rows + np.arange(rows)).ravel()])
    places = np.zeros(len(order), dtype=np.int64)
    places[kept] = np.arange(len(kept))
    arrays[0] = places[following[kept]]
    highest = max(part["highest"] for part in parts)
    return {
        "allocated": len(kept),
        "steps": parts[0]["steps"],
        "highest": highest,
        "arrays": arrays,
    }


def _oldest_first(part: Saved) -> np.ndarray:
    used = len(part["arrays"][0])
    return np.arange(part["allocated"] - used, part["allocated"]) % part["shape"][0]


def _own_chains(chains: np.ndarray, share: Share) -> list[int]:
    """Each chain goes to the learner that has the fewest blocks so far, the longest first."""
    names, lengths = np.unique(chains, return_counts=True)
    loads, own = np.zeros(share.learners), []
    for index in np.argsort(-lengths, kind="stable"):
        loads[learner := loads.argmin()] += lengths[index]
        if learner == share.rank:
            own.append(names[index])
    return own
