"""What a report holds. The page and `--json` show the same."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollick.training.findings import Check
from rollick.training.history import Line


class Mean(NamedTuple):
    """With its 95% interval, if one is known."""

    mean: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Score:
    """`role` is policy, rule, random or logs. `lead` is the policy's over this player."""

    name: str
    role: str
    returns: Mean
    length: float | None = None
    lead: Mean | None = None
    wins: float | None = None
    info: dict[str, Mean] = field(default_factory=dict)
    costs: dict[str, Mean] = field(default_factory=dict)


@dataclass(frozen=True)
class Distribution:
    """Of one entry of the action. `shares` are of the `labels`, if it is discrete, and otherwise of
    equal bins over `span`. A bound that is None is infinite. `other` are the shares of the rule, or
    of the logs. `quantiles` are those of 5%, 50% and 95%.
    """

    name: str
    shares: list[float]
    other: list[float] | None = None
    labels: list[str] | None = None
    span: tuple[float, float] | None = None
    bounds: tuple[float | None, float | None] = (None, None)
    at_bounds: tuple[float, float] = (0.0, 0.0)
    quantiles: tuple[float, ...] = ()
    other_median: float | None = None


@dataclass(frozen=True)
class Series:
    """A value for each step. `kind` is reward, action or observation."""

    name: str
    kind: str
    values: list[float]
    labels: list[str] | None = None


@dataclass(frozen=True)
class Walkthrough:
    """One agent's episode, or its first steps if it is not `whole`."""

    agent: str | None
    steps: int
    total: float
    whole: bool
    series: list[Series]


class Dependence(NamedTuple):
    """1 if shuffling this input changes the action as much as another step's observation does."""

    name: str
    share: float


@dataclass
class Report:
    """`curves_compare` has the metrics whose curves are of the task on which `scores` were earned.

    `other_name` is whose actions the distributions show beside the policy's.
    """

    run: str
    algo: str
    steps: int
    best: bool
    greedy: bool
    settings: dict[str, Any]
    lines: list[Line]
    env: str | None = None
    opponent: str | None = None
    episodes: int = 0
    limits: dict[str, float] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    curves_compare: set[str] = field(default_factory=set)
    actions: list[Distribution] = field(default_factory=list)
    other_name: str | None = None
    episode: Walkthrough | None = None
    dependence: dict[str, list[Dependence]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    @property
    def is_judged(self) -> bool:
        """Whether the policy could be told from a baseline, or held to a limit."""
        judging = (one for one in self.checks if one.kind in ("random", "logs", "limit"))
        return any(one.outcome in ("found", "passed") for one in judging)

    @property
    def without_findings(self) -> str:
        """What it means if there are none."""
        if not self.checks:
            return "Nothing could be checked"
        return "No fault was found" if self.is_judged else "The evidence is too weak to judge"
