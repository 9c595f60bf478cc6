"""What the `model` settings say of the parts of an observation, beyond what their spaces do."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from policies.config import GRID_SIDE, SMALL_SIDE
from policies.errors import UsageError
from policies.parts import Part, Path

Reading = Literal["auto", "channels_first", "channels_last", "table"]
USUAL_MAX_ITEMS = 64
# A board's shorter side. On a smaller one, one kernel would cover every cell.
BOARD_SIDES = range(4, 20)
# A table is scored by row if it has this many, and at most this many choices are left over.
TABLE_ROWS, MOST_FURTHER_CHOICES = range(3, 257), 3


@dataclass(frozen=True)
class Roles:
    """`images` says how to read Boxes: all alike, by key, or as these parts of a stored run.

    `sets` has for each set's key the key that says which rows are there, if any. Where
    `critic_only` and `board` are None, the kind of environment decides. The `examples` are first
    observations, single or batched, which show whether float32 can hold a part. `pooled` says
    whether listed agents take columns as they appear, and with None their numbers decide. With
    `score_rows`, a table that has a row for each choice is scored row by row.
    """

    images: Reading | Mapping[str, Reading] | tuple[Part, ...] = "auto"
    sets: Mapping[str, str | None] = field(default_factory=dict)
    pick: str | None = None
    max_items: int = USUAL_MAX_ITEMS
    critic_only: Sequence[str] | None = None
    board: bool | None = None
    examples: Sequence[Any] = ()
    pooled: bool | None = None
    score_rows: bool = True

    @classmethod
    def of(cls, parts: tuple[Part, ...]) -> "Roles":
        """Those that gave a stored run its `parts`."""
        keys = {part.name: key_of(part.path) for part in parts}
        sets = {keys[p.name]: keys.get(p.present) for p in parts if p.kind == "set"}
        pick = next((keys[part.name] for part in parts if part.picked), None)
        return cls(parts, sets, pick)

    def with_examples(self, *examples: Any) -> "Roles":
        return dataclasses.replace(self, examples=examples)

    def stored(self, name: str) -> Part | None:
        parts = self.images if isinstance(self.images, tuple) else ()
        return next((part for part in parts if part.name == name), None)

    def is_set(self, path: Path) -> bool:
        return key_of(path) in self.sets or key_of(path) == self.pick

    def assign(self, parts: Sequence[Part]) -> tuple[Part, ...]:
        """One agent's `parts`, each with its role."""
        assigned = [self._assigned(part, parts) for part in parts]
        if all(part.critic_only for part in assigned):
            raise UsageError("`model.critic_only` leaves the policy nothing to see. Name less.")
        hidden = {part.name for part in assigned if part.critic_only}
        for part in assigned:
            if part.picked and part.critic_only:
                raise UsageError(f"The policy picks from {part.name}, so it cannot be critic_only.")
            if part.present in hidden and not part.critic_only:
                raise UsageError(
                    f"The policy needs {part.present} to read {part.name}. Take it out of "
                    "`model.critic_only`."
                )
        unseen = {part.present for part in assigned if part.critic_only}
        unseen -= {part.present for part in assigned if not part.critic_only}
        return tuple(
            dataclasses.replace(part, critic_only=True) if part.name in unseen else part
            for part in assigned
        )

    def with_places(self, parts: tuple[Part, ...], choices: int) -> tuple[Part, ...]:
        """Notes the board or the table whose places the first of `choices` stand for."""
        if isinstance(self.images, tuple) or self.pick:
            return parts
        seen = [part for part in parts if not part.critic_only]
        boards = [part for part in seen if part.board]
        tables = [part for part in seen if _has_row_for_each(part, choices)]
        if len(boards) == 1:
            found = boards[0]
            placed = dataclasses.replace(found, places=_places_of_board(found, choices))
        elif tables and self.score_rows and not self.board:  # a game's board is no table
            found = max(tables, key=lambda part: part.shape)
            rows = found.shape[0]
            # Weights of a single row learn from few samples, and at full size they fit the noise.
            placed = dataclasses.replace(found, places=rows, position_weight=rows**-0.5)
        else:
            return parts
        return tuple(placed if part is found else part for part in parts)

    def _assigned(self, part: Part, parts: Sequence[Part]) -> Part:
        if isinstance(self.images, tuple):
            stored = self.stored(part.name) or part
            critic_only, board = stored.critic_only, stored.board
            part = dataclasses.replace(part, legacy=stored.legacy)
        else:
            critic_only = any(str(key) in (self.critic_only or ()) for key in part.path)
            board = bool(self.board) and is_board(part)
        part = dataclasses.replace(part, critic_only=critic_only, board=board)
        if part.kind != "set":
            return part
        present = self._presence(part, parts)
        return dataclasses.replace(part, present=present, picked=key_of(part.path) == self.pick)

    def _presence(self, items: Part, parts: Sequence[Part]) -> str:
        if (key := self.sets.get(key_of(items.path))) is None:
            return ""
        found = next((part for part in parts if part.path == (*items.path[:-1], key)), None)
        if not found or items.sequence or math.prod(found.shape) != items.shape[0]:
            raise UsageError(
                f"`model.sets` says that {key!r} tells which rows of {items.name} are there. That "
                f"needs a Box of items, and beside it such a key with {items.shape[0]} flags."
            )
        return found.name

    def refuse_unknown(self, name: str, parts: Sequence[Part]) -> None:
        """`parts` are those of all agents of the environment `name`."""
        if isinstance(self.images, tuple):
            return
        keys = {str(key) for part in parts for key in part.path}
        leaves = {key_of(part.path) for part in parts}
        images = self.images if isinstance(self.images, Mapping) else ()
        for setting, named, known in (
            ("image_layout", images, keys),
            ("sets", self.sets, leaves),
            ("pick", [self.pick] if self.pick else (), leaves),
            ("critic_only", self.critic_only or (), keys),
        ):
            if unknown := set(named) - known:
                raise UsageError(
                    f"`model.{setting}` names {min(unknown)!r}, which is no key of an observation "
                    f"of {name}. The keys are: {', '.join(sorted(known)) or 'none'}."
                )


def _places_of_board(board: Part, choices: int) -> int:
    """It may have a column for each choice, or a cell for each but a pass."""
    _, height, width = board.stored_shape
    cells = height * width
    return {width: width, cells: cells, cells + 1: cells}.get(choices, 0)


def _has_row_for_each(part: Part, choices: int) -> bool:
    if part.kind != "vector" or len(part.shape) != 2:
        return False
    return part.shape[0] in TABLE_ROWS and 0 <= choices - part.shape[0] <= MOST_FURTHER_CHOICES


def key_of(path: Path) -> str:
    """An observation that is one array goes by the key "observation"."""
    return str(path[-1]) if path else "observation"


def is_grid(part: Part) -> bool:
    sides = part.stored_shape[1:]
    return part.whole and not part.board and min(sides) >= SMALL_SIDE and max(sides) <= GRID_SIDE


def is_board(part: Part) -> bool:
    if part.kind != "image":
        return False
    _, height, width = part.stored_shape
    return min(height, width) in BOARD_SIDES and max(height, width) < BOARD_SIDES.stop
