"""One part of an observation, and how an environment's values become our arrays."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

FLOAT32 = np.dtype(np.float32)
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
LARGEST_EXACT_INTEGER = 2**53  # in float64

Path = tuple[str | int, ...]


class BadValue(ValueError):
    """One of several values does not fit its space. `index` says which."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


@dataclass(frozen=True)
class Part:
    """One leaf of an observation, with its `shape` as the environment gives it.

    A vector is stored flat as float32, a category flat as int32 counted from zero, and an image
    as `[C, H, W]` in its own `dtype`, with stacked frames folded into the channels. A part whose
    numbers are too large for float32 to resolve is `wide`: it stays float64 until it is centred.
    A script gets a Box in its `given` dtype, which files of earlier releases do not have.

    A set is stored as float32 `[items, features]`. A row of zeros is absent, unless the part named
    `present` says which rows are there. A `sequence` comes as a list of items, and is padded to its
    `shape`, whose last feature is 1 for each item. The first discrete choices stand for the rows
    of the set that is `picked`. An image that is a `board` is convolved cell by cell, and
    the first `places` choices are also scored as its columns or cells. A vector with `places`
    is a table with that many rows, which are scored likewise. What depends on their positions is
    multiplied by `position_weight`. Any other image is seen `whole` in a new run. In older ones,
    the strides of its CNN may leave out an edge. An image has `pixels` if its space puts all its
    entries on one scale.

    A `legacy` part is of a checkpoint before version 3, and is encoded as it was then: its tails
    are cut, an image is standardised by channel and has one CNN however large it is, and a row of
    zeros is absent whatever the mask says.
    """

    name: str
    path: Path
    kind: Literal["vector", "image", "category", "set"]
    shape: tuple[int, ...]
    dtype: str
    sizes: tuple[int, ...] = ()
    start: tuple[int, ...] = ()
    channels_last: bool = False
    present: str = ""
    sequence: bool = False
    picked: bool = False
    critic_only: bool = False
    board: bool = field(default=False, compare=False)
    places: int = field(default=0, compare=False)
    position_weight: float = field(default=1.0, compare=False)
    whole: bool = field(default=False, compare=False)
    pixels: bool = field(default=True, compare=False)
    legacy: bool = field(default=False, compare=False)
    given: str = field(default="", compare=False)

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Part":
        return cls(**{"legacy": True, **data})

    @cached_property
    def wide(self) -> bool:
        return self.dtype == "float64" and not self.legacy

    @property
    def has_scored_rows(self) -> bool:
        return self.kind == "vector" and self.places > 0

    def without_scored_rows(self) -> "Part":
        return replace(self, places=0) if self.has_scored_rows else self

    @property
    def role(self) -> tuple[Any, ...]:
        """What the `model` settings decide of it."""
        layout = self.kind, self.shape, self.channels_last, self.board, self.places
        return *layout, self.present, self.picked, self.critic_only

    @cached_property
    def stored_shape(self) -> tuple[int, ...]:
        if self.kind == "set":
            return self.shape
        if self.kind != "image":
            return (math.prod(self.shape),)
        height, width = self.shape[-3:-1] if self.channels_last else self.shape[-2:]
        return (math.prod(self.shape) // (height * width), height, width)

    def encode(self, observations: Sequence[Any]) -> np.ndarray:
        """This part of `N` observations as a new array, `[N, *stored_shape]`."""
        try:
            return self._encode(observations)
        except BadValue:
            raise
        except (ValueError, TypeError, LookupError):
            # The fast path takes no tensors, and does not know which value was wrong.
            observations = [snapshot(observation) for observation in observations]
            for index, observation in enumerate(observations):
                try:
                    self._encode([observation])
                except LookupError:
                    raise BadValue(index, f"{self.name} is missing") from None
                except (ValueError, TypeError) as error:
                    raise BadValue(index, f"{self.name} {error}") from None
            return np.concatenate([self._encode([one]) for one in observations])

    def encode_batch(self, obs: Any, count: int) -> np.ndarray:
        """The same from one observation of arrays `[count, ...]`."""
        try:
            values = follow(obs, self.path)
        except (LookupError, TypeError):
            raise BadValue(0, f"{self.name} is missing") from None
        if not hasattr(values, "__len__") or len(values) != count:
            raise BadValue(0, f"{self.name} is not one value for each of {count} copies")
        return self._as_whole.encode(values)

    @cached_property
    def _as_whole(self) -> "Part":
        return replace(self, path=())

    def _encode(self, values: Sequence[Any]) -> np.ndarray:
        try:
            for key in self.path:
                values = [value[key] for value in values]
        except TypeError:
            raise LookupError from None
        if self.sequence:
            values = [self._padded(items) for items in values]
        try:
            array = np.array(values)
            if array.dtype.kind in "OUS" and self.kind in ("vector", "set"):
                array = array.astype(np.float64)
        except (ValueError, TypeError, RuntimeError, OverflowError):
            raise ValueError(f"is not an array of numbers of shape {self.shape}") from None
        is_usual = (
            array.dtype == FLOAT32 and self.kind == "vector" and array.shape[1:] == self.shape
        )
        if is_usual and not self.wide and all_true(np.isfinite(array)):
            return array if array.ndim == 2 else self.arrange(array)
        single = array.size == len(values) and math.prod(self.shape) == 1
        if array.shape[1:] != self.shape and not single:
            found = "is None" if values[0] is None else f"has shape {array.shape[1:]}"
            raise ValueError(f"{found}, but its space says {self.shape}")
        if array.dtype.kind not in "biuf":
            raise ValueError("is not a real number")
        if array.dtype.kind == "f" and not all_true(np.isfinite(array)):
            raise ValueError("is None" if values[0] is None else "holds NaN or infinity")
        array = self.arrange(array)
        if self.kind == "category":
            return self._counted_from_zero(array)
        if self.dtype == "uint8" and array.dtype != np.uint8:
            _refuse_other_than_bytes(array)
        elif array.dtype.itemsize > 4 and (largest := np.abs(array).max()) > LARGEST_FLOAT32:
            raise ValueError(f"holds {largest:g}, which is too large for float32")
        elif self.wide and array.dtype.kind in "iu" and np.abs(array).max() > LARGEST_EXACT_INTEGER:
            self._refuse_merged_integers(array)
        return array.astype(self.dtype, copy=False)

    def _refuse_merged_integers(self, array: np.ndarray) -> None:
        ordered = np.sort(array, axis=0)
        if ((np.diff(ordered, axis=0) != 0) & (np.diff(ordered.astype(float), axis=0) == 0)).any():
            raise BadValue(
                0,
                f"{self.name} holds whole numbers above 2^53 that float64 cannot tell apart. "
                "Subtract a starting value from them",
            )

    def _padded(self, items: Any) -> np.ndarray:
        most, features = self.shape[0], self.shape[1] - 1
        try:
            given = np.array(items, np.float64).reshape(len(items), features)
        except (ValueError, TypeError, RuntimeError):
            raise ValueError(f"is not a sequence of items of {features} numbers each") from None
        if len(given) > most:
            raise ValueError(f"has {len(given)} items, and `model.max_items` is {most}")
        padded = np.zeros(self.shape)
        padded[: len(given), :-1], padded[: len(given), -1] = given, 1
        return padded

    def arrange(self, array: np.ndarray) -> np.ndarray:
        """`[N, *shape]` as `[N, *stored_shape]`."""
        if self.channels_last:
            array = np.moveaxis(array, -1, -3)
        return array.reshape(len(array), *self.stored_shape)

    def restore(self, stored: np.ndarray) -> np.ndarray:
        """The reverse of `arrange`."""
        if not self.channels_last:
            return stored.reshape(len(stored), *self.shape)
        *frames, height, width, channels = self.shape
        return np.moveaxis(stored.reshape(len(stored), *frames, channels, height, width), -3, -1)

    def _counted_from_zero(self, array: np.ndarray) -> np.ndarray:
        start, sizes = self._range
        if array.dtype.kind == "f" and (array != np.floor(array)).any():
            raise ValueError(f"is {array[0]}, but its space has whole numbers only")
        counted: np.ndarray = array - start
        if ((counted < 0) | (counted >= sizes)).any():
            raise ValueError(f"is {array[0]}, which is outside its space")
        return counted.astype(self.dtype, copy=False)

    def __str__(self) -> str:
        choices = f" with {list(self.sizes)} choices from {list(self.start)}"
        role = ", for critics only" if self.critic_only else ""
        role = ", with a choice scored for each row" if self.has_scored_rows else role
        return (
            f"{self.name}, {self.kind} of shape {self.shape}{choices if self.sizes else ''}{role}"
        )

    @cached_property
    def _range(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.start), np.array(self.sizes)


def all_true(flags: np.ndarray) -> bool:
    """The same as `flags.all()`, and several times quicker for a small array."""
    return bool(np.count_nonzero(flags) == flags.size)


def name_of(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def follow(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def snapshot(value: Any) -> Any:
    """A copy that its giver cannot overwrite, with torch's and JAX's arrays as numpy arrays."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) is dict:  # arrays are copied in line, as a call for each is measurably slower
        return {k: x.copy() if type(x) is np.ndarray else snapshot(x) for k, x in value.items()}
    if value is None or isinstance(value, (int, float, str, np.generic)):
        return value
    if isinstance(value, (list, tuple)):
        if set(map(type, value)) <= {bool, int, float}:
            return list(value)
        return [snapshot(child) for child in value]
    if isinstance(value, Mapping):
        return {key: snapshot(child) for key, child in value.items()}
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        is_short = tensor.is_floating_point() and tensor.element_size() < 4  # numpy has no bfloat16
        return (tensor.float() if is_short else tensor).numpy().copy()
    if hasattr(value, "block_until_ready") and isinstance(value.dtype, np.dtype):  # not a key
        return np.array(value, np.float32 if value.dtype.kind == "V" else None)  # as bfloat16 is
    return list(value) if isinstance(value, deque) else value


def _refuse_other_than_bytes(pixels: np.ndarray) -> None:
    """Casting these to `uint8` would make them black, or wrap them round."""
    low, high = pixels.min(), pixels.max()
    if low <= -1 or high >= 256:
        raise ValueError(f"has pixels from {low:g} to {high:g}, but its space is uint8, 0 to 255")
    if high <= 1 and pixels.dtype.kind == "f" and (pixels % 1).any():
        raise ValueError(
            "has pixels from 0 to 1, but its space is uint8: multiply them by 255, or declare "
            "a float32 space"
        )
