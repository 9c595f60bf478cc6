"""What the driver hears from the learner. No torch here: the driver does without it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Means(dict[str, float]):
    """Statistics by name. `counts` has the samples behind each mean.

    A name without a count, such as `lr`, holds its latest value.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts: dict[str, float] = {}

    def add(self, name: str, mean: float, count: float) -> None:
        before = self.counts.get(name, 0)
        self[name] = (self[name] * before + mean * count) / (before + count) if before else mean
        self.counts[name] = before + count

    def pool(self, other: "Means") -> None:
        for name, mean in other.items():
            self.add(name, mean, other.counts.get(name, 0))

    def restart(self) -> None:
        """Each mean stands until there is a new one, and then no longer counts."""
        self.counts.clear()


class Report(NamedTuple):
    """Where the learner stands after a call. `lag` is the mean age of the acting weights.

    `statistics` are filled in about twice a second, and are empty otherwise. `notices` are
    log levels and messages for the driver's log. `group_steps` has the decisions of each group that
    has `steps` of its own.
    """

    steps: int
    updates: int
    version: int
    lag: float
    seconds: dict[str, float]
    statistics: Means
    notices: list[tuple[int, str]]
    group_steps: Mapping[str, int] = {}

    @staticmethod
    def of_series(reports: Sequence["Report"]) -> "Report":
        statistics, last = Means(), reports[-1]
        for report in reports:
            statistics.pool(report.statistics)
        return last._replace(
            lag=sum(report.lag for report in reports) / len(reports),
            seconds={stage: sum(one.seconds[stage] for one in reports) for stage in last.seconds},
            statistics=statistics,
            notices=[notice for report in reports for notice in report.notices],
        )
