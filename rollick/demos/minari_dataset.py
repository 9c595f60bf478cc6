"""Reads a Minari dataset that is on this machine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from policies.errors import UsageError
from policies.roles import Roles
from policies.spaces import read_spec
from policies.spec import MASK_KEY, EnvSpec
from rollick.demos.file import Track
from rollick.demos.writer import to_track

PREFIX = "minari:"


def read(reference: str) -> tuple[EnvSpec, list[Track]]:
    """`minari:ID`, or the dataset's folder. Nothing is downloaded."""
    try:
        import minari

        if reference.startswith(PREFIX):
            dataset = minari.load_dataset(reference.removeprefix(PREFIX))
        else:
            dataset = minari.MinariDataset(Path(reference, "data"))
        episodes = list(dataset.iterate_episodes())
    except ImportError as error:
        raise UsageError(f"{reference}: {error}. Install Rollick's `minari` extra.") from None
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(
            f"{reference} is no demonstrations file, and no whole Minari dataset on this machine "
            f"(`minari download` fetches one): {error}"
        ) from None
    inside = MASK_KEY in getattr(dataset.observation_space, "spaces", ())
    source: Any = "observation" if inside else None
    roles = Roles().with_examples(*(episode.observations for episode in episodes[:1]))
    spec = read_spec((None,), dataset.observation_space, dataset.action_space, source, roles)
    tracks = [
        to_track(
            spec,
            _by_step(episode.observations),
            _by_step(episode.actions),
            episode.rewards,
            (episode.infos or {}).get(MASK_KEY),
            bool(episode.terminations[-1]),
        )
        for episode in episodes
    ]
    return EnvSpec("single", {"group_0": spec}), tracks


def _by_step(value: Any) -> list[Any]:
    """Minari nests arrays of all steps as the space nests."""
    if isinstance(value, Mapping):
        return [dict(zip(value, row, strict=True)) for row in _by_step(tuple(value.values()))]
    if isinstance(value, tuple):
        return list(zip(*map(_by_step, value), strict=True))
    return list(value)
