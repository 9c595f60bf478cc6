"""An imported table's spaces, and how they meet those of an environment or of another table."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from policies.errors import UsageError
from policies.parts import BadValue
from policies.spec import Spec
from policies.table import Column, Table, folded, listed, nested
from rollick.demos.file import Track
from rollick.loading.environments import EnvSource

Space = spaces.Space[Any]


def spaces_of(table: Table, low: Any, high: Any) -> tuple[Space, Space]:
    """The observation's and the action's. `low` and `high` bound the continuous actions."""

    def space(columns: Sequence[Column], low: Any, high: Any, dtype: Any) -> Space:
        sizes = [len(column.values) for column in columns if column.values]
        count = len(columns) - len(sizes)
        numbers: Any = spaces.Box(low, high, (count,), dtype) if count else []
        found = nested(numbers, spaces.MultiDiscrete(sizes) if sizes else [])
        return spaces.Dict(found) if isinstance(found, dict) else found

    observed = space(table.observation, -np.inf, np.inf, np.float64)
    return observed, space(table.action, np.array(low), np.array(high), np.float64)


def answers(spec: Spec, continuous: np.ndarray, discrete: np.ndarray) -> list[dict[str, Any]]:
    assert spec.table
    return list(map(spec.table.answer, _amounts(spec, continuous), discrete))


def _amounts(spec: Spec, continuous: np.ndarray) -> np.ndarray:
    return next((one.decode_batch(continuous) for one in spec.controls if one.low), continuous)


def converted(reference: str, track: Track, theirs: Spec, spec: Spec) -> Track:
    """A table's episodes in `spec`: an environment's by the columns' order, a table's by name."""
    assert theirs.table
    stored = {part.kind: track.obs[part.name] for part in theirs.parts}
    seen = _columns(theirs.table.observation, stored.get("vector"), stored.get("category"))
    done = _columns(theirs.table.action, _amounts(theirs, track.continuous), track.discrete)
    try:
        if spec.table:
            observed, acted = (
                _by_name(seen, spec.table.observation),
                _by_name(done, spec.table.action),
            )
        else:
            observed, acted = _in_order(seen, spec.parts), _in_order(done, spec.controls)
        obs = {p.name: p.encode_batch(observed, len(seen[0][1])) for p in spec.parts}
        continuous, discrete = track.continuous[:, :0], track.discrete[:, :0]
        for control in spec.controls:
            own = acted[control.path[0]] if isinstance(acted, dict) else acted
            encoded = dataclasses.replace(control, path=()).encode(own)
            continuous, discrete = (continuous, encoded) if control.sizes else (encoded, discrete)
        mask, final_mask = (_mask(one, theirs, spec) for one in (track.mask, track.final_mask))
    except (BadValue, IndexError) as error:
        raise UsageError(f"{reference} does not fit this run's spaces: {error}.") from None
    return track._replace(
        obs=obs,
        mask=mask,
        final_mask=final_mask,
        continuous=continuous.astype(np.float32),
        discrete=discrete.astype(np.int64),
    )


def _mask(given: np.ndarray | None, theirs: Spec, spec: Spec) -> np.ndarray | None:
    assert theirs.table
    if given is None or not spec.mask:
        return None
    if spec.table and spec.table.action == theirs.table.action:
        return given
    mask = np.zeros((*given.shape[:-1], sum(spec.branches)), bool)
    (column,) = (one for one in theirs.table.action if one.values)
    mask[..., _places(column, spec)] = given
    return mask


def _places(column: Column, spec: Spec) -> list[int]:
    """Where each of a column's choices is among those of `spec`."""
    if spec.table:
        (own,) = (one for one in spec.table.action if one.values)
        return [own.index(value) for value in column.values]
    return spec.controls[0].encode(column.values)[:, 0].tolist()


def _columns(columns: Sequence[Column], numbers: Any, indices: Any) -> list[tuple[Column, Any]]:
    number, index = (iter(() if array is None else array.T) for array in (numbers, indices))
    return [(column, next(index if column.values else number)) for column in columns]


def _by_name(given: list[tuple[Column, Any]], wanted: Sequence[Column]) -> Any:
    known = {folded(pair[0].name): pair for pair in given}
    numbers, indices = list[Any](), list[Any]()
    for column in wanted:
        theirs, array = known.get(folded(column.name), (None, None))
        if theirs is None or bool(theirs.values) != bool(column.values):
            kind = "categories" if column.values else "numbers"
            raise BadValue(0, f"it has no column `{column.name}` of {kind}")
        if column.values:
            indices.append(np.array([column.index(value) for value in theirs.values])[array])
        else:
            numbers.append(array)
    return nested(*(np.stack(arrays, axis=1) if arrays else [] for arrays in (numbers, indices)))


def _in_order(given: list[tuple[Column, Any]], leaves: Sequence[Any]) -> np.ndarray:
    if len(leaves) > 1 or leaves[0].path or math.prod(leaves[0].shape) != len(given):
        names = listed([column.name for column, _ in given])
        raise BadValue(0, f"its columns {names} are not one array like {listed(leaves)}")
    for column, _ in given:
        if any(isinstance(value, str) for value in column.values):
            raise BadValue(0, f"its column `{column.name}` has text, where numbers are needed")
    own = [np.array(column.values)[array] if column.values else array for column, array in given]
    return np.stack(own, axis=1).reshape(-1, *leaves[0].shape)


def as_table(source: EnvSource, spec: Spec) -> EnvSource:
    """An environment in which a policy that learned from a table can play."""
    return dataclasses.replace(source, wrappers=(*source.wrappers, partial(_AsTable, spec=spec)))


class _AsTable(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any, spec: Spec) -> None:
        assert spec.table
        self._table = table = spec.table
        shapes = [getattr(env, f"{name}_space", None) for name in ("observation", "action")]
        shapes = [getattr(space, "shape", None) for space in shapes]
        sizes = [len(table.observation), len(table.action)]
        if None in shapes or [math.prod(shape or ()) for shape in shapes] != sizes:
            raise UsageError(
                f"This run learned from a table of {sizes[0]} observed and {sizes[1]} action "
                "columns. It plays only in a Gymnasium environment with an array of each size."
            )
        super().__init__(env)
        low, high = next(((c.low, c.high) for c in spec.controls if c.low), ((), ()))
        self.observation_space, self.action_space = spaces_of(table, low, high)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        return self._table.observe(obs), info

    def step(self, action: Any) -> Any:
        parts = action if isinstance(action, dict) else {"numbers": action, "categories": action}
        values = list(self._table.answer(parts["numbers"], parts["categories"]).values())
        space = self.env.action_space
        own = np.array(values, space.dtype).reshape(space.shape or ())
        obs, *rest = self.env.step(own if own.shape else own.item())
        return self._table.observe(obs), *rest
