"""The demonstrations file: a World, and whole episodes of its agents as our arrays."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from policies.errors import UsageError
from policies.spec import Spec, World
from rollick import storage

KIND = "demonstrations"
VERSION = 1


class Track(NamedTuple):
    """One agent's episode of `L` steps. `obs` has `L + 1` rows; the other arrays have `L`."""

    agent: Any
    obs: dict[str, np.ndarray]
    mask: np.ndarray | None
    continuous: np.ndarray
    discrete: np.ndarray
    reward: np.ndarray
    terminated: bool


def refuse_unwritable(path: Path) -> None:
    """Call before the episodes are played, so that none is lost."""
    if path.exists():
        raise UsageError(f"{path} exists already. Choose another name, or delete it first.")
    storage.refuse_unwritable(path)


def write(path: Path, world: World, tracks: Sequence[Track]) -> None:
    episodes = [track._asdict() for track in tracks]
    storage.save(path, KIND, VERSION, {"world": world.to_data(), "episodes": episodes})


def read(path: Path) -> tuple[World, list[Track]]:
    data = storage.load(path, KIND, VERSION)
    try:
        world = World.from_data(data["world"])
        tracks = [Track(**episode) for episode in data["episodes"]]
        if all(_fits(world.spec_of(track.agent), track) for track in tracks):
            return world, tracks
    except (ValueError, TypeError, LookupError, AttributeError):
        pass
    raise storage.Damaged(f"{path} is damaged: its episodes do not fit its own spaces.")


def _fits(spec: Spec, track: Track) -> bool:
    length = len(track.reward)
    expected = [(track.obs[p.name], (length + 1, *p.stored_shape), p.dtype) for p in spec.parts]
    expected.append((track.continuous, (length, spec.continuous), "float32"))
    expected.append((track.discrete, (length, len(spec.branches)), "int64"))
    if track.mask is not None:
        expected.append((track.mask, (length, sum(spec.branches)), "bool"))
    counted = [(track.obs[part.name], part.sizes) for part in spec.parts if part.sizes]
    counted.append((track.discrete, spec.branches))
    return (
        length > 0
        and all(a.shape == s and a.dtype == t and np.isfinite(a).all() for a, s, t in expected)
        and all(((array >= 0) & (array < sizes)).all() for array, sizes in counted)
    )
