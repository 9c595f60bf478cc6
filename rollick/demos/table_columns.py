"""Gathers one column of a table as numbers or as categories, and refuses one that may be either."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from policies.errors import UsageError
from policies.table import Column, folded
from rollick.demos.table_file import FORMATTED, MEASURED, NUMBER, Kind, Piece, matches

MOST_CATEGORIES = 1000
# More whole numbers than this are as likely to be amounts as choices.
USUAL_CHOICES = 32
# Beyond this, a float64 no longer holds each whole number.
LARGEST_EXACT = 2**53
TRUTH = r"(?i)^(true|false|yes|no|[tfyn])$"
MISSING = r"(?i)^(#?n/?a|nan|null|[\p{Pd}?]+)$"


@dataclass
class Values:
    """Categories are numbered as they first appear. With `is_forced`, the user gave the `kind`."""

    role: Literal["observation", "action", "reward"]
    kind: Kind | None = None
    is_forced: bool = False
    chunks: list[np.ndarray] = field(default_factory=list)
    codes: dict[str, int] = field(default_factory=dict)
    spelled: list[str] = field(default_factory=list)

    def add(self, piece: Piece) -> None:
        self.kind = self.kind or piece.kind()
        self.chunks.append(self._numbers(piece) if self.kind == "number" else self._codes(piece))

    def _numbers(self, piece: Piece) -> np.ndarray:
        is_text = pa.types.is_string(piece.values.type)
        if self.role == "reward" and is_text and matches(piece.values, TRUTH).all():
            return piece.flags().astype(float)
        numbers = piece.numbers(may_be_labels=self.role != "reward")
        if self.role == "action" and is_text and not self.is_forced:
            piece.refuse(
                matches(piece.values, r"^0\d+$"),
                "If it is a code that keeps its zeros, name the column in --categories. If it is "
                "an amount, name it in --continuous.",
            )
        is_large = np.abs(numbers) >= LARGEST_EXACT
        if self.role != "reward" and not self.is_forced and is_large.any():
            is_id = is_large & matches(text := piece.text(), r"^[-+]?\d+$")
            if self.role == "observation":
                piece.refuse(is_id, "If it is an id, name it in --categories.")
            numbers = numbers.astype(object)
            numbers[is_id] = [int(one) for one in text.filter(is_id).to_pylist()]
        return numbers

    def _codes(self, piece: Piece) -> np.ndarray:
        coded = piece.text().dictionary_encode()
        indices = coded.indices.to_numpy()
        if not self.is_forced:
            piece.refuse(
                matches(coded.dictionary, NUMBER)[indices],
                "The rows above have text. If numbers are categories too, name it in --categories.",
            )
            is_amount = matches(coded.dictionary, FORMATTED)
            is_other = ~is_amount & ~matches(coded.dictionary, MISSING)
            is_measured = is_amount | matches(coded.dictionary, MEASURED)
            if is_measured.sum() > USUAL_CHOICES or not (self.spelled or is_other.any()):
                piece.refuse(
                    is_measured[indices],
                    "Save amounts as plain numbers, with no unit or separator of thousands, and "
                    "dates as numbers too. If these are only labels, name the column in "
                    "--categories.",
                )
        for index, value in enumerate(labels := coded.dictionary.to_pylist()):
            if folded(value) not in self.codes:
                self.codes[folded(value)] = len(self.spelled)
                self.spelled.append(value)
            if len(self.spelled) > MOST_CATEGORIES:
                problem = (
                    f"That is over {MOST_CATEGORIES:,} categories. Group them, or leave it out."
                )
                piece.refuse(indices == index, problem)
        return np.array([self.codes[folded(x)] for x in labels], np.int32)[indices]

    def take(self, name: str, most_choices: int = USUAL_CHOICES) -> tuple[Column, np.ndarray]:
        """An action's whole numbers become categories, unless it is forced to be of numbers."""
        array, self.chunks = np.concatenate(self.chunks), []
        if self.kind == "text":
            values = own_values(self.spelled)
            order = sorted(range(len(values)), key=lambda at: sort_key(values[at]))
            return Column(name, tuple(values[at] for at in order)), np.argsort(order)[array]
        if self.role != "action" or self.is_forced or (array % 1).any():
            return Column(name), array
        if len(found := np.unique(array)) > most_choices:
            raise UsageError(
                f"The action `{name}` has {len(found):,} different whole numbers. If it is an "
                "amount, such as a price, name it in --continuous. If they are separate choices, "
                "name it in --categories."
            )
        values = own_values([str(int(one)) for one in found])
        return Column(name, tuple(values)), found.searchsorted(array)


def own_values(spelled: list[str]) -> list[Any]:
    """Truth values or whole numbers, if all are that."""
    plain = [folded(value) for value in spelled]
    if set(plain) <= {"true", "false"}:
        return [value == "true" for value in plain]
    # A file holds whole numbers of 64 bits.
    is_whole = matches(pa.array(plain), r"^(0|-?[1-9]\d{0,19})$").all()
    if is_whole and all(-(2**63) <= int(value) < 2**64 for value in plain):
        return list(map(int, plain))
    return spelled


def sort_key(value: Any) -> Any:
    return folded(value) if isinstance(value, str) else value
