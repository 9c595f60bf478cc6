"""What the driver hears from the learner. No torch here: the driver does without it."""

from typing import NamedTuple


class Report(NamedTuple):
    """Where the learner stands after a call. `lag` is the mean age of the acting weights.

    `statistics` are filled in about twice a second, and are empty otherwise. `notices` are
    log levels and messages for the driver's log.
    """

    steps: int
    updates: int
    version: int
    lag: float
    seconds: dict[str, float]
    statistics: dict[str, float]
    notices: list[tuple[int, str]]
