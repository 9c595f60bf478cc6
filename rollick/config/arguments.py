"""The keyword arguments of users' callables: as they are passed, stored and shown."""

import inspect
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from policies.errors import UsageError
from rollick.code import user_code
from rollick.config import credentials, scalars, values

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
    """Decodes arguments as they were typed or stored, by the annotations of `function`."""
    passed, find = {}, find or partial(_named_beside, function)
    for name, value in given.items():
        where = key if key in ("wrappers", "losses") else f"{key}.{name}"
        passed[name] = values.decode(value, where, find, scalars.hint_of(function, name))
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
        module = user_code.module_at(here)
        if user_code.defines(module, name, lambda home: home == module.__name__):
            with suppress(UsageError):
                return user_code.named(f"{here}:{name}")
    return user_code.named(reference)


def module_stem(place: str) -> str:
    """`sim` for both `path/to/sim.py` and `package.sim`."""
    return Path(place).stem if place.endswith(".py") else place.rpartition(".")[2]


def to_store(passed: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values.encode(value) for name, value in passed.items()}


def shown(value: Any, name: str = "") -> str:
    """A short form for the log, on one line. It is `***` if the argument holds a secret."""
    if any(credentials.literals(value, name)):
        return "***"
    return _SHORT.repr(value).replace("\n", "")


def listed(passed: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={shown(value, name)}" for name, value in passed.items())
