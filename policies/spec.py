"""What an agent sees and does, as plain data, and the conversions to and from our arrays.

Nothing here needs torch or the environment, so the driver stays light and a policy loads alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from policies.parts import BadValue, Part, Path, all_true, follow, snapshot

MASK_KEY = "action_mask"
AGENT_PART = "#agent"
CLOCK_PART = "#clock"


@dataclass(frozen=True)
class Control:
    """One leaf of an action: discrete if it has `sizes`, else continuous from `low` to `high`.

    `plain` marks a `Discrete`, which an environment receives as a Python int.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: str
    sizes: tuple[int, ...] = ()
    start: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    plain: bool = False

    @cached_property
    def scaling(self) -> np.ndarray:
        """`[4, C]`: centre, half-width and the two bounds. Unless bounded, the half-width is 1."""
        low, high = np.array(self.low), np.array(self.high)
        bounded = np.isfinite(low) & np.isfinite(high)
        lower, upper = np.where(np.isfinite(low), low, 0), np.where(np.isfinite(high), high, 0)
        centre = np.where(bounded, (lower + upper) / 2, lower + upper)
        half = np.where(bounded & (upper > lower), (upper - lower) / 2, 1)
        return np.stack([centre, half, low, high])

    def decode(self, values: np.ndarray) -> list[Any]:
        """Our `[N, size]` values as the `N` that the environment takes."""
        if self.plain:
            choices: list[int] = values.ravel().tolist()
            return [choice + self.start[0] for choice in choices] if self.start[0] else choices
        if self.sizes:
            values = values + self.start
        else:
            centre, half, low, high = self.scaling
            values = np.minimum(np.maximum(centre + half * values, low), high)
        array = values.astype(self.dtype).reshape(len(values), *self.shape)
        return [array[index, ...] for index in range(len(array))]

    def encode(self, actions: Sequence[Any]) -> np.ndarray:
        """The reverse of `decode`, from whole actions. Continuous values are cut to the bounds."""
        kind: Any = "category" if self.sizes else "vector"
        dtype = "int64" if self.sizes else "float32"
        part = Part("the action", self.path, kind, self.shape, dtype, self.sizes, self.start)
        if self.sizes:
            return part.encode(actions)
        centre, half, low, high = self.scaling
        return (part.encode(actions).clip(low, high) - centre) / half

    def __str__(self) -> str:
        place = "action" + "".join(f"[{key!r}]" for key in self.path)
        if self.sizes:
            return f"{place}, {list(self.sizes)} choices from {list(self.start)}"
        return f"{place}, shape {self.shape} from {list(self.low)} to {list(self.high)}"


@dataclass(frozen=True)
class Spec:
    """The spaces of one group of like agents.

    `nesting` mirrors the action space with dicts and tuples, and has at each leaf its index in
    `controls`. `mask` says where the environment keeps its masks, if it has any.
    """

    agents: tuple[Any, ...]
    parts: tuple[Part, ...]
    controls: tuple[Control, ...]
    nesting: Any
    mask: Literal["observation", "info", "method"] | None = None

    @cached_property
    def branches(self) -> tuple[int, ...]:
        """The number of choices in each discrete branch."""
        return tuple(size for control in self.controls for size in control.sizes)

    @cached_property
    def limits(self) -> np.ndarray:
        """`[2, C]`: the bounds of the continuous part on our scale, -1 and 1 where it has both."""
        scalings = [control.scaling for control in self.controls]
        centre, half, low, high = np.concatenate(scalings, axis=1)
        return np.stack([(low - centre) / half, (high - centre) / half]).astype(np.float32)

    @property
    def continuous(self) -> int:
        return int(self.limits.shape[1])

    @cached_property
    def inputs(self) -> tuple[Part, ...]:
        """What the network sees: the parts, and which agent it is acting for."""
        count = len(self.agents)
        identity = Part(AGENT_PART, (), "category", (), "int32", (count,), (0,))
        return self.parts if count == 1 else (*self.parts, identity)

    def encode(self, observations: Sequence[Any]) -> dict[str, np.ndarray]:
        """`N` observations as `[N, ...]` arrays by part."""
        return {part.name: part.encode(observations) for part in self.parts}

    def encode_masks(self, masks: Sequence[Any]) -> np.ndarray:
        """`N` masks, each one array per branch or their concatenation, as bool `[N, M]`."""
        legal = self.read_masks(masks)
        open_branches = np.logical_or.reduceat(legal, self.branch_starts, axis=1)
        if not all_true(open_branches):
            index, branch = np.argwhere(~open_branches)[0]
            raise BadValue(
                index, f"the action mask allows nothing in branch {branch}, where one must be legal"
            )
        return legal

    def read_masks(self, masks: Sequence[Any]) -> np.ndarray:
        """Like `encode_masks`, but a branch may allow nothing."""
        try:
            array = np.array(masks, dtype=np.float32).reshape(len(masks), sum(self.branches))
        except (ValueError, TypeError, RuntimeError):
            rows = [self._join_mask(index, snapshot(mask)) for index, mask in enumerate(masks)]
            array = np.array(rows, dtype=np.float32)
        if not all_true(valid := (array >= 0) & (array < np.inf)):
            index, entry = np.argwhere(~valid)[0]
            found = "is missing" if masks[index] is None else f"holds {array[index, entry]:g}"
            raise BadValue(index, f"the action mask {found}: give 1 for legal and 0 for illegal")
        legal: np.ndarray = array != 0
        return legal

    @cached_property
    def branch_starts(self) -> np.ndarray:
        return np.cumsum([0, *self.branches[:-1]])

    def _join_mask(self, index: int, mask: Any) -> np.ndarray:
        if mask is None:
            raise BadValue(index, "the action mask is missing")
        try:
            if isinstance(mask, Mapping):
                mask = [follow(mask, control.path) for control in self.controls if control.sizes]
            joined = flatten_mask(mask)
        except (ValueError, TypeError, LookupError):
            problem = "the action mask is not one array of 1 and 0 for each branch"
            raise BadValue(index, problem) from None
        if len(joined) != sum(self.branches):
            raise BadValue(
                index,
                f"the action mask has {len(joined)} entries, but the action space needs "
                f"{sum(self.branches)}: one for each choice in branches of {list(self.branches)}, "
                "and not a list of the legal ones",
            )
        return joined

    def encode_actions(self, actions: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """`N` of the environment's actions as `[N, C]` and `[N, K]`."""
        continuous, discrete = [np.zeros((len(actions), 0))], [np.zeros((len(actions), 0), int)]
        for control in self.controls:
            (discrete if control.sizes else continuous).append(control.encode(actions))
        return np.hstack(continuous, dtype=np.float32), np.hstack(discrete, dtype=np.int64)

    def decode(self, continuous: np.ndarray, discrete: np.ndarray) -> list[Any]:
        """`[N, C]` and `[N, K]` as the `N` actions that the environment takes."""
        if isinstance(self.nesting, int):
            return self.controls[0].decode(discrete if self.branches else continuous)
        leaves, c, k = [], 0, 0
        for control in self.controls:
            if control.sizes:
                leaves.append(control.decode(discrete[:, k : (k := k + len(control.sizes))]))
            else:
                leaves.append(control.decode(continuous[:, c : (c := c + len(control.low))]))
        return _nest(self.nesting, leaves)


class Stack(NamedTuple):
    """An observation is the last `frames` images, padded with zeros or copies of the first."""

    frames: int
    padding: Literal["zero", "reset"]


@dataclass(frozen=True)
class EnvSpec:
    """All that Rollick needs to know of an environment.

    `kind` is its protocol: Gymnasium with one agent or with a tuple of them, or PettingZoo's
    parallel or turn-based one. `state` describes `env.state()`, where there is one. `stack`
    only saves room in a replay, and is not stored.
    """

    kind: Literal["single", "tuple", "parallel", "turns"]
    groups: dict[str, Spec]
    state: tuple[Part, ...] = ()
    stack: Stack | None = field(default=None, compare=False)

    @property
    def agents(self) -> list[Any]:
        return [agent for spec in self.groups.values() for agent in spec.agents]

    @property
    def parts(self) -> tuple[Part, ...]:
        """Those of every group's observation, and of the state."""
        return (*(part for spec in self.groups.values() for part in spec.parts), *self.state)

    def spec_of(self, agent: Any) -> Spec:
        return {one: spec for spec in self.groups.values() for one in spec.agents}[agent]

    def to_data(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "stack"}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "EnvSpec":
        groups = {
            name: Spec(
                agents=spec["agents"],
                parts=tuple(Part(**part) for part in spec["parts"]),
                controls=tuple(Control(**control) for control in spec["controls"]),
                nesting=spec["nesting"],
                mask=spec["mask"],
            )
            for name, spec in data["groups"].items()
        }
        return cls(data["kind"], groups, tuple(Part(**part) for part in data["state"]))


def flatten_mask(mask: Any) -> np.ndarray:
    if isinstance(mask, list | tuple) and mask:
        return np.concatenate([flatten_mask(one) for one in mask if one is not None])
    return np.asarray(mask, dtype=np.float32).ravel()


def _nest(nesting: Any, leaves: list[list[Any]]) -> list[Any]:
    if isinstance(nesting, int):
        return leaves[nesting]
    if isinstance(nesting, dict):
        rows = zip(*(_nest(child, leaves) for child in nesting.values()), strict=True)
        return [dict(zip(nesting, row, strict=True)) for row in rows]
    return list(zip(*(_nest(child, leaves) for child in nesting), strict=True))
