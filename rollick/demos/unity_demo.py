"""Reads the `.demo` files of ML-Agents' Demonstration Recorder.

Each message follows its length: the metadata, then from byte 33 the behaviour's parameters, and
then one record for each step. A record is written before the agent decides, so its action and its
reward are those of the observation in the record before.
"""

import io
import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from policies.errors import UsageError
from policies.parts import BadValue
from policies.spec import EnvSpec, Spec
from rollick.demos.file import KIND, Track
from rollick.store import places
from rollick.store.object_store import parse_url
from rollick.system import paths
from rollout.envs.unity import behaviours

SUFFIX = ".demo"
PARAMETERS_AT = 33
VERSIONS = 0, 1
LONGEST_VARINT = 5
OUR_HEADER_BYTES = 64

log = logging.getLogger("rollick")


class Recording(NamedTuple):
    behaviour: str
    spec: Spec
    tracks: list[Track]


def names_demos(reference: str) -> bool:
    """Whether it is such a file, or a folder of them."""
    return bool(_files(reference))


def _files(reference: str) -> list[str]:
    if not parse_url(reference) and (folder := paths.existing(reference)).is_dir():
        return sorted(str(file) for file in folder.iterdir() if file.suffix.lower() == SUFFIX)
    return [reference] if reference.lower().endswith(SUFFIX) and not _is_ours(reference) else []


def _is_ours(reference: str) -> bool:
    """`rollick record` writes its own format under any name."""
    with suppress(OSError), places.file_to_read(reference) as path, path.open("rb") as file:
        return f"rollick-{KIND}".encode() in file.read(OUR_HEADER_BYTES)
    return False


def read(reference: str) -> tuple[EnvSpec, list[Track]]:
    """Each behaviour is a group, as in a build."""
    specs, tracks = dict[str, Spec](), list[Track]()
    for file in _files(reference):
        behaviour, spec, episodes = _read_file(file)
        if specs.setdefault(behaviour, spec) != spec:
            raise UsageError(
                f"{file} has other sensors or actions than the files of {behaviour} before it. "
                "Move the older recordings to another folder."
            )
        tracks += episodes
    return EnvSpec("parallel", dict(sorted(specs.items()))), tracks


def _read_file(name: str) -> Recording:
    try:
        with places.file_to_read(name) as path:
            return _recording(path.read_bytes(), name)
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None
    except ImportError as error:
        raise UsageError(f"{name}: {error}. Install Rollick's `unity` extra.") from None


def _recording(content: bytes, name: str) -> Recording:
    from google.protobuf.message import DecodeError

    try:
        parameters, records = _messages(content, name)
    except (DecodeError, EOFError):
        raise _damaged(name, "its messages cannot be read") from None
    try:
        spec = behaviours.read_behaviour(parameters, records[0].agent_info)
        behaviour, _ = behaviours.behaviour_and_team(parameters.brain_name)
    except (ValueError, AssertionError):  # Gymnasium asserts that a space's sizes are positive
        raise _damaged(name, "it describes no sensors and actions") from None
    try:
        return Recording(behaviour, spec, list(_episodes(spec, records, name)))
    except BadValue as error:
        raise _damaged(name, f"at step {error.index}, {error}") from None


def _damaged(name: str, problem: str) -> UsageError:
    return UsageError(f"{name} is damaged, or no .demo file: {problem}. Copy or record it again.")


def _messages(content: bytes, name: str) -> tuple[Any, list[Any]]:
    """The BrainParameters, and as many records as the metadata says. Other bytes follow those."""
    from rollout.envs.unity import messages  # imports protobuf

    file = io.BytesIO(content)
    metadata = messages.DemonstrationMeta.FromString(_next_message(file))
    if metadata.api_version not in VERSIONS:
        raise _damaged(name, f"its version is {metadata.api_version}, and not 0 or 1")
    file.seek(PARAMETERS_AT)
    parameters = messages.BrainParameters.FromString(_next_message(file))
    if metadata.number_steps < 1:
        raise UsageError(
            f"{name} says that it has no steps, as when Unity ends without closing a recording. "
            "Record it again, and leave Play mode to finish."
        )
    records: list[Any] = []
    try:
        while len(records) < metadata.number_steps:
            records.append(messages.AgentInfoActionPair.FromString(_next_message(file)))
    except EOFError:
        raise UsageError(
            f"{name} is cut short or damaged: it ends after {len(records):,} of its "
            f"{metadata.number_steps:,} steps. Copy or record it again."
        ) from None
    return parameters, records


def _next_message(file: io.BytesIO) -> bytes:
    size = 0
    for place in range(LONGEST_VARINT):
        if not (byte := file.read(1)):
            break
        size |= (byte[0] & 0x7F) << 7 * place
        if byte[0] < 0x80:
            if len(message := file.read(size)) == size:
                return message
            break
    raise EOFError


def _episodes(spec: Spec, records: list[Any], name: str) -> Iterator[Track]:
    infos = [record.agent_info for record in records]
    obs = behaviours.read_observations(behaviours.unity_inputs(spec), infos)
    masks = behaviours.read_masks(spec, infos) if spec.branches else None
    continuous, discrete = _actions(spec, records)
    if beyond := np.count_nonzero(np.abs(continuous) > 1):
        log.warning("%s has %d continuous values beyond -1 to 1, which are clipped.", name, beyond)
    reward = np.array([info.reward + info.group_reward for info in infos], np.float32)
    starts = [0, *(at + 1 for at, info in enumerate(infos[:-1]) if info.done), len(infos)]
    for start, stop in pairwise(starts):
        if stop - start < 2:  # nothing was decided
            continue
        last, outcomes = infos[stop - 1], slice(start + 1, stop)
        mask = final_mask = None
        if masks is not None:
            mask, final_mask = masks[start : stop - 1], masks[stop - 1]
            # Unity does not hold a person's Heuristic to the mask.
            np.put_along_axis(mask, discrete[outcomes] + spec.branch_starts, True, axis=1)
            if not np.logical_or.reduceat(final_mask, spec.branch_starts).all():
                final_mask = None
        yield Track(
            agent=spec.agents[0],
            obs={part: rows[start:stop] for part, rows in obs.items()},
            mask=mask,
            continuous=continuous[outcomes].clip(-1, 1),
            discrete=discrete[outcomes],
            reward=reward[outcomes],
            terminated=last.done and not last.max_step_reached,
            # Some agents leave their sensors empty at an episode's end.
            has_final=any(rows[stop - 1].any() for rows in obs.values()),
            final_mask=final_mask,
        )


def _actions(spec: Spec, records: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """`[N, C]` and `[N, K]`. Older files have them in one list of floats."""
    rows, size = [], spec.continuous + len(spec.branches)
    for step, action in enumerate(record.action_info for record in records):
        row = [*action.continuous_actions, *action.discrete_actions]
        rows.append(row or list(action.vector_actions_deprecated))
        if len(rows[-1]) != size:
            raise BadValue(step, f"the action has {len(rows[-1])} numbers, and not {size}")
    continuous, discrete = np.split(np.array(rows, np.float64), [spec.continuous], axis=1)
    fits = np.hstack([np.isfinite(continuous), (discrete >= 0) & (discrete < spec.branches)]).all(1)
    if not fits.all():
        raise BadValue(step := int(fits.argmin()), f"the action {rows[step]} is outside its space")
    return continuous.astype(np.float32), discrete.astype(np.int64)
