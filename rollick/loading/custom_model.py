"""Finds the modules that the `model` settings name."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from policies.config import BUILT_IN_MEMORIES, NAMED_MODULES, CustomModules
from policies.errors import UsageError
from rollick.code import stored_code, user_code
from rollick.code.stored_code import StoredClass
from rollick.config import arguments, values

log = logging.getLogger("rollick")


class CustomModel(NamedTuple):
    """The custom modules' constructors, their settings as stored, and their source code."""

    makers: CustomModules
    stored: dict[str, Any]
    code: dict[str, Any]


def find_custom(model: Mapping[str, Any]) -> CustomModel:
    makers, stored, code = {}, dict[str, Any](), {}
    for name in NAMED_MODULES:
        key, given = f"model.{name}", model.get(name)
        if not given or given in BUILT_IN_MEMORIES:
            stored[f"{key}_args"] = {}
            continue
        reference, make = _find(key, given)
        function, find = make, None
        if isinstance(make, StoredClass):
            function, find = make.code.named(reference), make.code.named
        args = arguments.to_pass(f"{key}_args", model.get(f"{name}_args", {}), function, find)
        plain = arguments.to_store(args)
        places = _places(reference, f"{key}_args", plain)
        if isinstance(make, StoredClass):
            # The values may be of stored classes, which other processes must import themselves.
            makers[name], source = partial(_make_stored, make, key, plain), make.code
        else:
            makers[name], source = partial(make, **args), stored_code.collect(places)
        stored |= {key: reference, f"{key}_args": plain}
        if source.modules:
            code[name] = vars(source)
    return CustomModel(CustomModules(**makers), stored, code)


def _find(key: str, given: Any) -> tuple[str, Callable[..., Any]]:
    if isinstance(given, StoredClass):
        if changed := given.code.changed_files():
            log.warning(
                "%s has changed since the run was trained, so the run's own copy is used. To take "
                "the new code, give `%s` in the call.",
                changed[0],
                key,
            )
        if not given.code.is_current():
            return given.reference, given
        given = given.reference
    reference, make = user_code.find(key, given)
    if reference is None:
        raise UsageError(
            f"`{key}` must be a class at the top of a file other than the running script, "
            "or the saved policy could not be loaded. Move it to one."
        )
    return reference, make


def _places(reference: str, key: str, plain: dict[str, Any]) -> list[str]:
    """The files and modules that a module and its arguments come from."""
    references = [reference]
    for where, tag, content in values.tags_in(plain, key):
        names_code = tag in values.NAMING_TAGS
        if tag == values.MISSING or (names_code and content.startswith("__main__:")):
            raise UsageError(
                f"`{where}` ({content}) cannot be stored, so the saved policy could not be loaded. "
                "Give plain data, or something defined at the top of a file other than the "
                "running script."
            )
        if names_code:
            references.append(content)
    return [one.rpartition(":")[0] for one in references]


def _make_stored(make: StoredClass, key: str, plain: dict[str, Any], *given: Any) -> Any:
    return make(*given, **arguments.to_pass(f"{key}_args", plain, None, make.code.named))
