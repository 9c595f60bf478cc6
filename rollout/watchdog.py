"""Ends a worker's process when an environment hangs, after printing where."""

import faulthandler
import threading
from collections.abc import Iterator
from contextlib import contextmanager

LOOKS_PER_TIMEOUT = 8
# Making an environment may import or launch a whole simulator.
LEAST_FOR_MAKING_S = 300.0
STANDARD_ERROR = 2


class Watchdog:
    """Adapters add to `beats` before each call of an environment. None turns the watch off.

    The timer is faulthandler's, which also fires when the hung code holds the GIL. A thread puts
    it off for as long as there are beats, or nothing to watch.
    """

    def __init__(self, timeout_s: float | None = None) -> None:
        self.beats = 0
        self._watched = self._making = False
        self._closed = threading.Event()
        if timeout_s:
            threading.Thread(target=self._keep_watch, args=[timeout_s], daemon=True).start()

    @contextmanager
    def watching(self, making: bool = False) -> Iterator[None]:
        before = self._watched, self._making
        self._watched, self._making, self.beats = True, making, self.beats + 1
        try:
            yield
        finally:
            (self._watched, self._making), self.beats = before, self.beats + 1

    def _keep_watch(self, timeout_s: float) -> None:
        seen, pause = -1, min(timeout_s / LOOKS_PER_TIMEOUT, 1.0)
        while not self._closed.wait(pause):
            if self.beats != seen or not self._watched:
                seen = self.beats
                limit = max(timeout_s, LEAST_FOR_MAKING_S * self._making) + 2 * pause
                faulthandler.dump_traceback_later(limit, exit=True, file=STANDARD_ERROR)
        faulthandler.cancel_dump_traceback_later()

    def close(self) -> None:
        self._closed.set()
