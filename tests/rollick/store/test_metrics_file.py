"""How often `metrics.jsonl` gets a line, and what survives in it."""

import itertools

import pytest

import rollick
from rollick.tools.plot import curves
from rollick.training.metrics import Metrics
from tests.envs import Counter
from tests.helpers import ENVS, metrics, train


@pytest.mark.parametrize("algo", ["ppo", "appo", "dqn"])
def test_each_of_a_short_runs_batches_gets_a_line_with_its_own_statistics(algo, tmp_path):
    steps = 50 * 24
    train(tmp_path, algo, Counter, steps, lr=0.01, lr_final=0, env_args={"length": 10**6})
    assert {line["steps"] for line in metrics(tmp_path)} == set(range(24, steps + 1, 24))
    for line in metrics(tmp_path):
        assert line["lr"] == pytest.approx(0.01 * (1 - line["steps"] / steps))


def test_a_million_batches_add_only_a_few_hundred_lines():
    counters = Metrics(None)
    assert sum(counters.count_batch() for _ in range(10**6)) < 350


@pytest.mark.parametrize(
    "stray",
    [b"", b"  ", b"# tried lr 0.1", b'{"steps": 4', b"[1]", b"\xff\xfe", b"\0" * 9, b"[" * 10**4],
    ids=itertools.count(),
)
@pytest.mark.parametrize(("start", "newline"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
def test_a_stray_line_costs_no_history(stray, start, newline, tmp_path):
    train(tmp_path, "ppo", f"{ENVS}:Counter")
    path, before = tmp_path / "metrics.jsonl", metrics(tmp_path)
    (clean,) = curves([tmp_path], "steps", "episodes")
    first, *rest = path.read_bytes().splitlines()
    path.write_bytes(start + newline.join([first, stray, b'{"note": "mine"}', *rest]))
    (curve,) = curves([tmp_path], "steps", "episodes")
    assert curve.mean.tolist() == clean.mean.tolist()
    with pytest.raises(rollick.UsageError, match="nearest is `episodes`"):
        curves([tmp_path], "steps", "episode")
    rollick.resume(tmp_path, steps=200)
    assert metrics(tmp_path)[: len(before) + 1] == [before[0], {"note": "mine"}, *before[1:]]
    assert (tmp_path / "metrics.superseded.jsonl").exists() == bool(stray.strip())
