"""Reads Gymnasium spaces into a Spec."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from policies.controls import Control
from policies.errors import UsageError
from policies.parts import Part, Path, follow, name_of, snapshot
from policies.roles import Reading, Roles, key_of
from policies.spec import MASK_KEY, Spec

USABLE = "Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of them"
# Environments write "no bound" as the largest float32 as often as they write infinity.
UNBOUNDED = 1e30
MOST_CHOICES = 1_000_000
SMALLEST_IMAGE = 3
SMALLEST_GREY_IMAGE = 8
# A space whose entries all have the same bounds, and within these, holds a picture or planes.
PIXEL_BOUNDS = -1, 255
# From here up, float32 no longer resolves hundredths.
LARGE = 2**16
PLAIN = Roles()


def read_spec(
    agents: tuple[Any, ...],
    observation_space: spaces.Space[Any],
    action_space: spaces.Space[Any],
    mask: Literal["observation", "info", "method"] | None = None,
    roles: Roles = PLAIN,
) -> Spec:
    controls, nesting = read_controls(action_space)
    parts = roles.assign(read_parts(observation_space, "observation", roles))
    discrete = next((control.sizes[0] for control in controls if control.sizes), 0)
    parts = roles.with_places(parts, discrete)
    # A stored run goes on as it was trained, and older ones did not look at what they left out.
    left_out = () if any(part.legacy for part in parts) else _left_out(observation_space, parts)
    spec = Spec(agents, parts, controls, nesting, mask if discrete else None, left_out=left_out)
    if sum(part.picked for part in parts) > 1:
        raise UsageError(f"`model.pick` is {roles.pick!r}, and several sets have that key.")
    if discrete < spec.items:
        raise UsageError(
            f"`model.pick` has {spec.items} rows, and the action's first discrete branch has only "
            f"{discrete} choices. Give it one for each row; a Sequence has `model.max_items` rows."
        )
    return spec


def read_controls(space: spaces.Space[Any]) -> tuple[tuple[Control, ...], Any]:
    """The leaves of an action space, and how they nest."""
    controls: list[Control] = []
    nesting = _read_actions(space, (), controls)
    return tuple(controls), nesting


def read_parts(space: spaces.Space[Any], root: str, roles: Roles) -> tuple[Part, ...]:
    """The leaves of `space` that a network can read."""
    parts = []
    for path, leaf in _leaves(space, ()):
        if path[:1] == (MASK_KEY,) and MASK_KEY not in roles.sets.values():
            continue
        name = name_of(root, path)
        is_set = root == "observation" and (roles.is_set(path) or isinstance(leaf, spaces.Sequence))
        if part := (_read_set if is_set else _read_part)(name, path, leaf, roles):
            box = leaf.feature_space if isinstance(leaf, spaces.Sequence) else leaf
            given = box.dtype.name if isinstance(box, spaces.Box) else ""
            parts.append(dataclasses.replace(part, given=given))
    if not parts:
        raise UsageError(
            f"The {root} space has nothing that Rollick can use: {space}. "
            f"Wrap the environment so that it gives {USABLE}."
        )
    if isinstance(roles.images, tuple):
        return tuple(parts)
    return _widened(parts, dict(_leaves(space, ())), roles.examples)


def _left_out(space: spaces.Space[Any], parts: Sequence[Part]) -> tuple[Path, ...]:
    read = {part.path for part in parts}
    paths = (path for path, _ in _leaves(space, ()) if path[:1] != (MASK_KEY,))
    return tuple(path for path in paths if path not in read)


def _widened(
    parts: Sequence[Part], leaves: Mapping[Path, Any], examples: Sequence[Any]
) -> tuple[Part, ...]:
    """If float32 cannot resolve one part, all that come in a wider type stay float64.

    They go together because two parts, such as a goal and the place reached, may be compared.
    """
    wider, is_needed = set(), False
    for part in parts:
        has_pixels = part.kind == "image" and part.pixels
        if part.dtype != "float32" or part.sequence or has_pixels:
            continue
        space, values = leaves[part.path], _values_at(part.path, examples)
        if all(np.can_cast(one.dtype, np.float32) for one in (space, *values)):
            continue
        wider.add(part.name)
        low, high = space.low.astype(float), space.high.astype(float)
        is_narrow = (low < high) & (high - low < np.abs(low) / LARGE)
        is_needed |= is_narrow.any() or any((np.abs(one) >= LARGE).any() for one in values)
    return tuple(
        dataclasses.replace(part, dtype="float64") if is_needed and part.name in wider else part
        for part in parts
    )


def _values_at(path: Path, examples: Sequence[Any]) -> list[np.ndarray]:
    """What is not an array of numbers is left for `Part.encode` to refuse."""
    found = []
    for example in examples:
        with suppress(LookupError, TypeError, ValueError):
            found.append(np.asarray(snapshot(follow(example, path))))
    return [values for values in found if values.dtype.kind in "iuf"]


def _children(space: spaces.Space[Any]) -> list[tuple[str | int, spaces.Space[Any]]] | None:
    if isinstance(space, spaces.Dict):
        return sorted(space.spaces.items(), key=lambda item: str(item[0]))
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    return None


def _leaves(space: spaces.Space[Any], path: Path) -> Iterator[tuple[Path, spaces.Space[Any]]]:
    children = _children(space)
    if children is None:
        yield path, space
    for key, child in children or ():
        yield from _leaves(child, (*path, key))


def _choices(name: str, space: spaces.Space[Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sizes and first values of a discrete space's entries; empty for any other space."""
    sizes: Any
    start: Any
    if isinstance(space, spaces.Discrete):
        sizes, start = space.n, space.start
    elif isinstance(space, spaces.MultiDiscrete):
        sizes, start = space.nvec, space.start
    elif isinstance(space, spaces.MultiBinary):
        sizes, start = np.full(space.shape, 2), np.zeros(space.shape, int)
    else:
        return (), ()
    return _counted(name, sizes), tuple(np.ravel(start).tolist())


def _counted(name: str, sizes: Any) -> tuple[int, ...]:
    if np.sum(sizes, dtype=float) > MOST_CHOICES:
        raise UsageError(
            f"{name} has more than {MOST_CHOICES:,} choices. "
            "Split it into a MultiDiscrete, or make it a Box of floats."
        )
    return tuple(int(size) for size in np.ravel(sizes))


def _shape(space: spaces.Space[Any]) -> tuple[int, ...]:
    return tuple(int(size) for size in space.shape or ())


def _read_set(name: str, path: Path, space: spaces.Space[Any], roles: Roles) -> Part | None:
    stored = roles.stored(name)
    if isinstance(space, spaces.Box) and len(space.shape) == 2 and all(space.shape):
        return Part(name, path, "set", _shape(space), _set_dtype(space, stored))
    item = space.feature_space if isinstance(space, spaces.Sequence) else None
    if isinstance(item, spaces.Box):
        if stored is None and isinstance(roles.images, tuple):
            return None  # the stored run left it out
        shape = stored.shape[0] if stored else roles.max_items, math.prod(item.shape) + 1
        return Part(name, path, "set", shape, _set_dtype(item, stored), sequence=True)
    if roles.is_set(path):
        raise UsageError(
            f"{key_of(path)!r} is to be a set, and its space is {space}. Make it a Box of shape "
            "[items, features], or a Sequence of Boxes."
        )
    return None


def _set_dtype(items: spaces.Box, stored: Part | None) -> str:
    """A set may begin empty, so its first observation cannot show that float32 will do."""
    if stored:
        return stored.dtype
    return "float32" if np.can_cast(items.dtype, np.float32) else "float64"


def _read_part(name: str, path: Path, space: spaces.Space[Any], roles: Roles) -> Part | None:
    shape = _shape(space)
    sizes, start = _choices(name, space)
    if sizes:
        return Part(name, path, "category", shape, "int32", sizes, start)
    if not isinstance(space, spaces.Box) or not math.prod(shape):
        return None
    is_bytes = space.dtype == np.uint8
    # Bytes are divided by 255, which would make planes of 0 and 1 all but black.
    dtype = "uint8" if is_bytes and space.high.max() > 1 else "float32"
    if isinstance(roles.images, tuple):
        for part in roles.images:
            takes_any = part.kind == "vector" or part.wide
            takes_values = takes_any or part.dtype in (dtype, str(space.dtype))
            if (part.name, part.shape) == (name, shape) and not part.sizes and takes_values:
                return part
    reading = "table" if key_of(path) in roles.sets.values() else _reading(roles, path)
    last = len(shape) >= 3 and (
        shape[-1] <= shape[-3] if reading == "auto" else reading == "channels_last"
    )
    side = min(shape[-3:-1] if last else shape[-2:], default=0)
    grey = len(shape) == 2 and is_bytes and side >= SMALLEST_GREY_IMAGE
    if reading != "table" and (grey or (len(shape) in (3, 4) and side >= SMALLEST_IMAGE)):
        pixels = _has_pixels(space)
        return Part(
            name, path, "image", shape, dtype, channels_last=last, whole=True, pixels=pixels
        )
    return Part(name, path, "vector", shape, "float32")


def _has_pixels(space: spaces.Box) -> bool:
    low, high = space.low.flat[0], space.high.flat[0]
    alike = (space.low == low).all() and (space.high == high).all()
    is_bounded = PIXEL_BOUNDS[0] <= float(low) and float(high) <= PIXEL_BOUNDS[1]
    return space.dtype == np.uint8 or bool(alike and is_bounded)


def _reading(roles: Roles, path: Path) -> Reading:
    """The innermost key that the layout names decides."""
    layout = roles.images
    if isinstance(layout, Mapping):
        return next((layout[str(key)] for key in reversed(path) if str(key) in layout), "auto")
    return "auto" if isinstance(layout, tuple) else layout


def _read_actions(space: spaces.Space[Any], path: Path, controls: list[Control]) -> Any:
    """Appends the leaves of `space` to `controls`, and returns how they nest."""
    if children := _children(space):
        nested = {key: _read_actions(child, (*path, key), controls) for key, child in children}
        return nested if isinstance(space, spaces.Dict) else tuple(nested.values())
    controls.append(_read_control(path, space))
    return len(controls) - 1


def _read_control(path: Path, space: spaces.Space[Any]) -> Control:
    name, shape, dtype = name_of("action", path), _shape(space), str(space.dtype)
    sizes, start = _choices(name, space)
    if sizes:
        return Control(path, shape, dtype, sizes, start, plain=isinstance(space, spaces.Discrete))
    if not isinstance(space, spaces.Box) or not math.prod(shape):
        raise UsageError(
            f"{name} is {space}, which Rollick cannot act in. "
            f"Wrap the environment so that it takes {USABLE}."
        )
    low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
    if not np.issubdtype(dtype, np.floating):
        return Control(path, shape, dtype, _counted(name, high - low + 1), tuple(map(int, low)))
    low, high = np.where(low < -UNBOUNDED, -np.inf, low), np.where(high > UNBOUNDED, np.inf, high)
    return Control(path, shape, dtype, low=tuple(low.tolist()), high=tuple(high.tolist()))
