"""What an agent sees and does, as plain data, and the conversions to and from our arrays.

Nothing here needs torch or the environment, so the driver stays light and a policy loads alone.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from policies.controls import Control, Decode, nest, ranged
from policies.left_out import LeftOut
from policies.parts import BadValue, Part, Path, all_true, follow, snapshot
from policies.table import Table

MASK_KEY = "action_mask"
AGENT_PART = "#agent"
CLOCK_PART = "#clock"
NO_ROLE: dict[str, Any] = {"present": "", "picked": False, "critic_only": False}


@dataclass(frozen=True)
class Spec:
    """The spaces of one group of like agents.

    `nesting` mirrors the action space with dicts and tuples, and has at each leaf its index in
    `controls`. `mask` says where the environment keeps its masks, if it has any. Spaces that come
    from an imported `table` have its columns. What is `left_out` of the observation is refused if
    it varies. Those paths come from the environment, and are not read back from storage.

    In a `pooled` group agents come and go under any names. Its `agents` then only name columns,
    which agents take as they appear, and the network is not told which agent it acts for.
    """

    agents: tuple[Any, ...]
    parts: tuple[Part, ...]
    controls: tuple[Control, ...]
    nesting: Any
    mask: Literal["observation", "info", "method"] | None = None
    table: Table | None = field(default=None, compare=False)
    left_out: tuple[Path, ...] = field(default=(), compare=False)
    pooled: bool = False

    @cached_property
    def branches(self) -> tuple[int, ...]:
        """The number of choices in each discrete branch."""
        return tuple(size for control in self.controls for size in control.sizes)

    @cached_property
    def scaling(self) -> np.ndarray:
        """`[4, C]`: `Control.scaling` of the whole continuous part."""
        return np.concatenate([control.scaling for control in self.controls], axis=1)

    @cached_property
    def limits(self) -> np.ndarray:
        """`[2, C]`: the bounds of the continuous part on our scale, which may lie beyond ±1."""
        centre, half, low, high = self.scaling
        return np.stack([(low - centre) / half, (high - centre) / half]).astype(np.float32)

    @property
    def range(self) -> np.ndarray:
        """`[2, C]`: the range of the continuous part, which unless narrowed is its bounds."""
        return np.hstack([one.range or (one.low, one.high) for one in self.controls])

    def with_range(self, ends: np.ndarray | None) -> "Spec":
        """With `ends [2, C]` as its range, or with None its bounds."""
        return replace(self, controls=ranged(self.controls, ends))

    @property
    def continuous(self) -> int:
        return int(self.limits.shape[1])

    @cached_property
    def seen(self) -> tuple[Part, ...]:
        """The parts that the policy needs."""
        return tuple(part for part in self.parts if not part.critic_only)

    @cached_property
    def privileged(self) -> tuple[Part, ...]:
        """The parts that only critics see, with those that say which of their rows are there."""
        flags = {part.present for part in self.parts if part.critic_only}
        return tuple(part for part in self.parts if part.critic_only or part.name in flags)

    @cached_property
    def inputs(self) -> tuple[Part, ...]:
        """What the policy's network sees: its parts, and which agent it is acting for."""
        identity = Part(AGENT_PART, (), "category", (), "int32", (len(self.agents),), (0,))
        return (*self.seen, identity) if self.has_identity else self.seen

    @property
    def has_identity(self) -> bool:
        return len(self.agents) > 1 and not self.pooled

    def index_of(self, agent: Any) -> int:
        """The index that the network gets for an agent of this group, or for one like them."""
        return self.agents.index(known_as(agent, self.agents)) if self.has_identity else 0

    @cached_property
    def items(self) -> int:
        """How many of the first discrete choices stand for rows, or for a board's places."""
        return next((part.shape[0] for part in self.parts if part.picked), self.places)

    @cached_property
    def places(self) -> int:
        return sum(part.places for part in self.parts)

    def with_items(self, counts: Mapping[str, int]) -> "Spec":
        """With other numbers of rows in the sets that `counts` names. The same weights fit it."""
        flags = {p.present: counts[p.name] for p in self.parts if p.name in counts}
        parts, controls = list(self.parts), list(self.controls)
        for index, part in enumerate(parts):
            if part.name in counts:
                parts[index] = replace(part, shape=(counts[part.name], part.shape[1]))
            elif (count := flags.get(part.name, 0)) and count != math.prod(part.shape):
                sizes, start = part.sizes[:1] * count, part.start[:1] * count
                parts[index] = replace(
                    part, shape=(count, *part.shape[1:]), sizes=sizes, start=start
                )
            if part.picked and part.name in counts:
                at, control = next((at, one) for at, one in enumerate(controls) if one.sizes)
                choices = control.sizes[0] + counts[part.name] - self.items
                controls[at] = replace(control, sizes=(choices, *control.sizes[1:]))
        return replace(self, parts=tuple(parts), controls=tuple(controls))

    @cached_property
    def _constants(self) -> LeftOut:
        return LeftOut(self.left_out)

    def encode(
        self, observations: Sequence[Any], agents: Sequence[Any] | None = None
    ) -> dict[str, np.ndarray]:
        """`N` observations, each of its entry in `agents`, as `[N, ...]` arrays by part."""
        if self.left_out:
            self._constants.check(observations, agents)
        return {part.name: part.encode(observations) for part in self.parts}

    def encode_batch(self, obs: Any, count: int, agent: Any = None) -> dict[str, np.ndarray]:
        """The same from one observation of arrays `[count, ...]`."""
        if self.left_out:
            self._constants.check_batch(obs, agent)
        return {part.name: part.encode_batch(obs, count) for part in self.parts}

    def join_masks(self, masks: Any) -> np.ndarray:
        """An array `[N, ...]` for each part of the action, in a list or a dict, as `[N, M]`."""
        try:
            if isinstance(masks, Mapping):
                masks = [follow(masks, control.path) for control in self.controls if control.sizes]
            return np.concatenate([np.reshape(one, (len(one), -1)) for one in masks], axis=1)
        except (ValueError, TypeError, LookupError):
            raise BadValue(0, "the action masks are not one array for each branch") from None

    def encode_masks(self, masks: Sequence[Any] | np.ndarray) -> np.ndarray:
        """`N` masks, each one array per branch or their concatenation, as bool `[N, M]`."""
        legal = self.read_masks(masks)
        open_branches = np.logical_or.reduceat(legal, self.branch_starts, axis=1)
        if not all_true(open_branches):
            index, branch = np.argwhere(~open_branches)[0]
            raise BadValue(
                index, f"the action mask allows nothing in branch {branch}, where one must be legal"
            )
        return legal

    def read_masks(self, masks: Sequence[Any] | np.ndarray) -> np.ndarray:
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

    def encode_actions(
        self, actions: Sequence[Any], dtype: str = "float32"
    ) -> tuple[np.ndarray, np.ndarray]:
        """`N` of the environment's actions as `[N, C]` of `dtype`, and `[N, K]`."""
        continuous, discrete = [np.zeros((len(actions), 0))], [np.zeros((len(actions), 0), int)]
        for control in self.controls:
            (discrete if control.sizes else continuous).append(control.encode(actions, dtype))
        return np.hstack(continuous, dtype=dtype), np.hstack(discrete, dtype=np.int64)

    def decode(self, continuous: np.ndarray, discrete: np.ndarray) -> list[Any]:
        """`[N, C]` and `[N, K]` as the `N` actions that the environment takes."""
        if isinstance(self.nesting, int):
            return self.controls[0].decode(discrete if self.branches else continuous)
        return nest(self.nesting, [c.decode(x) for c, x in self._by_control(continuous, discrete)])

    def decode_batch(
        self, continuous: np.ndarray, discrete: np.ndarray, decode: Decode = Control.decode_batch
    ) -> Any:
        """The same as one action of arrays `[N, ...]`."""
        if isinstance(self.nesting, int):
            return decode(self.controls[0], discrete if self.branches else continuous)
        leaves = [decode(c, x) for c, x in self._by_control(continuous, discrete)]
        return nest(self.nesting, [[leaf] for leaf in leaves])[0]

    def _by_control(
        self, continuous: np.ndarray, discrete: np.ndarray
    ) -> Iterator[tuple[Control, np.ndarray]]:
        c = k = 0
        for control in self.controls:
            if control.sizes:
                yield control, discrete[:, k : (k := k + len(control.sizes))]
            else:
                yield control, continuous[:, c : (c := c + len(control.low))]


class Batching(NamedTuple):
    """A simulator steps `copies` at once. If it `restarts`, a copy's last step also resets it."""

    copies: int
    restarts: bool


class Stack(NamedTuple):
    """An observation is the last `frames` images, padded with zeros or copies of the first."""

    frames: int
    padding: Literal["zero", "reset"]


@dataclass(frozen=True)
class EnvSpec:
    """All that Rollick needs to know of an environment.

    `kind` is its protocol: Gymnasium with one agent or with a tuple of them, or PettingZoo's
    parallel or turn-based one. `state` describes `env.state()`, where there is one. `stack`
    only saves room in a replay, and is not stored. A policy plays alike in `batched` and in single
    environments. Of a Unity scene, `sides` has the groups that play for each Team Id, and `goals`
    those that have a goal signal.
    """

    kind: Literal["single", "tuple", "parallel", "turns"]
    groups: dict[str, Spec]
    state: tuple[Part, ...] = ()
    stack: Stack | None = field(default=None, compare=False)
    batched: Batching | None = field(default=None, compare=False)
    sides: dict[int, tuple[str, ...]] = field(default_factory=dict, compare=False)
    goals: tuple[str, ...] = field(default=(), compare=False)

    @property
    def agents(self) -> list[Any]:
        return [agent for spec in self.groups.values() for agent in spec.agents]

    @property
    def parts(self) -> tuple[Part, ...]:
        """Those of every group's observation, and of the state."""
        return (*(part for spec in self.groups.values() for part in spec.parts), *self.state)

    @property
    def table(self) -> Table | None:
        return next(iter(self.groups.values())).table

    def spec_of(self, agent: Any) -> Spec:
        return {one: spec for spec in self.groups.values() for one in spec.agents}[agent]

    @property
    def pooled(self) -> bool:
        return next(iter(self.groups.values())).pooled

    @property
    def is_scene(self) -> bool:
        """A Unity scene never ends as a whole. Its copies are its agents, or their teams."""
        return self.pooled and bool(self.batched)

    @property
    def has_waiting(self) -> bool:
        """Whether its protocol lets agents sit out a step."""
        return self.kind in ("parallel", "turns") and (self.pooled or not self.batched)

    def group_of(self, agent: Any) -> str | None:
        """By its name, or under PettingZoo that of an agent like it. None if there is none."""
        if self.pooled and len(self.groups) == 1:
            return next(iter(self.groups))
        if self.pooled:  # a column's name says only what kind of agent takes it
            kind, groups = kind_of(agent), self.groups.items()
            alike = [group for group, spec in groups if kind in map(kind_of, spec.agents)]
            return alike[0] if len(alike) == 1 else None
        if self.has_waiting:
            agent = known_as(agent, self.agents)
        return next((group for group, spec in self.groups.items() if agent in spec.agents), None)

    def as_played(self) -> "EnvSpec":
        """Without what only networks know. Policies that agree in this can play one game."""
        groups = {
            group: replace(spec, parts=tuple(replace(p, **NO_ROLE) for p in spec.parts))
            for group, spec in self.groups.items()
        }
        return replace(self, groups=groups, state=())

    def with_range(self, ends: np.ndarray | None) -> "EnvSpec":
        """Only a single agent's range is ever narrowed, so opponents act on the player's scale."""
        if self.kind != "single":
            return self
        return replace(self, groups={g: spec.with_range(ends) for g, spec in self.groups.items()})

    def with_sets_of(self, other: "EnvSpec") -> "EnvSpec":
        """With as many rows in each set as `other` has. The same weights fit it."""
        counts = {part.name: part.shape[0] for part in other.parts if part.kind == "set"}
        return replace(self, groups={g: spec.with_items(counts) for g, spec in self.groups.items()})

    def afresh(self) -> "EnvSpec":
        """A copy that has seen no value of what is left out. Each environment may have its own."""
        groups = {g: replace(spec) if spec.left_out else spec for g, spec in self.groups.items()}
        return replace(self, groups=groups)

    def for_new_run(self) -> "EnvSpec":
        """The spaces of stored data, without the `legacy` ways of the release that stored them.

        With no environment, no setting could turn scored rows off, so a table is a plain vector.
        """

        def renewed(parts: tuple[Part, ...]) -> tuple[Part, ...]:
            return tuple(replace(part.without_scored_rows(), legacy=False) for part in parts)

        groups = {g: replace(spec, parts=renewed(spec.parts)) for g, spec in self.groups.items()}
        return replace(self, groups=groups, state=renewed(self.state))

    def to_data(self) -> dict[str, Any]:
        data = {k: x for k, x in asdict(self).items() if k not in ("stack", "sides", "goals")}
        for control in (one for spec in data["groups"].values() for one in spec["controls"]):
            if not control["range"]:  # demonstrations have none, and so keep their format
                del control["range"]
        if self.sides:
            data |= {"sides": list(self.sides.items()), "goals": self.goals}
        return data | {"batched": self.batched and tuple(self.batched)}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "EnvSpec":
        groups = {
            name: Spec(
                agents=spec["agents"],
                parts=tuple(map(Part.from_data, spec["parts"])),
                controls=tuple(Control(**control) for control in spec["controls"]),
                nesting=spec["nesting"],
                mask=spec["mask"],
                table=Table.from_data(spec["table"]) if spec.get("table") else None,
                pooled=spec.get("pooled", False),
            )
            for name, spec in data["groups"].items()
        }
        state, batched = tuple(map(Part.from_data, data["state"])), data.get("batched")
        return cls(
            data["kind"],
            groups,
            state,
            batched=batched and Batching(*batched),
            sides=dict(data.get("sides", ())),
            goals=data.get("goals", ()),
        )


def kind_of(agent: Any) -> str:
    """Its name without the number at the end: `red_` for `red_12`."""
    return re.sub(r"\d+$", "", str(agent))


def known_as(agent: Any, known: Sequence[Any]) -> Any:
    """A name that is not `known` stands for one of its kind: beside `red_0` and `red_1`, `red_2`
    for `red_0` and `red_3` for `red_1`. Any other name stays as it is.
    """
    if agent in known:
        return agent
    kind = kind_of(agent)
    number, alike = str(agent).removeprefix(kind), [one for one in known if kind_of(one) == kind]
    return alike[int(number) % len(alike)] if number and alike else agent


def flatten_mask(mask: Any) -> np.ndarray:
    if isinstance(mask, list | tuple) and mask:
        return np.concatenate([flatten_mask(one) for one in mask if one is not None])
    return np.asarray(mask, dtype=np.float32).ravel()
