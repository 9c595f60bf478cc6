"""The keyword arguments of users' callables: as they are passed, stored and shown."""

import inspect
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from policies.errors import UsageError
from rollick.config import values
from rollick.config.types import Scientific
from rollick.loading import user_code

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120
_SHORT.maxdict = 12


def parameters(function: Any) -> Mapping[str, inspect.Parameter] | None:
    """The callable's parameters, or None if it has no signature, as some written in C."""
    try:
        return inspect.signature(user_code.loaded(function)).parameters
    except (ValueError, TypeError):
        return None


def to_pass(
    key: str, given: Mapping[str, Any], function: Any, find: values.Find | None = None
) -> dict[str, Any]:
    """Decodes stored arguments. `1e3` becomes an int where `function` takes an int."""
    passed, find = {}, find or partial(_named_beside, function)
    for name, value in given.items():
        if type(value) is Scientific and value.is_integer() and _takes_int(function, name):
            value = int(value)
        passed[name] = values.decode(value, f"{key}.{name}" if key != "wrappers" else key, find)
    return passed


def _named_beside(function: Any, reference: str) -> Any:
    """A class from the function's own file is taken from that file as it is loaded now.

    The file may have moved, or be named in another way. A second import of it would make a second
    class, whose enum members equal none of the first's.
    """
    function = user_code.loaded(function.func if isinstance(function, partial) else function)
    here = (user_code.name_of(function) or "").rpartition(":")[0]
    place, _, name = reference.rpartition(":")
    if here and (place == "__main__" or module_stem(place) == module_stem(here)):
        with suppress(UsageError):
            return user_code.named(f"{here}:{name}")
    return user_code.named(reference)


def module_stem(place: str) -> str:
    """`sim` for both `path/to/sim.py` and `package.sim`."""
    return Path(place).stem if place.endswith(".py") else place.rpartition(".")[2]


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
