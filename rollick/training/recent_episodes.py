"""The episodes that `return_mean` and its like are taken over.

Short episodes end first, so the latest to end are no fair sample. These are the latest to have
begun, up to the start of the oldest episode that is still being played.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from rollout.episodes import Episode, RolloutStats, UnderWay

RECENT = 100
# A worker is not waited for once the others have each delivered this many rollouts without it.
PATIENCE = 8
# Behind an episode that never ends, at most this many of a worker's are kept waiting.
MOST_WAITING = 200_000

_by_start = attrgetter("began", "env")


@dataclass
class _Worker:
    """`waiting` are its finished episodes that are not counted yet."""

    under_way: UnderWay
    heard_at: int
    waiting: list[Episode] = field(default_factory=list)


class RecentEpisodes:
    """`returns` and `lengths` may begin with a checkpoint's, and so be longer than the others.
    So may `totals`, which only a Unity scene has: the returns with their group rewards. So may
    the `costs`, which are by constraint.
    `count` is the number of episodes that have entered since.
    """

    def __init__(
        self,
        returns: Iterable[float] = (),
        lengths: Iterable[int] = (),
        totals: Iterable[float] = (),
        costs: Mapping[str, Iterable[float]] | None = None,
    ) -> None:
        self.costs = {name: deque(own, RECENT) for name, own in (costs or {}).items()}
        self.totals = deque(totals, RECENT)
        self.returns, self.lengths = deque(returns, RECENT), deque(lengths, RECENT)
        self.infos: deque[dict[str, float] | None] = deque(maxlen=RECENT)
        self.results: deque[float] = deque(maxlen=RECENT)
        self.by_group: dict[str, deque[float]] = defaultdict(partial(deque, maxlen=RECENT))
        self._workers: dict[int, _Worker] = {}
        self.count = self._rollouts = 0

    @property
    def scores(self) -> deque[float]:
        """What the policy is judged by."""
        return self.totals or self.returns

    def add(self, rollout_stats: RolloutStats) -> None:
        self._rollouts += 1
        under_way = rollout_stats.under_way
        worker = self._workers.setdefault(under_way.worker, _Worker(under_way, self._rollouts))
        if worker.under_way.stretch != under_way.stretch:
            # Those that began with or after an abandoned episode are the quick ones among them.
            worker.waiting = [one for one in worker.waiting if one.began < worker.under_way.since]
        worker.under_way, worker.heard_at = under_way, self._rollouts
        worker.waiting += rollout_stats.episodes
        if len(worker.waiting) > MOST_WAITING:
            worker.waiting = sorted(worker.waiting, key=_by_start)[-MOST_WAITING // 2 :]
        self._forget_silent_workers()
        self._count_until(min(one.under_way.since for one in self._workers.values()))

    def _forget_silent_workers(self) -> None:
        oldest = self._rollouts - PATIENCE * len(self._workers)
        self._workers = {key: one for key, one in self._workers.items() if one.heard_at >= oldest}

    def _count_until(self, start: float) -> None:
        complete: list[Episode] = []
        for worker in self._workers.values():
            if found := [one for one in worker.waiting if one.began < start]:
                complete += found
                worker.waiting = [one for one in worker.waiting if one.began >= start]
        self.count += len(complete)
        complete.sort(key=_by_start)
        for episode in complete:
            if episode.group:
                self.by_group[episode.group].append(episode.own_return)
        latest = complete[-RECENT:]
        self.returns.extend(episode.own_return for episode in latest)
        self.totals.extend(one.score for one in latest if one.shared is not None)
        self.lengths.extend(episode.length for episode in latest)
        for name, own in self.costs.items():
            own.extend(episode.sum_of(name) for episode in latest)
        self.infos.extend(episode.info for episode in latest)
        self.results.extend(one.result for one in latest if one.result is not None)
