import pickle

import numpy as np
import pytest

from rollick.algorithms import resolve
from rollick.runtime.packing import packed, unpacked
from rollick.training.metrics import Metrics
from rollick.training.series import series_length
from tests.envs import Strict
from tests.helpers import assert_same, parts


@pytest.mark.parametrize(
    ("settings", "sent", "seconds", "length"),
    [
        ({}, 100_000, (0.002, 0.001), 12),
        ({}, 100_000, (0.002, 0.012), 2),  # the learner is the slower one
        ({}, 100_000, (0.5, 0.001), 1),
        ({}, 16_000, (0.002, 0.001), 5),  # a sixteenth of the steps so far, for two workers
        ({"steps": 100_700}, 100_000, (0.002, 0.001), 4),
        ({"eval": {"every_steps": 1000}}, 100_000, (0.002, 0.001), 7),
        ({"workers": 0}, 100_000, (0.002, 0.001), 1),
    ],
)
def test_the_length_of_a_series(settings, sent, seconds, length):
    given = {"algo": "dqn", "steps": 10**6, "workers": 2, "envs_per_worker": 10, "unroll": 10}
    metrics = Metrics(None)
    metrics.sent = sent
    metrics.spent.update(stepping_s=10 * seconds[0], learning_s=10 * seconds[1])
    checked = resolve.check(given | settings)
    assert series_length(checked, metrics, delivered=10, under_way=3, workers=2) == length


@pytest.mark.parametrize("target_every", [1, 200])
def test_a_series_gives_the_replay_and_the_updates_of_its_rollouts(target_every):
    """A draw ends where the target network is copied, so with 1 no update waits for more rows."""
    both = (parts("dqn", Strict, target_every=target_every) for _ in range(2))
    (worker, learner), (other_worker, other) = both
    weights = learner.weights()
    series, stats = worker.collect_series(weights, (0, 1), 4)
    _, report = learner.learn(unpacked(packed(series)))
    rollouts, each = zip(*(other_worker.collect(weights) for _ in range(4)), strict=True)
    for rollout in rollouts:
        other.learn(rollout)
    assert stats.episodes == [episode for one in each for episode in one.episodes]
    assert stats.steps == report.steps == other.steps and report.updates == other.updates > 0
    assert (report.version, report.lag) == (4, 1.5)
    assert_same(learner.update.replay.ring, other.update.replay.ring)
    if target_every == 1:
        assert_same(learner.weights().vector, other.weights().vector)


def test_a_large_array_is_left_for_ray_to_share():
    small, large = {"x": np.ones(100)}, {"x": np.ones(100), "y": np.ones(10_000)}
    assert_same(pickle.loads(packed(small)), small)
    assert packed(large) is large
