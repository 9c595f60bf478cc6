"""Turns the first Ctrl-C, SIGTERM or SIGHUP into a request to save, and the next into an exit."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

INTERRUPTED = 130
# `timeout` sends its signal to the process, and at once again to the whole group.
SAME_REQUEST_S = 0.1


class Interrupts:
    """`cause` names the first signal, and is empty until there is one."""

    def __init__(self) -> None:
        self.cause = ""
        self._asked_at = 0.0
        self._abandoning = False

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Handles the signals. Enter it after `ray.init`, which installs a SIGTERM handler."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        # `nohup` ignores SIGHUP, and a program may have its own use for it.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def abandoning(self) -> Iterator[None]:
        """Marks work that is not worth waiting for: a signal raises KeyboardInterrupt in it."""
        self._abandoning = True
        try:
            if self.cause:
                raise KeyboardInterrupt
            yield
        finally:
            self._abandoning = False

    def _handle(self, number: int, _: object) -> None:
        name = signal.Signals(number).name
        if self.cause:
            # A terminal that closes sends SIGHUP, and so does its shell.
            if name != "SIGHUP" and time.monotonic() - self._asked_at > SAME_REQUEST_S:
                os._exit(INTERRUPTED)  # Ray's processes end with their parent
            return
        self.cause, self._asked_at = "Ctrl-C" if name == "SIGINT" else name, time.monotonic()
        with suppress(OSError):  # nobody may be reading any more
            os.write(2, b"\nSaving. Press Ctrl-C again to leave at once.\n")
        if self._abandoning:
            raise KeyboardInterrupt
