"""Lets a process outlive the reader of its output, such as `head` or a terminal that closes."""

import errno
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO, cast

closed = threading.Event()


class _Guarded:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, call: Callable[..., object], *args: str) -> None:
        try:
            call(*args)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            closed.set()


def guarded(stream: TextIO) -> TextIO:
    """`stream`, but once its reader is gone it drops what is written, and sets `closed`."""
    return stream and cast(TextIO, _Guarded(stream))  # a process may be started without one


def guard_standard_streams() -> None:
    """Guards all output of the `rollick` command, including what the user's code prints."""
    sys.stdout, sys.stderr = guarded(sys.stdout), guarded(sys.stderr)
