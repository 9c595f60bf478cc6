"""Reads an argument that was typed in YAML as its parameter's annotation says.

`no` is False for a bool and Norway for a str, and `1.10` is a number or a version.
"""

import ast
import dataclasses
import inspect
import os
import re
import sys
import typing
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from policies.errors import UsageError
from rollick.code import user_code
from rollick.config import credentials
from rollick.config.types import GROUPED, GROUPED_BY_POINT, as_whole

SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
LEADING_ZERO = re.compile(r"[-+]?0[\d_]+")
# But not `1.0e+16`, as which a float is stored.
SCIENTIFIC = re.compile(r"[^.]+[eE].+|.+[eE]\d+")
WITH_COMMAS = re.compile(r"[-+]?[\d.]+(,\s*[-+]?[\d.]+)+")
# What YAML reads as text, though it may be meant as another value.
LOOKS_LIKE_A_VALUE = re.compile(
    rf"None|[-+]?inf|\([-+.\d\s]+(,.*)?\)|{WITH_COMMAS.pattern}|{LEADING_ZERO.pattern}"
    rf"|{GROUPED.pattern}|\d+(\.\d+)?[kM]"
)


class Written:
    """A value in YAML, with the `text` that was typed and the `usual` reading of that.

    Text in quotes has what it would be `without_quotes`.
    """

    text: str
    usual: Any
    without_quotes: "Written | None" = None


class _Int(Written, int):
    pass


class _Float(Written, float):
    pass


class _Text(Written, str):
    pass


def written(text: str, usual: Any) -> Written:
    value: Written = (
        _Int(usual)
        if type(usual) is int
        else _Float(usual)
        if type(usual) is float
        else _Text(text)
    )
    value.text, value.usual = text, usual
    return value


def as_saved(given: Any, saved: Any) -> Any:
    """Where a run's file has what its checkpoint has, that value stands as it was trained with."""
    if isinstance(given, Written):
        return saved if repr(given.usual) == repr(saved) or given.text == saved else given
    if isinstance(given, dict) and isinstance(saved, Mapping):
        return {key: as_saved(item, saved.get(key)) for key, item in given.items()}
    if isinstance(given, list) and isinstance(saved, list) and len(given) == len(saved):
        return list(map(as_saved, given, saved))
    return given


class Hint(typing.NamedTuple):
    """What a parameter takes: the `options` of its annotation, or else what its `default` is."""

    options: tuple[Any, ...] = ()
    default: Any = None

    def takes(self, kind: type | tuple[type, ...]) -> bool:
        classes = [get_origin(one) or one for one in self.options]
        if not classes:
            return isinstance(self.default, kind) and self.default is not None
        return any(isinstance(one, type) and issubclass(one, kind) for one in classes)

    def of_item(self, key: Any) -> "Hint":
        """The hint for the item at an index of a list, or at a key of a dict or a dataclass."""
        for option in self.options:
            args, origin = get_args(option), get_origin(option)
            if origin is tuple and isinstance(key, int) and ... not in args and key < len(args):
                return Hint(_options(args[key]))
            if args:
                return Hint(
                    _options(args[-1] if len(args) == 2 and origin is not tuple else args[0])
                )
            if typing.is_typeddict(option):
                return Hint(_options(_evaluated(option.__annotations__.get(key), option)))
            if dataclasses.is_dataclass(option) or hasattr(option, "model_fields"):
                return hint_of(option, key)
        if isinstance(self.default, Mapping):
            return Hint(default=self.default.get(key))
        is_list = isinstance(self.default, list | tuple) and self.default
        return Hint(default=self.default[0] if is_list else None)


def hint_of(function: Any, name: Any) -> Hint:
    """A class that passes on its `**kwargs` has the parameters of its parents."""
    function = user_code.loaded(function.func if isinstance(function, partial) else function)
    for owner in function.__mro__ if isinstance(function, type) else [function]:
        with suppress(ValueError, TypeError, KeyError):  # no signature, or no such parameter
            parameter = inspect.signature(owner).parameters[name]
            default = None if parameter.default is parameter.empty else parameter.default
            return Hint(_options(_evaluated(parameter.annotation, owner)), default)
    return Hint()


def _evaluated(annotation: Any, owner: Any) -> Any:
    """One at a time, as another annotation may name what is imported only for type checkers."""
    module = sys.modules.get(getattr(owner, "__module__", ""))
    holder = SimpleNamespace(__annotations__={"value": annotation})
    with suppress(Exception):
        return typing.get_type_hints(holder, vars(typing) | vars(module or typing))["value"]
    return Any


def _options(annotation: Any) -> tuple[Any, ...]:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        return tuple(
            one for arg in args[: 1 if origin is Annotated else None] for one in _options(arg)
        )
    if origin is Literal:
        return tuple(map(type, args))
    return () if annotation in (Any, object, inspect.Parameter.empty) else (annotation,)


def read(value: Written, hint: Hint, key: str) -> Any:
    """The one value that `value` can mean for its parameter. If there are two, it is refused."""
    text, usual = value.text, value.usual
    takes_text, takes_bool = hint.takes((str, os.PathLike)), hint.takes(bool)
    takes_float = hint.takes(float)
    takes_int = int in hint.options if hint.options else type(hint.default) is int
    if value.without_quotes is not None:
        is_no_text = hint.options and not takes_text and (takes_bool or takes_int or takes_float)
        return read(value.without_quotes, hint, key) if is_no_text else text
    if text == "None":
        return text if takes_text and hint.options and NoneType not in hint.options else None
    if type(usual) is bool:
        if takes_text or takes_bool or takes_int:
            return usual if takes_bool or not takes_text else text
        raise _ambiguous(key, text, str(usual).lower())
    # A default such as "auto" does not say that a number would be text, as "1.0" does.
    is_plain_number = type(usual) in (int, float) and not LEADING_ZERO.fullmatch(text)
    maybe_number = not hint.options and is_plain_number and not str(hint.default)[:1].isdigit()
    if takes_text and not (takes_int or takes_float or maybe_number or hint.takes(tuple)):
        return text
    if LEADING_ZERO.fullmatch(text):
        if takes_text or not (takes_int or takes_float):
            raise _ambiguous(key, text, str(int(text.replace("_", ""))))
        return int(text.replace("_", ""))
    if type(usual) is float and takes_int and not takes_float and SCIENTIFIC.fullmatch(text):
        return int(usual) if usual.is_integer() else usual
    if int in hint.options and not takes_float and GROUPED_BY_POINT.fullmatch(text):
        raise _ambiguous(key, text, f"{text.replace('.', '')} or {usual}")
    if type(usual) is not str:
        return usual
    if text.lstrip("+-") == "inf":
        return float(text)
    if text.startswith("("):
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(text)
    if takes_int and not takes_float:
        return as_whole(key, text)
    if WITH_COMMAS.fullmatch(text) and not takes_text:
        raise _ambiguous(key, text, "a number as 9.81 or 1000, or a list as [9, 81]")
    return as_whole(key, text) if takes_float and not takes_text else text


def _ambiguous(key: str, text: str, other: str) -> UsageError:
    return UsageError(
        f"`{key}` is {text}, which can be read in two ways, and its parameter's annotation does "
        f"not say which. Write {other}, or for text '{text}' in quotes."
    )


def from_env(variable: Any, hint: Hint, key: str) -> Any:
    """An environment variable is text, unless its parameter takes only a number."""
    if hint.takes((str, os.PathLike)):
        return credentials.read_variable(variable)
    if hint.takes(bool):
        raise UsageError(f"`{key}` takes a bool, and `$env` gives text or a number. Write it out.")
    kind = float if hint.takes(float) else int if hint.takes(int) else str
    return credentials.read_variable(variable, kind)
