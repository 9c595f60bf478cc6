"""Reads the columns of a CSV or Parquet file in pieces, by pyarrow, and names a bad value."""

import csv
import fnmatch
import itertools
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet
from pyarrow import csv as arrow_csv

from policies.errors import UsageError, nearest
from policies.table import FLAG_FIX, FLAGS, folded, listed

# The header is looked for in this many lines, which may begin with a title.
MOST_TITLE_LINES = 20
BLOCK_BYTES, PARQUET_ROWS = 2**22, 2**17
BYTES = pa.binary(), pa.large_binary()
STRINGS = pa.string(), pa.large_string(), pa.string_view()
NUMBER = r"^[-+\x{2212}]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
# A number as a spreadsheet shows it: with a currency, a unit or separators of thousands.
FORMATTED = (
    r"^[-+\x{2212}(]?(\p{Lu}{0,2}\p{Sc}|\p{Lu}{3}\pZ)?\pZ*[-\x{2212}]?"
    r"[.,]?\d+([.,'\x{2019}\pZ]\d{2,3})*([.,]\d+)?"
    r"(\pZ*[\p{Sc}%]|\pZ\pL{1,3})?[-)]?$"
)
# With any unit, or a date. A few such values are labels, as 4G and 5G are.
MEASURED = r"^[-+]?\d+([.,]\d+)?\pZ*[\pL°][\pL/²³]*$|^\d{4}-\d\d-\d\d([ T]|$)"
# Its mark may separate thousands.
THOUSANDS = r"^[-+\x{2212}]?[1-9]\d{0,2}[.,]\d{3}$"
TWO_MEANINGS = {
    ",": "If the comma separates thousands, save the file without such separators. Only if it is "
    "a decimal mark, add --decimal-comma, and use no decimal point.",
    ".": "If the point separates thousands, save the file without such separators. If it is a "
    "decimal mark, use no decimal comma, and commas between the columns.",
}

Kind = Literal["number", "text"]


def matches(text: Any, pattern: str) -> np.ndarray:
    return np.asarray(compute.match_substring_regex(text, pattern))


class Piece(NamedTuple):
    """One column of some `rows`, which are numbered as the file's own are."""

    file: "TableFile"
    name: str
    values: Any
    rows: np.ndarray

    def bad(self, index: int, problem: str) -> UsageError:
        value = self.values[int(index)].as_py()
        found = "is empty" if value in (None, "") else f"has {value!r:.60}"
        return self.file.bad(self.rows[index], self.name, f"{found}. {problem}")

    def refuse(self, wrong: Any, problem: str) -> None:
        if len(found := np.flatnonzero(np.asarray(wrong))):
            raise self.bad(found[0], problem)

    def kind(self) -> Kind:
        """A column with any number in it is one of numbers, so that a slip is not a category."""
        if not pa.types.is_string(self.values.type):
            types = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
            return "number" if any(is_a(self.values.type) for is_a in types) else "text"
        return "number" if matches(self.values, NUMBER).any() else "text"

    def numbers(self, may_be_labels: bool = False) -> np.ndarray:
        values, fix = self.values, "Give a finite number"
        self.refuse(_is_empty(values), f"{fix}.")
        if pa.types.is_string(values.type):
            values = compute.replace_substring(values, "\N{MINUS SIGN}", "-")
            if self.file.decimal_comma:
                self.file.note_marks(self)
                values = compute.replace_substring(values, ",", ".")
            fix += " with no unit or separator"
            fix += ", or name a column of labels in --categories" if may_be_labels else ""
        try:
            numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            text = values.cast(pa.string())
            self.refuse(~matches(text, NUMBER), f"{fix}.")
            self.refuse(
                matches(text, ",") & ~matches(text, THOUSANDS),
                "If that is a decimal comma, add --decimal-comma.",
            )
            self.refuse(matches(text, ","), TWO_MEANINGS[","])
            raise self.bad(0, f"{fix}.") from None
        self.refuse(~(np.abs(numbers) <= np.finfo(np.float32).max), "Give a finite number.")
        return numbers

    def text(self) -> Any:
        self.refuse(self.values.is_null(), "Give a value.")
        text = self.values.cast(pa.string())
        self.refuse(compute.equal(text, ""), "Give a value.")
        return text

    def flags(self) -> np.ndarray:
        coded = self.text().dictionary_encode()
        meant = np.array([FLAGS.get(folded(one), -1) for one in coded.dictionary.to_pylist()])
        found = meant[coded.indices.to_numpy()]
        self.refuse(found < 0, FLAG_FIX)
        return found > 0


class TableFile:
    """The header of a CSV file is the first line that has the column `key`."""

    def __init__(self, path: Path, shown: str, key: str, decimal_comma: bool) -> None:
        self.path, self.shown, self.decimal_comma = path, shown, decimal_comma
        self.is_parquet = Path(shown).suffix.lower() in (".parquet", ".pq")
        self.skipped, self.delimiter = 0, ","
        self._marks: dict[str, set[str]] = {}
        self._decimal = {","} if decimal_comma else set()  # marks that are surely decimal ones
        self._settled: set[str] = set()  # columns that show theirs to be
        self._doubts: dict[str, tuple[str, UsageError]] = {}
        try:
            self.names: list[str] = (
                parquet.read_schema(path).names if self.is_parquet else self._header(key)
            )
        except UnicodeDecodeError:
            raise UsageError(
                f"{shown} is not UTF-8 text. Save it as CSV in UTF-8, or as a .parquet file."
            ) from None
        except (OSError, pa.ArrowInvalid, csv.Error) as error:
            raise UsageError(f"Cannot read {shown}: {error}") from None

    def _header(self, key: str) -> list[str]:
        with self.path.open(encoding="utf-8-sig") as file:
            lines = list(itertools.islice(file, MOST_TITLE_LINES))
        rows = [
            (n, d, next(csv.reader([line], delimiter=d)))
            for n, line in enumerate(lines)
            for d in ",;\t"
        ]
        if not rows:
            raise UsageError(f"{self.shown} is empty.")
        headers = [row for row in rows if len(row[2]) > 1 and folded(key) in map(folded, row[2])]
        # Without one, the widest line lets the error name the columns that there are.
        self.skipped, self.delimiter, names = max(headers or rows, key=lambda row: len(row[2]))
        self.decimal_comma |= self.delimiter == ";"
        return [name.strip() for name in names]

    def find(self, option: str, wanted: str | None) -> list[str]:
        """The columns of a list with commas, in its order. A pattern's are in the table's order."""
        found: list[str] = []
        for one in filter(None, map(folded, (wanted or "").split(","))):
            matches = [name for name in self.names if folded(name) == one]
            if len(matches) > 1:
                raise UsageError(f"{self.shown} has the column `{one}` twice. Rename one.")
            matches = matches or [n for n in self.names if fnmatch.fnmatchcase(folded(n), one)]
            if not matches:
                raise UsageError(
                    f"--{option} names `{one}`, and {self.shown} has no such column. The nearest "
                    f"is `{nearest(one, self.names)}`. All are: {listed(self.names)}."
                )
            found += matches
        for name in found:
            if self.names.count(name) > 1:
                raise UsageError(f"{self.shown} has the column `{name}` twice. Rename one.")
        return list(dict.fromkeys(found))

    def pieces(self, names: Sequence[str]) -> Iterator[dict[str, Piece]]:
        """Rows in which all these columns are empty are left out."""
        row = 1 if self.is_parquet else self.skipped + 2
        try:
            for batch in self._batches(names):
                columns = [self._plain(name, batch.column(at)) for at, name in enumerate(names)]
                rows = np.arange(row, row := row + len(batch))
                blank = np.logical_and.reduce([_is_empty(column) for column in columns])
                if blank.any():
                    rows, columns = rows[~blank], [column.filter(~blank) for column in columns]
                if len(rows):
                    yield {n: Piece(self, n, c, rows) for n, c in zip(names, columns, strict=True)}
        except (OSError, pa.ArrowInvalid) as error:
            fix = "" if self.is_parquet else " Each row needs one value in UTF-8 for each column."
            raise UsageError(f"Cannot read {self.shown}: {str(error)[:300]}.{fix}") from None
        self._refuse_two_meanings()

    def _batches(self, names: Sequence[str]) -> Iterator[Any]:
        if self.is_parquet:
            for batch in parquet.ParquetFile(self.path).iter_batches(PARQUET_ROWS, columns=names):
                yield batch.select(names)
            return
        yield from arrow_csv.open_csv(
            self.path,
            arrow_csv.ReadOptions(
                use_threads=False,
                block_size=BLOCK_BYTES,
                skip_rows=self.skipped + 1,
                column_names=self.names,
            ),
            arrow_csv.ParseOptions(
                delimiter=self.delimiter, ignore_empty_lines=False, newlines_in_values=True
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), include_columns=names
            ),
        )

    def _plain(self, name: str, column: Any) -> Any:
        if pa.types.is_nested(column.type):
            raise UsageError(f"In {self.shown}, `{name}` holds lists. Give each entry a column.")
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if isinstance(column.type, pa.BaseExtensionType):
            return self._plain(name, column.storage)
        if pa.types.is_duration(column.type):
            raise UsageError(f"In {self.shown}, `{name}` holds durations. Save them as seconds.")
        if column.type == pa.binary(16):
            column = pa.array([x and str(uuid.UUID(bytes=x)) for x in column.to_pylist()], "string")
        elif pa.types.is_fixed_size_binary(column.type) or column.type in BYTES:
            try:
                column = column.cast(pa.string())
            except pa.ArrowInvalid:
                raise UsageError(f"In {self.shown}, `{name}` holds bytes. Save text.") from None
        if column.type in STRINGS:
            return compute.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")
        return column

    def note_marks(self, piece: Piece) -> None:
        """Beside decimal commas, a point may separate thousands, so it is not guessed at."""
        marks = self._marks.setdefault(piece.name, set())
        has = {mark: np.asarray(compute.match_substring(piece.values, mark)) for mark in ".,"}
        marks.update(mark for mark, rows in has.items() if rows.any())
        if len(marks) > 1:
            piece.refuse(
                has["."] if has["."].any() else has[","],
                "The column has both points and commas. Save it with one decimal mark, and no "
                "separator of thousands.",
            )
        for mark in marks:
            if (has[mark] & ~matches(piece.values, THOUSANDS)).any():
                self._decimal.add(mark)
                self._settled.add(piece.name)
            elif has[mark].any():
                doubt = mark, piece.bad(int(has[mark].argmax()), TWO_MEANINGS[mark])
                self._doubts.setdefault(piece.name, doubt)

    def _refuse_two_meanings(self) -> None:
        """A column with only the like of `1.200` needs the others to agree on the decimal mark."""
        for name, (mark, error) in self._doubts.items():
            if name not in self._settled and self._decimal != {mark}:
                raise error

    def bad(self, row: int, name: str, problem: str) -> UsageError:
        return UsageError(f"In {self.shown}, row {row}, column `{name}` {problem}")


def _is_empty(column: Any) -> np.ndarray:
    is_text = pa.types.is_string(column.type)
    return np.asarray(compute.equal(column, "") if is_text else column.is_null())
