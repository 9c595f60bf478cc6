"""Notices an environment that hangs, and says where."""

import faulthandler
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from policies.errors import RunError

LOOKS_PER_TIMEOUT = 8
# Making an environment may import or launch a whole simulator.
LEAST_FOR_MAKING_S = 300.0
# How long a hung call gets to answer the signal, before the process is ended after all.
GRACE_S = 10.0
STANDARD_ERROR = 2


class _Hung(BaseException):
    """It passes through an environment's own `except Exception`."""


class Watchdog:
    """Adapters add to `beats` before each call of an environment. None turns the watch off.

    A hang ends the process. The timer is faulthandler's, which also fires when the hung code holds
    the GIL. A thread puts it off for as long as there are beats, or nothing to watch.

    In the user's own process, `interrupts` first tries a signal, and `watching` raises RunError.
    """

    def __init__(self, timeout_s: float | None = None, interrupts: bool = False) -> None:
        self.beats, self._timeout_s = 0, timeout_s
        self._interrupts = bool(timeout_s and interrupts)
        self._watched = self._making = self._handling = self._sent = False
        # Windows has no SIGALRM, and there only SIGINT ends a sleep.
        self._signal = getattr(signal, "SIGALRM", signal.SIGINT)
        self._closed, self._thread = threading.Event(), None
        if timeout_s:
            self._thread = threading.Thread(target=self._keep_watch, args=[timeout_s], daemon=True)
            self._thread.start()

    @contextmanager
    def watching(self, making: bool = False) -> Iterator[None]:
        before = self._watched, self._making
        with ExitStack() as stack:
            in_main = self._interrupts and threading.current_thread() is threading.main_thread()
            if in_main and not self._handling:
                stack.enter_context(self._handling_signal())
            self._watched, self._making, self.beats = True, making, self.beats + 1
            try:
                yield
            finally:
                (self._watched, self._making), self.beats = before, self.beats + 1

    @contextmanager
    def _handling_signal(self) -> Iterator[None]:
        def interrupt(number: int, frame: FrameType | None) -> None:
            if self._sent:
                self._sent = False
                raise _Hung(traceback.extract_stack(frame)[-1])
            if callable(handler):  # the signal is somebody else's
                handler(number, frame)

        handler, self._handling = signal.signal(self._signal, interrupt), True
        try:
            yield
        except _Hung as hung:
            (place,) = hung.args
            raise RunError(
                f"The environment hung for `step_timeout_s`, {self._timeout_s:g} seconds, in "
                f"{place.name}() of {place.filename}, line {place.lineno}. Fix that, or raise "
                "the setting."
            ) from None
        finally:
            self._handling = False
            signal.signal(self._signal, handler)

    def _keep_watch(self, timeout_s: float) -> None:
        last_beats, due, pause = -1, 0.0, min(timeout_s / LOOKS_PER_TIMEOUT, 1.0)
        spare_s = 2 * pause + (GRACE_S if self._interrupts else 0)
        while not self._closed.wait(pause):
            if self.beats != last_beats or not self._watched:
                last_beats = self.beats
                limit = max(timeout_s, LEAST_FOR_MAKING_S) if self._making else timeout_s
                due = time.monotonic() + limit
                faulthandler.dump_traceback_later(limit + spare_s, exit=True, file=STANDARD_ERROR)
            elif self._handling and time.monotonic() > due:
                due, self._sent = float("inf"), True
                if hasattr(signal, "pthread_kill"):
                    signal.pthread_kill(threading.main_thread().ident or 0, self._signal)
                else:
                    signal.raise_signal(self._signal)
        faulthandler.cancel_dump_traceback_later()

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()
