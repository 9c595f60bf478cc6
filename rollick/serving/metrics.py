"""A service's Prometheus metrics. Each label has few values, so they take constant memory."""

import functools
from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    Summary,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from rollick.serving.episodes import Episodes
from rollick.serving.messages import Answer
from rollick.serving.opening import Source

SECONDS = 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 1.0


class Metrics(Collector):
    """With a `replica`, every sample has it as a label: a scrape reaches only one of them."""

    def __init__(self, source: Source, episodes: Episodes, replica: str) -> None:
        self._source, self._episodes, self._replica = source, episodes, replica
        self._registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        requests = Counter("rollick_requests", "Requests.", ["path", "status"], registry=own)
        seconds = Histogram(
            "rollick_request_seconds", "Time to answer.", ["path"], buckets=SECONDS, registry=own
        )
        decisions = Counter(
            "rollick_decisions", "Answered decisions.", ["fallback", "explored"], registry=own
        )
        self._rewards = Summary("rollick_reward", "The rewards that were posted.", registry=own)
        self._requests = functools.cache(requests.labels)
        self._seconds = functools.cache(seconds.labels)
        self._decisions = functools.cache(decisions.labels)

    def count_request(self, path: str, status: int, seconds: float) -> None:
        self._requests(path, status).inc()
        self._seconds(path).observe(seconds)

    def count_decision(self, answer: Answer) -> None:
        self._decisions(str(answer.fallback).lower(), str(answer.explored).lower()).inc()

    def count_reward(self, reward: float) -> None:
        self._rewards.observe(reward)

    def as_text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for metric in (*self._registry.collect(), *self._present()):
            if self._replica:
                own = {"replica": self._replica}
                metric.samples = [one._replace(labels=one.labels | own) for one in metric.samples]
            yield metric

    def _present(self) -> Iterator[Metric]:
        policy = GaugeMetricFamily("rollick_policy", "The newest policy.", labels=["version"])
        policy.add_metric([self._source.player.version], 1)
        yield policy
        refused = self._source.refused is not None
        yield GaugeMetricFamily("rollick_checkpoint_refused", "A newer one is not served.", refused)
        yield GaugeMetricFamily("rollick_episodes", "Episodes in memory.", len(self._episodes))
        forgotten = CounterMetricFamily(
            "rollick_episodes_forgotten", "Those that had not terminated.", labels=["reason"]
        )
        for reason, count in self._episodes.forgotten.items():
            forgotten.add_metric([reason], count)
        yield forgotten
