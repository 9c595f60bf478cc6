"""The keyword arguments of users' callables: as they are passed, stored and shown."""

import inspect
import reprlib
from collections.abc import Mapping
from typing import Any

from rollick import user_code, values
from rollick.setting_types import Scientific

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120
_SHORT.maxdict = 12


def parameters(function: Any) -> Mapping[str, inspect.Parameter] | None:
    """None for a callable that does not tell, such as one written in C."""
    try:
        return inspect.signature(user_code.loaded(function)).parameters
    except (ValueError, TypeError):
        return None


def to_pass(
    key: str, given: Mapping[str, Any], function: Any, find: values.Find = user_code.named
) -> dict[str, Any]:
    """Stored forms become values, and `1e3` an int where `function` takes one."""
    passed = {}
    for name, value in given.items():
        if type(value) is Scientific and value.is_integer() and _takes_int(function, name):
            value = int(value)
        passed[name] = values.decode(value, f"{key}.{name}" if key != "wrappers" else key, find)
    return passed


def _takes_int(function: Any, name: str) -> bool:
    if (parameter := (parameters(function) or {}).get(name)) is None:
        return False
    if parameter.annotation is parameter.empty:
        return type(parameter.default) is int
    return parameter.annotation in (int, int | None, "int", "int | None", "Optional[int]")


def to_store(passed: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values.encode(value) for name, value in passed.items()}


def shown(value: Any) -> str:
    """A short form for the log, on one line."""
    return _SHORT.repr(value).replace("\n", "")


def listed(passed: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={shown(value)}" for name, value in passed.items())
