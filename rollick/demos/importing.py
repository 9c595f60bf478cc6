"""`rollick import`: turns a table with one row for each step into a file of episodes."""

import bisect
import dataclasses
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from policies.errors import UsageError
from policies.roles import Roles
from policies.spaces import read_spec
from policies.spec import EnvSpec, Spec
from policies.table import NO_VALUE, WHOLE_AS_FLOAT, Column, Table, folded, listed, nested
from rollick.demos import file
from rollick.demos.table_columns import LARGEST_EXACT, USUAL_CHOICES, Values, own_values, sort_key
from rollick.demos.table_file import Piece, TableFile, matches
from rollick.demos.table_spaces import spaces_of
from rollick.store import places

SINGLE = "reward", "episode", "terminated", "time", "propensity"
MOST_COMBINATIONS = 1000


def import_table(
    table: str, out: str, decimal_comma: bool, ends: str | None = None, **wanted: str | None
) -> list[str]:
    """`wanted` has the columns by option. It returns what it understood, as lines."""
    with places.new_file(out) as path, places.file_to_read(table) as local:
        source = TableFile(local, table, wanted["reward"] or "", decimal_comma)
        names = {option: source.find(option, columns) for option, columns in wanted.items()}
        _refuse_misuse(names)
        _refuse_unknown_ends(names, ends)
        spec, track = _Steps(source, names).episodes(all_terminate=ends != "cut")
        writer = file.Appender(path, EnvSpec("single", {"group_0": spec}))
        writer.append([track])
        writer.finish()
    return [*_described(source, names, spec, track), f"Wrote {out}."]


def _refuse_misuse(names: dict[str, list[str]]) -> None:
    for option in ("observation", "action", "reward"):
        if not names[option]:
            raise UsageError(f"--{option} names no column.")
    for option in SINGLE:
        if len(names[option]) > 1:
            raise UsageError(f"--{option} takes one column, and has {listed(names[option])}.")
    for name in names["observation"]:
        for option in ("action", "reward", "terminated", "propensity"):
            if name in names[option]:
                raise UsageError(
                    f"`{name}` is in both --observation and --{option}, but the policy cannot see "
                    "it before it acts. Take it out of --observation."
                )
    if taken := set(names["propensity"]) & {*names["action"], *names["reward"]}:
        raise UsageError(f"--propensity names `{min(taken)}`, which is an action or the reward.")
    for option, within in ("continuous", ["action"]), ("categories", ["observation", "action"]):
        if stray := set(names[option]).difference(*(names[one] for one in within)):
            raise UsageError(f"--{option} names `{min(stray)}`, which is no {' or '.join(within)}.")


def _refuse_unknown_ends(names: dict[str, list[str]], ends: str | None) -> None:
    if ends and names["terminated"]:
        raise UsageError("--ends and --terminated both say how episodes end. Give one of them.")
    if names["episode"] and not (ends or names["terminated"]):
        raise UsageError(
            "Say how the episodes end: `--ends terminated` if no reward can follow an episode's "
            "last row, `--ends cut` if the log stops while they go on, or `--terminated COLUMN` if "
            "a column tells which ones ended."
        )
    if ends == "cut" and not names["episode"]:
        raise UsageError(
            "Without --episode, each row is an episode that terminates, and `--ends cut` says "
            "otherwise. Name the column that an episode's rows share in --episode."
        )


class _Steps:
    """The table's rows, in the file's order."""

    def __init__(self, source: TableFile, names: dict[str, list[str]]) -> None:
        self.source, self.names = source, names
        self.values = {name: Values("observation") for name in names["observation"]}
        self.values |= {name: Values("action") for name in names["action"]}
        self.values[names["reward"][0]] = Values("reward", "number")
        for name in names["categories"]:
            self.values[name].kind, self.values[name].is_forced = "text", True
        for name in names["continuous"]:
            self.values[name].kind, self.values[name].is_forced = "number", True
        flags: dict[str, list[Any]] = {name: [] for name in names["mask"] + names["terminated"]}
        ids, times, propensities, rows = [], [], [], []
        for pieces in source.pieces(list(dict.fromkeys(n for one in names.values() for n in one))):
            for name, values in self.values.items():
                values.add(pieces[name])
            for name, chunks in flags.items():
                chunks.append(pieces[name].flags())
            ids += [_ids(pieces[name]) for name in names["episode"]]
            times += [_times(pieces[name]) for name in names["time"]]
            propensities += [_propensities(pieces[name]) for name in names["propensity"]]
            rows.append(pieces[names["reward"][0]].rows)
        if not rows:
            raise UsageError(f"{source.shown} has no row below its header.")
        self.flags = {name: np.concatenate(chunks) for name, chunks in flags.items()}
        self.rows = np.concatenate(rows)
        episodes = self._numbered(ids) if ids else np.arange(len(self.rows))
        time = np.concatenate(times) if times else None
        self.order = np.lexsort([episodes] if time is None else [time, episodes])
        self.lengths = np.bincount(episodes)
        self.propensity = np.concatenate(propensities)[self.order] if propensities else None
        if time is not None:
            self._refuse_repeated_times(episodes[self.order], time[self.order])
        elif not any(self.flags[name].any() for name in names["terminated"]):
            self._refuse_reused_ids(episodes)

    def _numbered(self, ids: list[Any]) -> np.ndarray:
        """Each row's episode, counted as they first appear."""
        coded = pa.chunked_array(ids).dictionary_encode()
        episodes = np.concatenate([chunk.indices.to_numpy() for chunk in coded.chunks])
        spelled = coded.chunks[-1].dictionary
        # As `folded`, which would take seconds for millions of ids.
        alike = compute.utf8_lower(compute.utf8_normalize(spelled, "NFKD"))
        alike = compute.replace_substring_regex(alike, WHOLE_AS_FLOAT.pattern, r"\1")
        first = alike.dictionary_encode().indices.to_numpy()
        if len(twins := np.flatnonzero(first != np.arange(len(first)))):
            one, other = (spelled[int(at)].as_py() for at in (twins[0], first[twins[0]]))
            raise self.source.bad(
                self.rows[(episodes == twins[0]).argmax()],
                self.names["episode"][0],
                f"has {one!r}, and an earlier row has {other!r}. If they are one episode, spell "
                "them alike. If they are two, give them ids that differ by more.",
            )
        return episodes

    def _refuse_repeated_times(self, episodes: np.ndarray, time: np.ndarray) -> None:
        """Both are sorted. Rows may share a clock's time if the file has their episode in order."""
        continues = episodes[1:] == episodes[:-1]
        out_of_order = np.isin(episodes, episodes[1:][continues & (np.diff(self.order) < 0)])
        ties = continues & (time[1:] == time[:-1])
        # Joined logs that were then sorted count from 0 or 1, and no step of an episode has more
        # rows than the step before it. A clock's ties fall anywhere.
        starts = np.flatnonzero(np.append(True, ~ties))
        grows = np.diff(np.diff(starts, append=len(time))) > 0
        is_clock = (grows & continues[starts[1:] - 1]).any()
        is_counted = (time[(self.lengths.cumsum() - self.lengths)[episodes]] <= 1) & ~is_clock
        repeats = ties & (out_of_order | is_counted)[1:]
        if repeats.any():
            at = repeats.argmax()
            self._refuse(
                at + 1,
                self.names["time"][0],
                f"repeats the time of row {self.rows[self.order[at]]} in the same episode. If two "
                "logs were joined, give their episodes different ids. Otherwise name a column in "
                "--time that gives each step its place, or leave it out if the rows are in order.",
            )

    def _refuse_reused_ids(self, episodes: np.ndarray) -> None:
        """Joined logs show as blocks of rows whose ids run through the same series again."""
        starts = np.flatnonzero(np.diff(episodes, prepend=-1))
        blocks, sizes = episodes[starts], np.diff(starts, append=len(episodes))
        restarts = blocks[1:] == 0
        if restarts.any() and (restarts | (np.diff(blocks) == 1)).all() and np.median(sizes) > 1:
            raise self.source.bad(
                self.rows[starts[1:][restarts][0]],
                self.names["episode"][0],
                "begins the same ids again. If two logs were joined, give their episodes different "
                "ids. If the same episodes go on there, name a column in --time.",
            )

    def episodes(self, all_terminate: bool) -> tuple[Spec, file.Track]:
        """`all_terminate` holds unless a column says which ones do."""
        names, ends = self.names, self.lengths.cumsum() - 1
        with_finals = np.insert(self.order, ends + 1, self.order[ends])  # the last row again
        observation, *seen = self._stacked(names["observation"], with_finals, np.float64, np.int32)
        action, amounts, chosen = self._stacked(names["action"], self.order, np.float64, np.int64)
        if self.propensity is not None and amounts.size:
            raise UsageError(
                f"`{next(one.name for one in action if not one.values)}` is a continuous action, "
                "and has no probability. Leave out --propensity, or name it in --categories."
            )
        masks, mask = names["mask"], None
        if masks:
            action, chosen, masks = _with_mask(action, chosen, masks)
            mask = np.stack([self.flags[name] for name in masks], axis=1)[self.order]
            if not (legal := mask[np.arange(len(mask)), chosen[:, 0]]).all():
                at = legal.argmin()
                self._refuse(at, masks[chosen[at, 0]], "forbids the action that was taken there.")

        table = Table(observation, action, tuple(masks), _combinations(chosen))
        low, high = amounts.min(0), amounts.max(0)
        # The extremes decide whether the numbers need float64.
        extremes = [nested(*(pick(x, 0).tolist() for x in seen)) for pick in (np.min, np.max)]
        roles = Roles().with_examples(*extremes)
        spec = read_spec((None,), *spaces_of(table, low, high), "info" if masks else None, roles)
        obs = {p.name: seen[p.kind == "category"].astype(p.dtype, copy=False) for p in spec.parts}
        continuous = (amounts - (low + high) / 2) / np.where(high > low, (high - low) / 2, 1)
        reward = self.values[names["reward"][0]].take("")[1][self.order].astype(np.float32)
        terminated = self._terminated(ends, all_terminate)
        arrays = obs, mask, continuous.astype(np.float32), chosen, reward, terminated
        track = file.Track(None, *arrays, self.lengths, has_final=False, propensity=self.propensity)
        return dataclasses.replace(spec, table=table), track

    def _stacked(
        self, names: list[str], order: np.ndarray, *dtypes: type
    ) -> tuple[tuple[Column, ...], np.ndarray, np.ndarray]:
        """The columns, and their numbers and categories as two arrays of the rows in `order`."""
        most_choices = max(USUAL_CHOICES, len(self.names["mask"]))
        taken = [self.values.pop(name).take(name, most_choices) for name in names]
        columns, stacked = tuple(column for column, _ in taken), list[np.ndarray]()
        for is_category, dtype in enumerate(dtypes):
            own = [array for column, array in taken if bool(column.values) == is_category]
            stacked.append(np.empty((len(order), len(own)), dtype))
            for at, array in enumerate(own):
                stacked[-1][:, at] = array[order]
        return columns, stacked[0], stacked[1]

    def _terminated(self, ends: np.ndarray, otherwise: bool) -> np.ndarray:
        if not self.names["terminated"]:
            return np.full(len(ends), otherwise)
        (name,) = self.names["terminated"]
        flags = self.flags[name][self.order]
        if not (self.names["episode"] or flags.all()):
            problem = "says that an episode goes on. Name the column of its id in --episode."
            self._refuse(flags.argmin(), name, problem)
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


def _combinations(chosen: np.ndarray) -> tuple[tuple[int, ...], ...]:
    """Those of several discrete columns, unless all were logged or they are too many to list."""
    if chosen.shape[1] < 2:
        return ()
    names = list(map(str, range(chosen.shape[1])))
    found = pa.table(list(chosen.T), names).group_by(names).aggregate([])
    if len(found) > MOST_COMBINATIONS or len(found) == np.prod(chosen.max(0) + 1.0):
        return ()
    return tuple(sorted(zip(*found.to_pydict().values(), strict=True)))


def _ids(piece: Piece) -> Any:
    """As text. Ids that are missing or rounded would join the rows of different episodes."""
    text = piece.text()
    piece.refuse(compute.is_in(text, pa.array(NO_VALUE)), "Give the id of its episode.")
    if pa.types.is_floating(piece.values.type):
        is_rounded = np.abs(piece.values.cast(pa.float64()).to_numpy()) >= LARGEST_EXACT
    else:
        is_rounded = matches(text, r"^\d([.,]\d{1,5})?E\+[1-9]\d$")  # as a spreadsheet shows it
    piece.refuse(is_rounded, "That id may have lost its last digits. Export the ids as text.")
    return compute.utf8_normalize(text, "NFD")


def _propensities(piece: Piece) -> np.ndarray:
    numbers = piece.numbers()
    piece.refuse(
        ~file.is_probability(numbers),
        "Give the taken action's probability: above 0 and at most 1, as 0.25 for 25%.",
    )
    return numbers


def _times(piece: Piece) -> np.ndarray:
    """Numbers that sort as the times do. Whole ones stay exact, however large."""
    if piece.kind() == "number":
        try:
            return piece.values.cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid:
            return piece.numbers()
    text = compute.replace_substring(piece.text(), "/", "-")
    if (times := _iso_times(text)) is not None:
        return times
    # pyarrow does not say which value it could not read.
    at = bisect.bisect(range(len(text)), False, key=lambda n: _iso_times(text[: n + 1]) is None)
    problem = "Give numbers, or times such as 2026-03-31 14:05:00, all with a zone or all without."
    raise piece.bad(at, problem)


def _iso_times(text: Any) -> np.ndarray | None:
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return text.cast(pa.timestamp("ns", zone)).cast(pa.int64()).to_numpy()
    return None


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
    order = sorted(range(len(masks)), key=lambda at: sort_key(named.values[at]))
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
            return own_values(endings)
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
    if (propensity := track.propensity) is not None:
        lines.append(f"Propensities: from {propensity.min():.3g} to {propensity.max():.3g}.")
    lines.append(
        f"Returns: mean {returns.mean():.5g}, from {returns.min():.5g} to {returns.max():.5g}."
    )
    lines.append(f"{ended:,} episodes terminated, and {len(lengths) - ended:,} were cut.")
    if cut := len(lengths) - ended:
        lines.append(
            f"Nothing shows what followed their last rows, so values are learned from the other "
            f"{lengths.sum() - cut:,} steps."
        )
    return lines
