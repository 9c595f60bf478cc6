"""What a line of metrics holds, and which lines a callback gets."""

import itertools
from statistics import fmean

import pytest

import learner.learner
import rollick
from rollick.training import metrics as counters
from rollick.training import reporting
from tests.envs import Counter
from tests.helpers import ENVS, metrics, small, train


def run(out, algo, env, steps, callback, **settings):
    values = small(algo, **settings)
    rollick.train(algo, env, steps=steps, workers=0, out=out, settings=values, callback=callback)
    return metrics(out)


@pytest.fixture
def no_timed_lines(monkeypatch):
    monkeypatch.setattr(reporting, "REPORT_EVERY_S", 1e9)


@pytest.mark.usefixtures("no_timed_lines")
@pytest.mark.parametrize("statistics_every_s", [0, 1e9])
def test_statistics_are_means_over_the_steps_since_the_line_before(
    statistics_every_s, tmp_path, monkeypatch
):
    """With 0, each of the learner's reports has statistics, and the driver pools them."""
    every = run(tmp_path / "every", "ppo", "CartPole-v1", 400, None)
    monkeypatch.setattr(counters, "GROWTH_PER_LINE", 1)
    monkeypatch.setattr(learner.learner, "STATISTICS_EVERY_S", statistics_every_s)
    few = run(tmp_path / "few", "ppo", "CartPole-v1", 400, None)
    assert 3 < len(few) < len(every) / 2
    # A sample counts once in each epoch, so a batch weighs as much as it has steps.
    sizes = [now - then for then, now in itertools.pairwise([0, *(x["steps"] for x in every)])]
    assert len(set(sizes)) > 1
    for then, line in itertools.pairwise([{"steps": 0}, *few]):
        since = [i for i, one in enumerate(every) if then["steps"] < one["steps"] <= line["steps"]]
        for name in "value_loss", "entropy":
            expected = fmean([every[i][name] for i in since], [sizes[i] for i in since])
            assert line[name] == pytest.approx(expected, rel=1e-5)
        assert line["lr"] == every[since[-1]]["lr"]


def test_with_several_groups_each_has_its_statistics(tmp_path):
    last = train(tmp_path / "two", "ppo", f"{ENVS}:Crowd", model__share=False).metrics
    by_group = [last[key] for key in last if key.endswith("/entropy")]
    assert {"group_0/entropy", "group_1/entropy"} <= last.keys()
    assert min(by_group) < last["entropy"] < max(by_group)
    assert not any("/" in key for key in train(tmp_path / "one", "ppo", Counter).metrics)


@pytest.mark.usefixtures("no_timed_lines")
@pytest.mark.parametrize(("length", "warmup"), [(30, 20), (3, 100)])
def test_a_callback_gets_no_extra_line_before_a_return_and_a_loss(length, warmup, tmp_path):
    heard, settings = [], {"env_args": {"length": length}, "warmup": warmup}
    lines = run(tmp_path, "dqn", f"{ENVS}:Counter", 240, heard.append, **settings)
    assert heard == [line for line in lines if line["return_mean"] and "q_loss" in line]
    assert 2 < len(heard) < len(lines) - 2

    heard.clear()  # the replay was not saved, so the updates begin after another `warmup`
    rollick.resume(tmp_path, steps=480, callback=heard.append)
    assert heard and all("q_loss" in line for line in heard)


def test_a_callback_gets_the_timed_lines_however_many_extra_ones_there_are(tmp_path, monkeypatch):
    def clock_s(self):
        return self.sent / 100

    monkeypatch.setattr(counters.Metrics, "clock_s", property(clock_s))
    heard = []
    lines = run(tmp_path, "ppo", Counter, 300, heard.append, env_args={"length": 10**6})
    assert len(lines) == 13 and [line["steps"] for line in heard] == [120, 240, 312]
    assert {line["return_mean"] for line in heard} == {None}
