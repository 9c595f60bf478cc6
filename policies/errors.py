"""The two errors that Rollick raises on purpose. Every package can import them from here."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake in the call, the settings or a file. The message names the cause and the fix."""


class RunError(RuntimeError):
    """A run that began and could not go on."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that looks most like `word`."""
    by_lower = {choice.lower(): choice for choice in choices}
    return by_lower[difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0)[0]]
