"""Turns the first Ctrl-C or SIGTERM into a request to save, and the second into an exit."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = 130


@contextmanager
def catch_interrupts() -> Iterator[threading.Event]:
    """Enter after `ray.init`, which sets a SIGTERM handler of its own."""
    asked = threading.Event()

    def handle(*_: object) -> None:
        if asked.is_set():
            os._exit(INTERRUPTED)  # Ray's processes end with their parent
        asked.set()
        os.write(2, b"\nSaving. Press Ctrl-C again to leave at once.\n")

    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
