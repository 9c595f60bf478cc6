"""The columns of an imported table, and how its own values become an observation and an action."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cached_property
from typing import Any

import numpy as np

from policies.errors import UsageError, nearest

# The keys of an observation or an action that has both kinds of column.
NUMBERS, CATEGORIES = "numbers", "categories"
MOST_SHOWN = 12
FLAGS = dict.fromkeys(("1", "true", "t", "yes", "y"), True)
FLAGS |= dict.fromkeys(("0", "false", "f", "no", "n"), False)
# What databases and pandas write for a missing value.
NO_VALUE = "NaN", "nan", "NULL", "null", "None", "N/A", "n/a", "#N/A", "<NA>", r"\N"
WHOLE_AS_FLOAT = re.compile(r"^(-?\d+)\.0+$")
FLAG_FIX = "Give 1 or 0, true or false, or yes or no."


def folded(value: Any) -> str:
    """The form in which names and values are compared: whatever their letter case, the spaces
    around them, how their accents are encoded, and whether 1 is written as 1.0.
    """
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    return WHOLE_AS_FLOAT.sub(r"\1", unicodedata.normalize("NFD", str(value).strip()).casefold())


def _as_number(value: Any) -> Decimal | None:
    with suppress(InvalidOperation):
        return Decimal(str(value).replace(",", "."))
    return None


def _is_read_as(label: Any, value: Any) -> bool:
    """pandas reads the labels `007` and `0.50` as numbers, and `NA` and `None` as NaN."""
    if isinstance(value, float) and np.isnan(value):
        return label in (*NO_VALUE, "NA")
    if (number := _as_number(label)) is None:
        return False
    # A float32 column's 0.1 comes out of a DataFrame as 0.10000000149.
    is_widened = isinstance(value, float) and value % 1 != 0 and float(np.float32(number)) == value
    return is_widened or number == _as_number(value)


def listed(values: Sequence[Any]) -> str:
    more = f" and {len(values) - MOST_SHOWN:,} more" if len(values) > MOST_SHOWN else ""
    return ", ".join(map(str, values[:MOST_SHOWN])) + more


@dataclass(frozen=True)
class Column:
    """A column of categories has their `values`, and is stored as indices into them."""

    name: str
    values: tuple[Any, ...] = ()

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {folded(value): index for index, value in enumerate(self.values)}

    def index(self, value: Any) -> int:
        if (index := self._indices.get(folded(value))) is not None:
            return index
        if not isinstance(value, str):
            equal = [at for at, own in enumerate(self.values) if _is_read_as(own, value)]
            if len(equal) == 1:
                return equal[0]
        raise UsageError(
            f"The column `{self.name}` has no {value!r} in the data that the policy learned "
            f"from. Give one of: {listed(self.values)}."
        )

    def number(self, value: Any) -> float:
        try:
            if np.isfinite(number := float(value)):
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise UsageError(f"The column `{self.name}` needs a finite number, and has {value!r}.")


@dataclass(frozen=True)
class Table:
    """`mask` has a column for each discrete choice, in their order.

    `combinations` are those in which several discrete action columns were logged, as indices. The
    greedy action is one of them. If there are none, it may be any.
    """

    observation: tuple[Column, ...]
    action: tuple[Column, ...]
    mask: tuple[str, ...] = ()
    combinations: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Table":
        observation, action = (
            tuple(Column(**one) for one in data[key]) for key in ("observation", "action")
        )
        return cls(observation, action, data["mask"], data.get("combinations", ()))

    def observe(self, row: Any) -> Any:
        """A row by column name, or its values in order, in the form of the observation's space."""
        return _in_space(row, self.observation)

    def action_of(self, answer: Any) -> Any:
        """The same for an action. With one column, it may be a bare value."""
        return _in_space(answer, self.action)

    def legal(self, row: Any) -> list[bool]:
        """The mask in a row by column name."""
        values = by_name(row, self.mask)
        for name, value in zip(self.mask, values, strict=True):
            if folded(value) not in FLAGS:
                raise UsageError(f"The column `{name}` has {value!r}. {FLAG_FIX}")
        return [FLAGS[folded(value)] for value in values]

    def answer(self, numbers: Sequence[float], choices: Sequence[int]) -> dict[str, Any]:
        """An action by column name, from its numbers and the indices of its choices."""
        number, choice = iter(numbers), iter(choices)
        return {
            column.name: column.values[next(choice)] if column.values else float(next(number))
            for column in self.action
        }


def values_of(row: Any, columns: Sequence[Column]) -> Any:
    """A row's values in the order of `columns`. It has them by name, or in that order."""
    names = [column.name for column in columns]
    values = by_name(row, names) if is_named(row) else np.ravel(np.array(row, dtype=object))
    if len(values) != len(names):
        raise UsageError(
            f"A row needs {len(names)} values, and has {len(values)}. Give those of "
            f"{listed(names)} in this order, or a mapping by column name."
        )
    return values


def _in_space(row: Any, columns: Sequence[Column]) -> Any:
    pairs = list(zip(columns, values_of(row, columns), strict=True))
    return nested(
        [column.number(value) for column, value in pairs if not column.values],
        [column.index(value) for column, value in pairs if column.values],
    )


def nested(numbers: Any, categories: Any) -> Any:
    """Either alone if the other is empty. They may be values, or the spaces of them."""
    both = {CATEGORIES: categories, NUMBERS: numbers}
    there = {key: one for key, one in both.items() if not isinstance(one, list) or one}
    return there if len(there) > 1 else next(iter(there.values()))


def is_named(row: Any) -> bool:
    """A row of pandas is no Mapping."""
    return hasattr(row, "keys")


def by_name(row: Any, names: Sequence[str]) -> list[Any]:
    if type(row) is dict and all(name in row for name in names):
        return [row[name] for name in names]
    keys = {folded(key): key for key in row.keys()}  # noqa: SIM118
    for name in names:
        if folded(name) not in keys:
            hint = f" Its nearest is `{keys[nearest(folded(name), keys)]}`." if keys else ""
            raise UsageError(f"The row lacks the column `{name}`.{hint}")
    return [row[keys[folded(name)]] for name in names]
