"""The demonstrations file: an EnvSpec, and whole episodes of its agents as our arrays.

The first record has the EnvSpec. Then come eight bytes with the file's size, which are zeros until
its writer has finished, and then records of episodes. So a copy that was cut short is told from a
recording that was killed.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from policies.controls import rescaled
from policies.errors import RunError
from policies.spec import EnvSpec, Spec
from rollick.store import migrations, msgpack_files, records

KIND = "demonstrations"
VERSION = 3
SIZE_BYTES = 8

log = logging.getLogger("rollick")


class Track(NamedTuple):
    """One agent's episode of `L` steps. `obs` has `L + 1` rows; the other arrays have `L`.

    With `lengths`, it holds that many episodes one after another, each with its final observation,
    and `terminated` has an entry for each. Outside a file, so may `has_final` and `final_mask`.

    Without `has_final`, the last row of `obs` only repeats the one before. It is None where that
    is not known. `final_mask` is the mask that came with the final observation. `propensity` is the
    probability with which each action was chosen, as float64.
    """

    agent: Any
    obs: dict[str, np.ndarray]
    mask: np.ndarray | None
    continuous: np.ndarray
    discrete: np.ndarray
    reward: np.ndarray
    terminated: Any
    lengths: np.ndarray | None = None
    has_final: bool | np.ndarray | None = None
    final_mask: np.ndarray | None = None
    propensity: np.ndarray | None = None


class Appender:
    """Writes episodes as they come, and keeps none. The first ones make the file.

    Its actions are on the scale of their bounds, whatever range the player had.
    """

    def __init__(self, path: Path, env_spec: EnvSpec) -> None:
        self._path, self._env_spec = path.absolute(), env_spec.with_range(None)
        self._played = env_spec
        self._size_at = 0
        self._end = 0  # of the last whole record

    def append(self, tracks: Sequence[Track]) -> None:
        if not self._end:
            self._begin()
        if self._played.kind == "single":
            both = [one.spec_of(None).scaling for one in (self._played, self._env_spec)]
            tracks = [t._replace(continuous=rescaled(t.continuous, *both)) for t in tracks]
        with self._open("r+b") as file:
            self._write_size(file, 0)
            file.seek(self._end)
            records.write(file, {}, {"episodes": [track._asdict() for track in tracks]})
            file.flush()
            self._end = file.tell()

    def finish(self) -> None:
        """Marks the file as whole, without any record that was broken off."""
        if self._end:
            with self._open("r+b") as file:
                file.truncate(self._end)
                os.fsync(file.fileno())
                self._write_size(file, self._end)

    def _begin(self) -> None:
        with self._open("xb") as file:
            msgpack_files.write_first_record(
                file, KIND, VERSION, {"world": self._env_spec.to_data()}
            )
            self._size_at = file.tell()
            self._write_size(file, 0)
        self._end = self._size_at + SIZE_BYTES

    def _write_size(self, file: BinaryIO, size: int) -> None:
        file.seek(self._size_at)
        file.write(size.to_bytes(SIZE_BYTES))

    @contextmanager
    def _open(self, mode: Literal["xb", "r+b"]) -> Iterator[BinaryIO]:
        try:
            with self._path.open(mode) as file:
                yield file
        except OSError as error:
            raise RunError(f"Cannot write {self._path}: {error.strerror}.") from None


def read(path: Path) -> tuple[EnvSpec, list[Track]]:
    with msgpack_files.reading(path, KIND, VERSION) as (version, data, rest):
        episodes = migrations.episodes(data, version, lambda: _appended(path, rest))
    try:
        env_spec = EnvSpec.from_data(data["world"])
        tracks = [Track(**episode) for episode in episodes]
        if all(_fits(env_spec.spec_of(track.agent), track) for track in tracks):
            return env_spec, tracks
    except (ValueError, TypeError, LookupError, AttributeError):
        pass
    raise msgpack_files.Damaged(f"{path} is damaged: its episodes do not fit its own spaces.")


def read_spaces(path: Path) -> EnvSpec:
    """Without reading the episodes, where the version allows that."""
    with msgpack_files.reading(path, KIND, VERSION) as (_, data, _):
        return EnvSpec.from_data(data["world"])


def _appended(path: Path, file: BinaryIO) -> list[Any]:
    size = int.from_bytes(file.read(SIZE_BYTES))
    if size and size != file.tell() + records.bytes_left(file):
        raise ValueError
    episodes: list[Any] = []
    try:
        while records.bytes_left(file):
            episodes += records.read_data(file, records.read_header(file))["episodes"]
    except records.DAMAGE:
        if size:
            raise
    if not size and not episodes:
        raise ValueError
    if not size:
        log.warning("%s was not finished. Its %d whole episodes are used.", path, len(episodes))
    return episodes


def is_probability(propensity: np.ndarray) -> np.ndarray:
    """Of something that happened, and so not 0."""
    return (propensity > 0) & (propensity <= 1)


def _fits(spec: Spec, track: Track) -> bool:
    length, rows = len(track.reward), len(track.reward) + np.size(track.terminated)
    if (lengths := track.lengths) is not None and (
        lengths.dtype.kind != "i" or lengths.sum() != length or lengths.min() < 1
    ):
        return False
    expected = [(track.obs[p.name], (rows, *p.stored_shape), p.dtype) for p in spec.parts]
    episodes = () if lengths is None else lengths.shape
    expected.append((np.asarray(track.terminated), episodes, "bool"))
    expected.append((track.continuous, (length, spec.continuous), "float32"))
    expected.append((track.discrete, (length, len(spec.branches)), "int64"))
    if track.mask is not None:
        expected.append((track.mask, (length, sum(spec.branches)), "bool"))
    if track.final_mask is not None:
        expected.append((track.final_mask, (sum(spec.branches),), "bool"))
    if track.propensity is not None:
        expected.append((track.propensity, (length,), "float64"))
    counted = [(track.obs[part.name], part.sizes) for part in spec.parts if part.sizes]
    counted.append((track.discrete, spec.branches))
    return bool(
        length > 0
        and track.reward.shape == (length,)  # they are NaN if none were given
        and isinstance(track.has_final, bool | None)
        and (track.propensity is None or bool(is_probability(track.propensity).all()))
        and all(a.shape == s and a.dtype == t and np.isfinite(a).all() for a, s, t in expected)
        and all(((array >= 0) & (array < sizes)).all() for array, sizes in counted)
    )
