"""Turns the values of users' arguments into plain data, and back. No pickle is involved.

Numbers, text, lists and dicts are stored as they are. Any other value becomes a dict with a tag,
such as `{"$tuple": [3, 0]}`, which YAML and msgpack both hold. A value that has no such form
becomes `{"$missing": its type}`, and must be given again.
"""

import argparse
import base64
import copy
import dataclasses
import datetime
import enum
import io
import operator
import os
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
from pydantic import BaseModel

from policies.errors import UsageError
from rollick.code import user_code
from rollick.config import scalars
from rollick.config.credentials import FromEnv
from rollick.config.scalars import Hint, Written
from rollout.envs.draws import Integers, LogUniform, OneOf, Uniform

MISSING, FROM_ENV = "$missing", "$env"
DEEPEST = 30
LARGEST_ARRAY_BYTES = 2**25
LARGEST_READABLE_ARRAY = 100

Find = Callable[[str], Any]


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _pairs(mapping: dict[Any, Any]) -> list[list[Any]]:
    return [list(pair) for pair in mapping.items()]


def _ends(draw: Uniform) -> list[float]:
    return [draw.low, draw.high]


def _two(ends: Any) -> list[Any]:
    if type(ends) is not list or len(ends) != 2:
        raise ValueError("a range is two numbers, as [lowest, highest]")
    return ends


def _npy(array: np.ndarray) -> str:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return _base64(file.getvalue())


# For each type: its tag, a function to a simpler value, and the inverse function.
FORMS: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    tuple: ("$tuple", list, tuple),
    set: ("$set", lambda x: sorted(x, key=repr), set),
    frozenset: ("$frozenset", lambda x: sorted(x, key=repr), frozenset),
    dict: ("$dict", _pairs, dict),
    OrderedDict: ("$ordereddict", _pairs, OrderedDict),
    Counter: ("$counter", dict, Counter),
    defaultdict: (
        "$defaultdict",
        lambda x: [x.default_factory, dict(x)],
        lambda x: defaultdict(*x),
    ),
    deque: ("$deque", lambda x: [list(x), x.maxlen], lambda x: deque(*x)),
    range: ("$range", lambda x: [x.start, x.stop, x.step], lambda x: range(*x)),
    slice: ("$slice", lambda x: [x.start, x.stop, x.step], lambda x: slice(*x)),
    int: ("$int", hex, lambda x: int(x, 16)),
    complex: ("$complex", lambda x: [x.real, x.imag], lambda x: complex(*x)),
    Decimal: ("$decimal", str, Decimal),
    Fraction: ("$fraction", str, Fraction),
    str: (
        "$str",
        lambda x: x.encode(errors="surrogatepass"),
        lambda x: x.decode(errors="surrogatepass"),
    ),
    bytes: ("$bytes", _base64, base64.b64decode),
    bytearray: ("$bytearray", _base64, lambda x: bytearray(base64.b64decode(x))),
    type(Path()): ("$path", os.fspath, Path),
    PurePosixPath: ("$posixpath", os.fspath, PurePosixPath),
    PureWindowsPath: ("$windowspath", os.fspath, PureWindowsPath),
    datetime.date: ("$date", str, datetime.date.fromisoformat),
    datetime.time: ("$time", str, datetime.time.fromisoformat),
    datetime.datetime: ("$datetime", str, datetime.datetime.fromisoformat),
    datetime.timedelta: (
        "$timedelta",
        lambda x: [x.days, x.seconds, x.microseconds],
        lambda x: datetime.timedelta(*x),
    ),
    Uniform: ("$uniform", _ends, lambda x: Uniform(*_two(x))),
    LogUniform: ("$loguniform", _ends, lambda x: LogUniform(*_two(x))),
    Integers: ("$integers", _ends, lambda x: Integers(*_two(x))),
    OneOf: ("$choice", lambda x: x.values, OneOf),
    np.ndarray: ("$npy", _npy, lambda x: np.load(io.BytesIO(base64.b64decode(x)))),
}
BUILDERS = {tag: build for tag, _, build in FORMS.values()}
NAMING_TAGS = "$name", "$class", "$state"
TAGS = {*BUILDERS, *NAMING_TAGS, MISSING, FROM_ENV, "$array", "$numpy", "$dtype"}
NO_HINT = Hint()
# The tags whose content has a type of its own, whatever the parameter takes.
CONTENT_HINTS = {
    **dict.fromkeys(("$path", "$posixpath", "$windowspath", "$bytes", "$bytearray"), Hint((str,))),
    **dict.fromkeys(("$date", "$time", "$datetime", "$decimal", "$fraction", "$int"), Hint((str,))),
    **dict.fromkeys(("$uniform", "$loguniform", "$integers", "$array", "$numpy"), NO_HINT),
    **dict.fromkeys(("$dict", "$ordereddict", "$defaultdict", "$deque"), NO_HINT),
}


def encode(value: Any, within: tuple[int, ...] = ()) -> Any:
    """The plain form of `value`. `within` has the ids of the values that contain it."""
    kind = type(value)
    if isinstance(value, FromEnv):
        return {FROM_ENV: value.variable}
    if isinstance(value, Written):
        return encode(value.usual)
    if _is_plain_scalar(value):
        return value
    if id(value) in within or len(within) > DEEPEST:
        return {MISSING: f"{kind.__name__} that contains itself, or nests too deep"}
    within = (*within, id(value))
    if kind is list:
        return [encode(item, within) for item in value]
    if kind is dict and all(map(_is_plain_key, value)):
        return {key: encode(item, within) for key, item in value.items()}
    form = _tagged(value) or {MISSING: kind.__name__}
    return {key: encode(item, within) for key, item in form.items()}


def _is_plain_scalar(value: Any) -> bool:
    if type(value) is int:
        return -(2**63) <= value < 2**63
    if type(value) is str:  # a file name may hold surrogates, which UTF-8 cannot
        return value.isascii() or value.encode(errors="ignore").decode() == value
    return value is None or type(value) in (bool, float)


def _is_plain_key(key: Any) -> bool:
    return type(key) in (str, int) and _is_plain_scalar(key) and key not in TAGS


def _tagged(value: Any) -> dict[str, Any] | None:
    """One level of the plain form, or None if `value` has none."""
    kind = type(value)
    if isinstance(value, np.dtype):
        return {"$dtype": np.zeros(0, value)}
    if kind is np.ndarray or isinstance(value, np.generic):
        return _tagged_numpy(value)
    if kind in FORMS:
        tag, simplify, _ = FORMS[kind]
        zone = getattr(value, "tzinfo", None)  # text keeps an offset, but not a zone's rules
        return {tag: simplify(value)} if isinstance(zone, datetime.timezone | None) else None
    if reference := user_code.name_of(value):
        return {"$name": reference}
    if not _is_record(kind) or not (reference := user_code.name_of(kind)):
        return None
    if isinstance(value, enum.Enum):
        if value.name in kind.__members__:
            return {"$name": f"{reference}.{value.name}"}
        return {"$class": reference, "value": value.value}
    state = _attributes(value)
    given = state
    if dataclasses.is_dataclass(kind):
        given = {f.name: state.get(f.name) for f in dataclasses.fields(kind) if f.init}
    with suppress(Exception):  # a constructor may want other arguments, or change these
        if _same(_attributes(kind(**_copied(given))), state):
            return {"$class": reference, **given}
    return {"$state": reference, **state} if dataclasses.is_dataclass(kind) else None


def _tagged_numpy(value: Any) -> dict[str, Any] | None:
    dtype, is_array = value.dtype, isinstance(value, np.ndarray)
    if dtype.hasobject or value.nbytes > LARGEST_ARRAY_BYTES:
        return None
    ordinary = dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative
    if ordinary and 0 < value.size <= LARGEST_READABLE_ARRAY:
        return {"$array" if is_array else "$numpy": value.tolist(), "dtype": dtype.name}
    return {"$npy": _npy(value)} if is_array else {"$numpy": np.asarray(value)}


def _is_record(kind: Any) -> bool:
    """Whether the class only holds named values. No other class is called when a run opens."""
    return isinstance(kind, type) and (
        dataclasses.is_dataclass(kind)
        or issubclass(kind, enum.Enum | SimpleNamespace | argparse.Namespace | BaseModel)
        or (issubclass(kind, tuple) and hasattr(kind, "_asdict"))
    )


def _attributes(record: Any) -> dict[str, Any]:
    if isinstance(record, tuple):
        return dict(record._asdict())  # type: ignore[attr-defined]
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    declared = {f.name: getattr(record, f.name) for f in fields if hasattr(record, f.name)}
    return declared | getattr(record, "__dict__", {})


def _copied(fields: dict[str, Any]) -> dict[str, Any]:
    """A trial of a constructor must not change the user's own lists, dicts and arrays."""
    mutable = list, dict, set, np.ndarray
    return {key: copy.copy(x) if isinstance(x, mutable) else x for key, x in fields.items()}


def _same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one.keys() == other.keys() and all(
        one[key] is other[key] or repr(encode(one[key])) == repr(encode(other[key])) for key in one
    )


def decode(
    plain: Any,
    key: str,
    find: Find = user_code.named,
    hint: Hint = NO_HINT,
    within: tuple[int, ...] = (),
) -> Any:
    """The value that `plain` stands for. One with no tag in it is returned itself, not a copy.

    `key` is its setting, for messages, and `find` turns a stored name into a class or function.
    `hint` says what its parameter takes, and `within` has the ids of the values that contain it.
    """
    if isinstance(plain, Written):
        return scalars.read(plain, hint, key)
    if type(plain) not in (list, dict) or id(plain) in within:
        return plain
    within = (*within, id(plain))

    def part(item: Any, name: Any, key: str, hint: Hint) -> Any:
        if type(item) in (list, dict) or isinstance(item, Written):
            return decode(item, key, find, hint.of_item(name), within)
        return item

    if type(plain) is list:
        items = [part(item, index, key, hint) for index, item in enumerate(plain)]
        return plain if all(map(operator.is_, items, plain)) else items
    tag = next((name for name in plain if name in TAGS), None)
    if tag is None:
        parts = {name: part(item, name, f"{key}.{name}", hint) for name, item in plain.items()}
        return plain if all(map(operator.is_, parts.values(), plain.values())) else parts
    if tag == MISSING:
        raise UsageError(f"The run could not store `{key}` ({plain[tag]}). {give_again(key)}")
    if tag == FROM_ENV and len(plain) == 1:
        return scalars.from_env(plain[tag], hint, key)
    if tag == "$choice" and type(plain[tag]) is list:
        content: Any = [decode(item, key, find, hint, within) for item in plain[tag]]
    else:
        content = decode(plain[tag], key, find, CONTENT_HINTS.get(tag, hint), within)
    with _restoring(key):
        content = find(content) if tag in NAMING_TAGS else content
    hint = Hint((content,)) if tag in NAMING_TAGS else NO_HINT
    others = {
        name: part(x, name, f"{key}.{name}", hint) for name, x in plain.items() if name != tag
    }
    with _restoring(key):
        value = _build(tag, content, others)
    if _variables(plain) and not _variables(plain) <= _variables(encode(value)):
        raise UsageError(
            f"`{key}` has `$env` inside a `{tag}`, which would store the variable's value. Give it "
            "as an argument of its own, or in a dict, a list or a dataclass."
        )
    return value


def _variables(plain: Any) -> set[str]:
    return {content for _, tag, content in tags_in(plain) if tag == FROM_ENV}


@contextmanager
def _restoring(key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UsageError(
            f"`{key}` cannot be restored: {str(error).rstrip('.')}. {give_again(key)}"
        ) from None


def give_again(key: str) -> str:
    return f"Give it again: settings={{{key!r}: ...}} in Python, or --set {key}=VALUE."


def _build(tag: str, content: Any, others: dict[str, Any]) -> Any:
    if tag in ("$array", "$numpy"):
        array = np.array(content, **others)
        return array if tag == "$array" else array[()]
    if tag in ("$class", "$state"):
        if not _is_record(kind := content):
            raise TypeError(
                f"{user_code.name_of(kind) or kind} is not a dataclass, a named tuple or an enum"
            )
        if tag == "$class":
            return kind(**others)
        record = object.__new__(kind)
        for name, item in others.items():
            object.__setattr__(record, name, item)
        return record
    if others:
        raise TypeError(f"a {tag[1:]} is given whole, and has no key {next(iter(others))!r}")
    if tag == "$dtype":
        return content.dtype
    return content if tag == "$name" else BUILDERS[tag](content)


def tags_in(plain: Any, key: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each tag in a plain form, as the setting that holds it, the tag and its content."""
    if isinstance(plain, list):
        for item in plain:
            yield from tags_in(item, key)
    elif isinstance(plain, dict):
        for name, item in plain.items():
            if name in TAGS:
                yield key, name, item
            yield from tags_in(item, key if name in TAGS else f"{key}.{name}".removeprefix("."))
