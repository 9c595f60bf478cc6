"""Sends lines of metrics to the run folder and the callbacks, and actors' notices to the log."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rollick.output.endings import CallbackExit
from rollick.store.folder import RunFolder
from rollick.training.metrics import Metrics

REPORT_EVERY_S = 1.0

# It takes a line of metrics, and if it requires a second argument, the live run.
Callback = Callable[..., object]

log = logging.getLogger("rollick")


class Notices:
    """Logs each message once, however many actors send it."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def log(self, notices: Iterable[tuple[int, str]]) -> None:
        for level, message in notices:
            if message not in self._logged:
                self._logged.add(message)
                log.log(level, "%s", message)

    def warn(self, message: str) -> None:
        self.log([(logging.WARNING, message)])


class Reporter:
    """There is a line every second and at every save, and some batches get an extra one.

    The folder and the `listeners` get every line. So do the `callbacks`, except for the extra lines
    from before there is a return and a loss to report, as a callback may count on finding both.
    """

    def __init__(
        self, metrics: Metrics, folder: RunFolder, count_workers: Callable[[], tuple[int, int]]
    ) -> None:
        """`count_workers()` gives how many workers are in use, and how many have been lost."""
        self._metrics, self._folder, self._count_workers = metrics, folder, count_workers
        self.callbacks: list[Callback] = []
        self.listeners: list[Callable[[Mapping[str, Any]], None]] = []
        self.last_line: dict[str, Any] = {}
        self.stop_requested = False
        self.rewind()

    def rewind(self) -> None:
        """Goes on from the step and the time at which the metrics now stand."""
        self._folder.rewind(self._metrics.steps, self._metrics.time_s)
        self._called_at_s = self._metrics.time_s

    @property
    def is_due(self) -> bool:
        """Whether the callbacks have had no line for `REPORT_EVERY_S`."""
        return self._metrics.clock_s - self._called_at_s >= REPORT_EVERY_S

    def report(self) -> None:
        """Writes a line between two saves, and passes it on unless it is too early for that."""
        for_callbacks = self.is_due or self._metrics.has_return_and_loss
        self.write_line()
        if for_callbacks:
            self.run_callbacks()

    def write_line(self, scores: Mapping[str, float] | None = None) -> None:
        workers, lost = self._count_workers()
        self.last_line = {**self._metrics.line(workers), "workers_lost": lost, **(scores or {})}
        self._folder.report(self.last_line)
        for listener in self.listeners:
            listener(self.last_line)

    def run_callbacks(self) -> None:
        """Gives each the last line. One that returns True asks the run to stop."""
        self._called_at_s = self._metrics.time_s
        for callback in self.callbacks:
            try:
                answer = callback(dict(self.last_line))
            except SystemExit as error:
                raise CallbackExit(error.code) from error
            self.stop_requested |= _is_true(answer)


def _is_true(answer: Any) -> bool:
    """A comparison of numpy's or torch's numbers gives their own True. A count is not True."""
    is_scalar = getattr(answer, "shape", None) in ((), (1,))
    return (answer.item() if is_scalar else answer) is True
