"""`rollick import`: turns a table with one row for each step into a file of episodes."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from policies.errors import UsageError
from policies.spaces import read_spec
from policies.spec import EnvSpec, Spec
from policies.table import Column, Table, folded, listed
from rollick.demos import file
from rollick.demos.table_file import NUMBER, Kind, Piece, TableFile
from rollick.demos.table_spaces import spaces_of
from rollick.store import places

MOST_CATEGORIES = 1000
SINGLE = "reward", "episode", "terminated", "time"


@dataclass
class _Values:
    """One column, gathered piece by piece. Categories are numbered as they first appear."""

    dtype: type
    kind: Kind | None = None
    is_forced: bool = False
    chunks: list[np.ndarray] = dataclasses.field(default_factory=list)
    codes: dict[str, int] = dataclasses.field(default_factory=dict)
    spelled: list[str] = dataclasses.field(default_factory=list)

    def add(self, piece: Piece) -> None:
        self.kind = self.kind or piece.kind()
        if self.kind == "number":
            self.chunks.append(piece.numbers(self.dtype))
            return
        coded = piece.text().dictionary_encode()
        indices = coded.indices.to_numpy()
        if not self.is_forced:
            piece.refuse(
                np.asarray(compute.match_substring_regex(coded.dictionary, NUMBER))[indices],
                "The rows above have text. If numbers are categories too, name it in --categories.",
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
        self.chunks.append(np.array([self.codes[folded(x)] for x in labels], np.int32)[indices])

    def take(self, name: str, is_choice: bool) -> tuple[Column, np.ndarray]:
        """With `is_choice`, whole numbers become categories."""
        array, self.chunks = np.concatenate(self.chunks), []
        if self.kind == "text":
            values = _own_values(self.spelled)
            order = sorted(range(len(values)), key=lambda at: _sort_key(values[at]))
            return Column(name, tuple(values[at] for at in order)), np.argsort(order)[array]
        if not is_choice or (array != np.floor(array)).any():
            return Column(name), array
        if len(found := np.unique(array)) > MOST_CATEGORIES:
            raise UsageError(
                f"The action `{name}` has {len(found):,} different whole numbers, too many to "
                "choose from. If it is an amount, name it in --continuous."
            )
        return Column(name, tuple(map(int, found))), found.searchsorted(array)


def _own_values(spelled: list[str]) -> list[Any]:
    if {folded(value) for value in spelled} <= {"true", "false"}:
        return [folded(value) == "true" for value in spelled]
    is_whole = all(value.isdecimal() and value == str(int(value)) for value in spelled)
    return [int(value) for value in spelled] if is_whole else spelled


def _sort_key(value: Any) -> Any:
    return folded(value) if isinstance(value, str) else value


def import_table(
    table: str, out: str, decimal_comma: bool, ends: str | None = None, **wanted: str | None
) -> list[str]:
    """`wanted` has the columns by option. It returns what it understood, as lines."""
    with places.new_file(out) as path, places.file_to_read(table) as local:
        source = TableFile(local, table, wanted["episode"] or "", decimal_comma)
        names = {option: source.find(option, columns) for option, columns in wanted.items()}
        _refuse_misuse(names)
        steps = _Steps(source, names)
        spec, track = steps.episodes()
        writer = file.Appender(path, EnvSpec("single", {"group_0": spec}))
        writer.append([track])
        writer.finish()
    return [*_described(source, names, spec, track), f"Wrote {out}."]


def _refuse_misuse(names: dict[str, list[str]]) -> None:
    for option in ("observation", "action", "reward", "episode"):
        if not names[option]:
            raise UsageError(f"--{option} names no column.")
    for option in SINGLE:
        if len(names[option]) > 1:
            raise UsageError(f"--{option} takes one column, and has {listed(names[option])}.")
    for name in names["observation"]:
        for option in ("action", "reward", "terminated"):
            if name in names[option]:
                raise UsageError(
                    f"`{name}` is in both --observation and --{option}, but the policy cannot see "
                    "it before it acts. Take it out of --observation."
                )
    for option, within in ("continuous", ["action"]), ("categories", ["observation", "action"]):
        if stray := set(names[option]).difference(*(names[one] for one in within)):
            raise UsageError(f"--{option} names `{min(stray)}`, which is no {' or '.join(within)}.")


class _Steps:
    """The table's rows, in the file's order."""

    def __init__(self, source: TableFile, names: dict[str, list[str]]) -> None:
        self.source, self.names = source, names
        self.values = {name: _Values(np.float32) for name in names["observation"]}
        self.values |= {name: _Values(np.float64) for name in names["action"]}
        self.values[names["reward"][0]] = _Values(np.float32, "number")
        for name in names["categories"]:
            self.values[name].kind, self.values[name].is_forced = "text", True
        for name in names["continuous"]:
            self.values[name].kind = "number"
        flags: dict[str, list[Any]] = {name: [] for name in names["mask"] + names["terminated"]}
        ids, times, rows = [], [], []
        for pieces in source.pieces(list(dict.fromkeys(n for one in names.values() for n in one))):
            for name, values in self.values.items():
                values.add(pieces[name])
            for name, chunks in flags.items():
                chunks.append(pieces[name].flags())
            ids.append((episode := pieces[names["episode"][0]]).text())
            times += [_times(pieces[name]) for name in names["time"]]
            rows.append(episode.rows)
        if not rows:
            raise UsageError(f"{source.shown} has no row below its header.")
        self.flags = {name: np.concatenate(chunks) for name, chunks in flags.items()}
        coded = pa.chunked_array(ids).dictionary_encode()
        episodes = np.concatenate([chunk.indices.to_numpy() for chunk in coded.chunks])
        self.order = np.lexsort([np.concatenate(times), episodes] if times else [episodes])
        self.lengths, self.rows = np.bincount(episodes), np.concatenate(rows)

    def episodes(self) -> tuple[Spec, file.Track]:
        names, ends = self.names, self.lengths.cumsum() - 1
        with_finals = np.insert(self.order, ends + 1, self.order[ends])  # the last row again
        observation, *seen = self._stacked(names["observation"], with_finals, np.float32, np.int32)
        action, amounts, chosen = self._stacked(names["action"], self.order, np.float64, np.int64)
        masks, mask = names["mask"], None
        if masks:
            action, chosen, masks = _with_mask(action, chosen, masks)
            mask = np.stack([self.flags[name] for name in masks], axis=1)[self.order]
            if not (legal := mask[np.arange(len(mask)), chosen[:, 0]]).all():
                at = legal.argmin()
                self._refuse(at, masks[chosen[at, 0]], "forbids the action that was taken there.")

        table = Table(observation, action, tuple(masks))
        low, high = amounts.min(0), amounts.max(0)
        spec = read_spec((None,), *spaces_of(table, low, high), "info" if masks else None)
        obs = {part.name: seen[part.kind == "category"] for part in spec.parts}
        continuous = (amounts - (low + high) / 2) / np.where(high > low, (high - low) / 2, 1)
        reward = self.values[names["reward"][0]].take("", False)[1][self.order]
        arrays = obs, mask, continuous.astype(np.float32), chosen, reward, self._terminated(ends)
        return dataclasses.replace(spec, table=table), file.Track(None, *arrays, self.lengths)

    def _stacked(
        self, names: list[str], order: np.ndarray, *dtypes: type
    ) -> tuple[tuple[Column, ...], np.ndarray, np.ndarray]:
        """The columns, and their numbers and categories as two arrays of the rows in `order`."""
        choices = set(self.names["action"]) - set(self.names["continuous"])
        taken = [self.values.pop(name).take(name, name in choices) for name in names]
        columns, stacked = tuple(column for column, _ in taken), list[np.ndarray]()
        for is_category, dtype in enumerate(dtypes):
            own = [array for column, array in taken if bool(column.values) == is_category]
            stacked.append(np.empty((len(order), len(own)), dtype))
            for at, array in enumerate(own):
                stacked[-1][:, at] = array[order]
        return columns, stacked[0], stacked[1]

    def _terminated(self, ends: np.ndarray) -> np.ndarray:
        if not self.names["terminated"]:
            return np.zeros(len(ends), bool)
        (name,) = self.names["terminated"]
        flags = self.flags[name][self.order]
        terminated, flags[ends] = flags[ends], False
        if flags.any():
            self._refuse(
                flags.argmax(),
                name,
                "ends an episode that has later rows. Give each episode an id of its own, and sort "
                "its rows, or name a column in --time.",
            )
        return terminated

    def _refuse(self, step: Any, name: str, problem: str) -> None:
        raise self.source.bad(self.rows[self.order[step]], name, problem)


def _times(piece: Piece) -> np.ndarray:
    """Numbers that sort as the times do. Whole ones stay exact, however large."""
    values = piece.values
    if piece.kind() == "number":
        try:
            return values.cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid:
            return piece.numbers(np.float64)
    text = piece.text()
    for zone in (None, "UTC"):
        try:
            return text.cast(pa.timestamp("ns", zone)).cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid:
            continue
    is_iso = compute.match_substring_regex(text, r"^\d{4}-\d\d-\d\d([ T]\d\d(:\d\d|$)|$)")
    problem = "Give numbers, or times such as 2026-03-31 14:05:00, all with a zone or all without."
    raise piece.bad(int(np.asarray(is_iso).argmin()), problem)


def _with_mask(
    action: tuple[Column, ...], chosen: np.ndarray, masks: list[str]
) -> tuple[tuple[Column, ...], np.ndarray, list[str]]:
    """Pairs the mask's columns with the choices, some of which may never have been taken."""
    if chosen.shape[1] != 1:
        raise UsageError(
            f"--mask needs one discrete action column, and there are {chosen.shape[1]}."
        )
    (column,) = (one for one in action if one.values)
    named = Column(column.name, tuple(_choices_of(masks, column)))
    spelled = {folded(value): value for value in (*named.values, *column.values)}
    order = sorted(range(len(masks)), key=lambda at: _sort_key(named.values[at]))
    whole = Column(column.name, tuple(spelled[folded(named.values[at])] for at in order))
    chosen = np.array([whole.index(value) for value in column.values])[chosen]
    return (
        tuple(whole if one is column else one for one in action),
        chosen,
        [masks[at] for at in order],
    )


def _choices_of(masks: list[str], action: Column) -> list[Any]:
    """By what follows the prefix of their names, or for the choices 0, 1, 2 by their order."""
    taken = set(map(folded, action.values))
    for cut in reversed(range(min(map(len, masks)))):
        endings = [name[cut:] for name in masks]
        if len({folded(name[:cut]) for name in masks}) == 1 and taken <= set(map(folded, endings)):
            return _own_values(endings)
    if taken <= set(map(str, range(len(masks)))):
        return list(range(len(masks)))
    raise UsageError(
        f"Name each column of --mask after its choice of `{action.name}`, with one prefix, as "
        f"legal_{action.values[0]}. The choices are {listed(action.values)}, and the columns "
        f"are {listed(masks)}."
    )


def _described(
    source: TableFile, names: dict[str, list[str]], spec: Spec, track: file.Track
) -> list[str]:
    assert spec.table and track.lengths is not None
    lengths, table = track.lengths, spec.table
    returns = np.add.reduceat(track.reward.astype(float), lengths.cumsum() - lengths)
    ended = int(np.sum(track.terminated))
    lines = [
        f"{lengths.sum():,} steps in {len(lengths):,} episodes of {lengths.min():,} to "
        f"{lengths.max():,} steps, in the order of {listed(names['time']) or 'the rows'}."
    ]
    if source.delimiter != "," or source.skipped or source.decimal_comma:
        marks = " A comma in a number is a decimal mark." if source.decimal_comma else ""
        lines.append(
            f"The header is row {source.skipped + 1}, split at {source.delimiter!r}.{marks}"
        )
    if numbers := [column.name for column in table.observation if not column.values]:
        lines.append(f"Observed numbers: {listed(numbers)}.")
    for column in (one for one in table.observation if one.values):
        lines.append(f"Observed category {column.name}: {listed(column.values)}.")
    bounds = (pair for one in spec.controls for pair in zip(one.low, one.high, strict=True))
    for column in table.action:
        if column.values:
            lines.append(f"Discrete action {column.name}: {listed(column.values)}.")
        else:
            lines.append(
                "Continuous action {}: from {:g} to {:g}.".format(column.name, *next(bounds))
            )
    if table.mask:
        lines.append(f"Mask: {listed(table.mask)}.")
    lines.append(
        f"Returns: mean {returns.mean():.5g}, from {returns.min():.5g} to {returns.max():.5g}."
    )
    lines.append(f"{ended:,} episodes terminated, and {len(lengths) - ended:,} were cut.")
    if not names["terminated"]:
        lines.append("If some really ended, so that no reward could follow, give --terminated.")
    return lines
