"""Keeps secrets out of run folders, trackers and logs.

`{$env: NAME}` stands for an environment variable. Literal text that is plainly a secret is refused.
"""

import argparse
import dataclasses
import logging
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from policies.errors import UsageError

# In any case, and with `-` or nothing for `_`.
NAMES = (
    r"(?:[\w-]*[_-])?(?:api[_-]?key|password)|secret|client[_-]?secret"
    r"|(?:(?:access|api|auth|hf)[_-]?)?token"
)
# The password of a URL, and a secret among the fields of its query or of a connection string.
IN_URL = re.compile(
    r"(?i)(\w://[^/\s:]*:)([^/\s]+)(?=@)"
    rf"|(\w://\S*?[?&;](?:{NAMES})=|\w=[^\s;,]+[; ]+(?:password|pwd)=)([^&;\s'\"]+)"
)
# A shorter value would be found in ordinary words and numbers.
SHORTEST_HIDDEN = 6
DEEPEST = 100

# What to write in a message in place of each secret that this process has met.
_met: dict[str, str] = {}


class FromEnv:
    """The value of an environment variable. It is shown, stored and pickled as the variable."""

    variable: str

    def __repr__(self) -> str:
        return f"{{$env: {self.variable}}}"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return read_variable, (self.variable, type(self).__bases__[1])


class _Text(FromEnv, str):
    pass


class _Int(FromEnv, int):
    __str__ = int.__repr__


class _Float(FromEnv, float):
    __str__ = float.__repr__


def read_variable(variable: Any, kind: type = str) -> Any:
    if not isinstance(variable, str) or not re.fullmatch(r"[A-Za-z_]\w*", variable):
        raise UsageError("`$env` takes the name of an environment variable, as {$env: API_KEY}.")
    if (text := os.environ.get(variable)) is None:
        raise UsageError(
            f"The environment variable {variable}, which {{$env: {variable}}} reads, is not set. "
            "Set it, and on a cluster do so on every node before Ray starts."
        )
    try:
        value = {str: _Text, int: _Int, float: _Float}[kind](text)
    except ValueError:
        raise UsageError(
            f"The variable {variable} should hold {kind.__name__}. Set it so."
        ) from None
    value.variable = variable
    if kind is str:
        _hide(text, repr(value))
    return value


def _hide(secret: str, shown: str) -> None:
    if len(secret) >= SHORTEST_HIDDEN:
        _met[secret] = shown
        logging.getLogger("rollick").addFilter(_hide_in_record)


def _hide_in_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = hidden(record.getMessage()), ()
    return True


def hidden(message: str) -> str:
    """Without secrets, which a simulator's own error may quote."""
    for secret in sorted(_met, key=len, reverse=True):
        message = message.replace(secret, _met[secret])
    return IN_URL.sub(lambda found: f"{found[1] or found[3]}***", message)


def literals(value: Any, key: str = "", within: tuple[int, ...] = ()) -> Iterator[tuple[str, str]]:
    """Each secret in live or stored settings, as its dotted key and its text."""
    if isinstance(value, str | bytes) and not isinstance(value, FromEnv):
        text = value if isinstance(value, str) else value.decode(errors="replace")
        if text and re.fullmatch(NAMES, key.rpartition(".")[2], re.IGNORECASE):
            yield key, text
        elif "://" in text or re.search(r"(?i)(password|pwd)=", text):
            yield from ((key, found[2] or found[4]) for found in IN_URL.finditer(text))
    elif id(value) not in within and len(within) < DEEPEST:
        for name, item in _contents(value):
            if not isinstance(item, int | float):
                yield from literals(item, f"{key}.{name}".strip("."), (*within, id(value)))


def numbers_read(args: Any, depth: int = 0) -> Iterator[float]:
    """The values of the variables in live `args` that are numbers. Text may be a secret."""
    if isinstance(args, _Int | _Float):
        yield float(args)
    elif depth < DEEPEST:
        for _, item in _contents(args):
            yield from numbers_read(item, depth + 1)


def _contents(value: Any) -> Iterator[tuple[str, Any]]:
    """What a value holds, each with what it adds to the key."""
    if isinstance(value, partial):
        yield from (("", value.args), ("", value.keywords))
    elif isinstance(value, Mapping):
        for name, item in value.items():
            if name in ("$dict", "$ordereddict") and isinstance(item, list):
                pairs = (one for one in item if isinstance(one, list) and len(one) == 2)
                yield from ((str(inner), held) for inner, held in pairs)
            elif name not in ("$env", "$missing", "$name", "$class", "$state"):
                yield (
                    (name if isinstance(name, str) and not re.search(r"^\$|:", name) else ""),
                    item,
                )
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        yield from value._asdict().items()
    elif isinstance(value, list | tuple | set | frozenset):
        yield from (("", item) for item in value)
    elif isinstance(value, SimpleNamespace | argparse.Namespace | BaseModel):
        yield from vars(value).items()
    elif dataclasses.is_dataclass(type(value)):
        yield from ((one.name, getattr(value, one.name, None)) for one in dataclasses.fields(value))


def refuse_literals(settings: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> None:
    """Call before `settings` are stored. The secrets that a run has `stored` already may stay."""
    old = {text for _, text in literals(stored or {})}
    for key, text in literals(settings):
        if text in old:
            continue
        _hide(text, "***")
        fix = (
            f"Put the whole value in an environment variable, and write `{key}: {{$env: NAME}}`"
            if re.search(r"args\b|wrappers|losses|call_envs", key)
            else "Leave it out of the URL: a store or a cluster reads its own environment variables"
        )
        raise UsageError(
            f"`{key}` holds a secret, which would be stored with the run and sent to trackers. "
            f"{fix}."
        )
