"""Checks demonstrations against a run's spaces, and lays them out for its learner."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from policies.errors import UsageError
from policies.parts import BadValue, Part
from policies.spec import AGENT_PART, Control, EnvSpec, Spec
from rollick.demos import file, minari_dataset
from rollick.demos.file import Track
from rollick.store import places
from rollout.batch import Demos, map_arrays

MINARI = minari_dataset.PREFIX


def load(reference: str, env_spec: EnvSpec) -> dict[str, Demos]:
    """The demonstrations by group. Each of the run's groups needs at least one episode."""
    if reference.startswith(MINARI) or Path(reference).is_dir():
        theirs, tracks = minari_dataset.read(reference)
    else:
        with places.file_to_read(reference) as path:
            theirs, tracks = file.read(path)
    if not tracks:
        raise UsageError(f"{reference} holds no episode. Record some with `rollick record`.")
    demos = {}
    for group, spec in env_spec.groups.items():
        of_group = [track for track in tracks if track.agent in spec.agents]
        if not of_group:
            raise UsageError(
                f"{reference} was made for {_who(list({t.agent: 0 for t in tracks}))}, and has no "
                f"episode for {_who(list(spec.agents))}. Record it in this environment."
            )
        episodes = [
            _as_rows(reference, track, theirs.spec_of(track.agent), spec) for track in of_group
        ]
        demos[group] = map_arrays(lambda *arrays: np.concatenate(arrays), *episodes)
    return demos


def lengths_vary(demos: Demos) -> bool:
    return len(set(np.diff([*demos.first.nonzero()[0], len(demos.first)]))) > 1


def _as_rows(reference: str, track: Track, theirs: Spec, spec: Spec) -> Demos:
    _refuse_other_spaces(reference, theirs, spec)
    rows, obs = len(track.reward) + 1, {}
    for was, part in zip(theirs.parts, spec.parts, strict=True):
        obs[part.name] = _read_anew(reference, track.obs[part.name], was, part)
    if len(spec.agents) > 1:
        obs[AGENT_PART] = np.full((rows, 1), spec.agents.index(track.agent))
    mask = np.ones((rows, sum(spec.branches)), dtype=bool) if spec.mask else None
    if mask is not None and track.mask is not None:
        mask[:-1] = track.mask
    actions = (np.pad(array, ((0, 1), (0, 0))) for array in (track.continuous, track.discrete))
    return Demos(obs, mask, np.arange(rows) == 0, np.arange(rows) < rows - 1, *actions)


def _read_anew(reference: str, stored: np.ndarray, was: Part, part: Part) -> np.ndarray:
    """The run may read a Box in another way than the file: as a table, or in another layout."""
    if was == part or was.sequence:
        return stored
    # A uint8 space from 0 to 1 was once stored as bytes, and holds the same numbers as floats.
    is_binary = was.dtype == "uint8" and stored.max() <= 1
    if was.kind == part.kind == "image" and was.dtype != part.dtype and not is_binary:
        raise UsageError(
            f"{reference} was made for other observations. Its {part.name} has {was.dtype} pixels, "
            f"and this environment's are {part.dtype}. Record it in this environment."
        )
    try:
        # Only this part's own array is passed, so there is no path to follow.
        return dataclasses.replace(part, path=()).encode(list(was.restore(stored)))
    except BadValue as error:
        raise UsageError(f"In {reference}, {error}. Record it in this environment.") from None


def _refuse_other_spaces(reference: str, theirs: Spec, spec: Spec) -> None:
    def leaves(of: Spec) -> tuple[list[Part], list[Control]]:
        """The spaces' parts and controls, without Rollick's choices of dtype and layout."""
        parts = [
            Part(p.name, p.path, "category" if p.sizes else "vector", p.shape, "", p.sizes, p.start)
            for p in of.parts
        ]
        return parts, [dataclasses.replace(control, dtype="") for control in of.controls]

    shown = (theirs.parts, spec.parts), (theirs.controls, spec.controls)
    for what, was, now, (had, has) in zip(
        ("observations", "actions"), leaves(theirs), leaves(spec), shown, strict=True
    ):
        if was != now:
            raise UsageError(
                f"{reference} was made for other {what}. It has {_listed(had)}, and this "
                f"environment has {_listed(has)}. Record it in this environment."
            )


def _listed(leaves: Any) -> str:
    return "; ".join(map(str, leaves))


def _who(agents: list[object]) -> str:
    return "a single agent" if agents == [None] else f"the agents {agents}"
