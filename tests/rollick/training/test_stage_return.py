"""A stage's `window` and `smoothing`, against their definition step by step."""

from statistics import fmean

import numpy as np
import pytest

import rollick
from rollick.config.env_schema import Stage
from rollick.training.stage_return import StageReturn
from rollout.episodes import Episode
from tests.envs import Counter
from tests.helpers import train


def highest(ended, stage):
    """`ended` has for each step the returns that end there."""
    returns, value, values = [], 0.0, []
    for new in [*ended, *[[]] * 50]:
        returns += new
        if len(returns) >= stage["min_episodes"]:
            mean = fmean(returns[-stage["window"] :])
            values.append(value := 0.25 * value + 0.75 * mean if stage["smoothing"] else mean)
    return max(values)


@pytest.mark.parametrize("smoothing", [False, True])
@pytest.mark.parametrize("in_scene", [False, True])
@pytest.mark.parametrize(("window", "least", "mean"), [(1, 1, 0), (4, 2, 1), (3, 9, -5)])
def test_a_stage_ends_if_the_measure_was_ever_high_enough(smoothing, in_scene, window, least, mean):
    rng, stage = np.random.default_rng(0), {"window": window, "min_episodes": least}
    ended = [rng.normal(mean, size=count).tolist() for count in rng.poisson(0.8, 60)]
    episodes = []
    for step, returns in enumerate(ended):
        for one, length in zip(returns, rng.integers(1, 9, len(returns)).tolist(), strict=True):
            how = {"began": step, "shared": 7.0} if in_scene else {"began": step - length}
            episodes.append(Episode(0, length, (one,), group="a", **how))
            episodes.append(Episode(1, length, (99.0,), group="b", **how))
    peak = highest(ended, stage := stage | {"smoothing": smoothing})
    for threshold in peak - 1e-6, peak + 1e-6:
        measure = StageReturn(Stage(until={"a/return_mean": threshold}, **stage))
        measure.add(episodes)
        assert measure.is_met == (threshold < peak)


class Lucky(Counter):
    """Only its third episode pays."""

    resets = 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        self.reward = float(self.resets == 3)
        return super().reset(seed=seed)


@pytest.mark.parametrize(("window", "stage"), [(None, 0), (1, 1), (2, 0)])
def test_a_window_sees_a_peak_inside_a_rollout(window, stage, tmp_path):
    first = {"until": {"return_mean": 2}, "min_episodes": 1, "window": window}
    settings = {"curriculum": [first, {}], "env_args.length": 2, "envs_per_worker": 1, "unroll": 30}
    assert train(tmp_path, "ppo", Lucky, 60, **settings).metrics["stage"] == stage


@pytest.mark.parametrize("own", [{"smoothing": True}, {"window": 5, "until": {"steps": 9}}])
def test_they_are_refused_where_they_would_do_nothing(own, tmp_path):
    with pytest.raises(rollick.UsageError, match="`smoothing` needs `window`"):
        train(tmp_path, "ppo", Counter, curriculum=[{"until": {"return_mean": 1}} | own, {}])
