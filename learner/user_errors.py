"""Turns a mistake in the user's algorithm or loss into one message that names their file."""

import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from policies.errors import RunError, UsageError


@contextmanager
def naming_files(files: Collection[str]) -> Iterator[None]:
    """With no `files`, the code is all ours, and an exception passes as it is."""
    try:
        yield
    except Exception as error:
        if not files or isinstance(error, UsageError | RunError):
            raise
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
        where = " or ".join(sorted(files))
        if frames:
            where = f"{frames[-1].filename}, line {frames[-1].lineno}, in {frames[-1].name}"
        raise UsageError(f"{where}: {type(error).__name__}: {error}") from error
