"""Reaches Ray's private names, which any release of Ray may move."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from policies.errors import UsageError


def moved(name: str) -> UsageError:
    return UsageError(
        f"Ray {ray.__version__} has no {name}, which Rollick needs. Install the Ray that Rollick "
        "requires (`pip check` names it), or set `workers` to 0."
    )


def find(name: str) -> Any:
    """Imports what the dotted `name` stands for."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise moved(name) from None


@contextmanager
def replaced(name: str, replacement: Any) -> Iterator[None]:
    """The name must exist, because setting one that Ray no longer reads would have no effect."""
    original = find(name)
    owner, _, attribute = name.rpartition(".")
    setattr(find(owner), attribute, replacement)
    try:
        yield
    finally:
        setattr(find(owner), attribute, original)
