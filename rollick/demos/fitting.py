"""Checks demonstrations against a run's spaces, and lays them out for its learner."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from policies.controls import Control, rescaled
from policies.errors import UsageError
from policies.parts import BadValue, Part
from policies.spec import AGENT_PART, EnvSpec, Spec
from rollick.demos import file, minari_dataset, service_log, unity_demo
from rollick.demos.file import Track
from rollick.demos.table_spaces import converted
from rollick.store import places
from rollout.batch import Demos, map_arrays

MINARI = minari_dataset.PREFIX
# Cut episodes of two steps leave half of their steps. Fewer are left only if many have one.
FEWEST_USABLE = 0.5

# Gives the data's own spaces and tracks. Of a service's log, spaces that are given pick the steps.
Reader = Callable[[EnvSpec | None], tuple[EnvSpec, list[Track]]]

log = logging.getLogger("rollick")


def spaces_of(reference: str) -> EnvSpec:
    is_foreign = unity_demo.names_demos(reference) or _is_minari(reference)
    if is_foreign or service_log.names_log(reference):
        return reader_of(reference)(None)[0]
    with _opened(reference) as path:
        return dataclasses.replace(file.read_spaces(path), batched=None).for_new_run()


def reader_of(reference: str) -> Reader:
    """The files are read now, and only once."""
    if unity_demo.names_demos(reference):
        contents = unity_demo.read(reference)
    elif service_log.names_log(reference):
        return partial(service_log.tracks_of, reference, service_log.gather(reference))
    elif _is_minari(reference):
        contents = minari_dataset.read(reference)
    else:
        with _opened(reference) as path:
            contents = file.read(path)
    return lambda _: contents


def _is_minari(reference: str) -> bool:
    return reference.startswith(MINARI) or Path(reference).is_dir()


def _opened(reference: str) -> AbstractContextManager[Path]:
    if reference.lower().endswith((".csv", ".tsv", ".parquet")):
        raise UsageError(f"{reference} is a table. Turn it into episodes with `rollick import`.")
    return places.file_to_read(reference)


def load(
    reference: str, env_spec: EnvSpec, needs_values: bool = False, only: str | None = None
) -> dict[str, Demos]:
    """The demonstrations by group. Each group, or `only` that one, needs at least one episode.

    For `needs_values`, they must have rewards, and steps whose outcome is known.
    """
    return laid_out(reference, *reader_of(reference)(env_spec), env_spec, needs_values, only)


def laid_out(
    reference: str,
    theirs: EnvSpec,
    tracks: list[Track],
    env_spec: EnvSpec,
    needs_values: bool = False,
    only: str | None = None,
) -> dict[str, Demos]:
    """The same from the `tracks` of `reference`, which are in the spaces `theirs`."""
    if not tracks:
        raise UsageError(f"{reference} holds no episode. Record some with `rollick record`.")
    demos, is_unitys = {}, unity_demo.names_demos(reference)
    for group in [only] if only else env_spec.groups:
        spec = env_spec.groups[group]
        if is_unitys and not spec.has_identity:
            of_group = _of_behaviour(group, theirs, tracks)
        else:
            of_group = [track for track in tracks if _is_of(group, track.agent, env_spec)]
        if not of_group:
            raise UsageError(
                f"{reference} was made for {_who(list({t.agent: 0 for t in tracks}))}, and has no "
                f"episode for {_who(list(spec.agents))}. Record it in this environment."
            )
        episodes = [
            _as_rows(reference, track, theirs.spec_of(track.agent), spec) for track in of_group
        ]
        if any(one.propensity is None for one in episodes):
            episodes = [one._replace(propensity=None) for one in episodes]
        demos[group] = map_arrays(_joined, *episodes)
        _refuse_absent_picks(reference, demos[group], spec)
        if needs_values:
            refuse_valueless(reference, demos[group])
    return demos


def _joined(*arrays: np.ndarray) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _refuse_absent_picks(reference: str, demos: Demos, spec: Spec) -> None:
    part = next((part for part in spec.parts if part.picked), None)
    if part is None:
        return
    there = demos.obs[part.present] != 0 if part.present else demos.obs[part.name].any(2)
    legal = np.ones((len(there), spec.branches[0]), bool)
    if demos.mask is not None:
        legal &= demos.mask[:, : spec.branches[0]]
        there |= not (part.present or part.sequence or part.legacy)  # the mask alone decides
    legal[:, : spec.items] &= there
    picked = demos.discrete[:, 0]
    # Where no row is left, the policy may pick any.
    wrong = demos.live & legal.any(1) & ~legal[np.arange(len(legal)), picked]
    if wrong.any():
        row = int(wrong.argmax())
        starts = np.flatnonzero(demos.first[: row + 1])
        raise UsageError(
            f"In {reference}, step {row - starts[-1]} of episode {len(starts) - 1} picks row "
            f"{picked[row]} of {part.name}, which is absent there. Correct that episode. If a "
            "row of zeros is an item, give the environment an action mask that allows it."
        )


def refuse_unrewarded(reference: str, demos: Demos) -> None:
    if not np.isfinite(demos.reward).all():
        raise UsageError(
            f"{reference} has episodes without finite rewards. Write them with their `rewards`, "
            "or only imitate them, with bc."
        )


def refuse_valueless(reference: str, demos: Demos) -> None:
    refuse_unrewarded(reference, demos)
    steps, usable = demos.live.sum(), demos.followed.sum()
    why = (
        "A cut episode's last step counts only if the observation after it, and its mask, were "
        "logged. If no reward could follow those steps, import the table with `--ends terminated`"
    )
    if usable < FEWEST_USABLE * steps:
        raise UsageError(
            f"Only {usable:,} of the {steps:,} steps in {reference} can be learned from. {why}, or "
            "without --episode if each row is a decision of its own."
        )
    if demos.reward.any() and not demos.reward[demos.followed].any():
        raise UsageError(
            f"Every reward in {reference} is in a step that cannot be learned from. {why}. Record "
            "other episodes again, with their final observation and mask."
        )
    if usable < steps:
        log.info(
            "%s: %d of %d steps are cut with no known successor, so their rewards are left out.",
            reference,
            steps - usable,
            steps,
        )
    if not demos.reward.any():
        log.warning(
            "Every reward in %s is 0, so no action there is better than another.", reference
        )


def split(demos: Demos, share: float) -> tuple[Demos, Demos]:
    """The other episodes, and a `share` of them, rounded up. It is the same share each time."""
    episode = demos.first.cumsum() - 1
    count = episode[-1] + 1
    taken = (np.random.default_rng(0).permutation(count) < share * count)[episode]
    return map_arrays(lambda array: array[~taken], demos), map_arrays(lambda a: a[taken], demos)


def _as_rows(reference: str, track: Track, theirs: Spec, spec: Spec) -> Demos:
    if theirs.table and (theirs.table != spec.table or theirs != spec):
        track, theirs = converted(reference, track, theirs, spec), spec
    _refuse_other_spaces(reference, theirs, spec)
    obs = {}
    for was, part in zip(theirs.parts, spec.parts, strict=True):
        obs[part.name] = _read_anew(reference, track.obs[part.name], was, part)
    lengths = np.array([len(track.reward)]) if track.lengths is None else track.lengths
    finals = (lengths + 1).cumsum() - 1
    live = np.ones(finals[-1] + 1, bool)
    live[finals] = False

    def by_row(values: np.ndarray, final: int = 0) -> np.ndarray:
        rows = np.full((len(live), *values.shape[1:]), final, values.dtype)
        rows[live] = values
        return rows

    mask = None
    if spec.mask:
        anything = np.ones((len(track.reward), sum(spec.branches)), bool)
        mask = by_row(anything if track.mask is None else track.mask, 1)
        if track.final_mask is not None:
            mask[finals] = track.final_mask
    terminated, followed = np.zeros_like(live), live.copy()
    terminated[finals - 1] = track.terminated
    has_final: Any = track.has_final
    if has_final is None:  # a repeated observation may stand in for a missing one
        moved = [(x[finals] != x[finals - 1]).reshape(len(finals), -1) for x in obs.values()]
        has_final = np.hstack(moved).any(1)
    has_mask = mask is None or track.mask is None or track.final_mask is not None
    followed[finals - 1] = track.terminated | (has_final & has_mask)
    if spec.has_identity:
        obs[AGENT_PART] = np.full((len(live), 1), spec.agents.index(track.agent))
    continuous = rescaled(track.continuous, theirs.scaling, spec.scaling)
    steps = by_row(continuous), by_row(track.discrete), by_row(track.reward)
    propensity = None if track.propensity is None else by_row(track.propensity, 1)
    return Demos(obs, mask, np.roll(~live, 1), live, *steps, terminated, followed, propensity)


def _read_anew(reference: str, stored: np.ndarray, was: Part, part: Part) -> np.ndarray:
    """The run may read a Box in another way than the file: as a table, or in another layout."""
    if was == part or was.sequence:
        return stored.astype(part.dtype, copy=False)
    # A uint8 space from 0 to 1 was once stored as bytes, and holds the same numbers as floats.
    is_binary = was.dtype == "uint8" and stored.max() <= 1
    one_is_bytes = (was.dtype == "uint8") != (part.dtype == "uint8")
    if was.kind == part.kind == "image" and one_is_bytes and not is_binary:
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


def _is_of(group: str, agent: Any, env_spec: EnvSpec) -> bool:
    """A pooled agent is stored under the name of its column, which says only its kind."""
    if agent in env_spec.groups[group].agents:
        return True
    return env_spec.pooled and agent not in env_spec.agents and env_spec.group_of(agent) == group


def _of_behaviour(group: str, theirs: EnvSpec, tracks: list[Track]) -> list[Track]:
    """As in ML-Agents, the recordings of one behaviour serve any other with the same spaces."""
    if len(theirs.groups) == 1:
        return tracks
    agents = theirs.groups[group].agents if group in theirs.groups else ()
    return [track for track in tracks if track.agent in agents]


def _who(agents: list[object]) -> str:
    return "a single agent" if agents == [None] else f"the agents {agents}"
