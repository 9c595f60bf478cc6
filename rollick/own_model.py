"""Finds the modules that the `model` settings name."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from policies.design import Own
from policies.errors import UsageError
from rollick import user_code


def find_own(model: Mapping[str, Any]) -> tuple[Own, dict[str, str]]:
    """What makes each module, and how the stored settings name it."""
    makers, stored = {}, {}
    for name in Own._fields:
        if given := model.get(name):
            key = f"model.{name}"
            reference, make = user_code.find(key, given)
            if reference is None:
                raise UsageError(
                    f"`{key}` must be a class at the top of a file other than the running script, "
                    "or the saved policy could not be loaded. Move it to one."
                )
            makers[name], stored[key] = partial(make, **model[f"{name}_args"]), reference
    return Own(**makers), stored
