"""A scene that pays only its agent groups, in which `return_mean` is always 0."""

import pytest

import rollick
from rollick.loading.stored_run import open_run
from rollick.store import checkpoints
from rollick.sweep.schema import SweepSettings
from rollick.sweep.trials import plan_sweep
from rollick.tools.compare import as_text, compare
from rollick.training.intervals import around, margins_of_episodes
from tests.helpers import metrics

SMALL = {"unroll": 8, "minibatch": 8, "model.hidden": [16], "threads": 1, "lr": 0.01}


def test_stop_return_counts_group_rewards_also_after_a_resume(game, tmp_path):
    settings = SMALL | game.settings("crews") | {"stop_return": 0.9}
    how = {"steps": 5000, "workers": 0, "out": tmp_path / "run", "settings": settings}
    result = rollick.train("poca", game.env, **how)
    assert (result.reason, result.metrics["return_mean"]) == ("stop_return", 0)
    assert 0.9 <= result.metrics["total_return_mean"] <= 1
    again = rollick.train("poca", game.env, **how, resume=True)
    assert (again.reason, again.metrics["steps"]) == ("stop_return", result.metrics["steps"])


@pytest.mark.parametrize("prefix", ["", "eval_"])
def test_the_best_checkpoint_is_the_one_with_most_group_reward(prefix, game, tmp_path):
    settings, run = SMALL | game.settings("crews"), tmp_path / "run"
    every = {"eval.every_steps": 64, "eval.episodes": 40}
    settings |= every if prefix else {"checkpoint_every_steps": 64}
    rollick.train("ppo", game.env, steps=320, workers=0, out=run, settings=settings)
    best = open_run(run, best=True)
    lines = [line for line in metrics(run) if line["steps"] == best.learner["steps"]]
    scores = [line.get(f"{prefix}total_return_mean") for line in lines]
    assert 0 < checkpoints.latest(run).counters["best"] in scores


def test_a_sweep_ranks_by_it(game):
    base = SMALL | game.settings("crews") | {"algo": "poca", "env": game.env}
    assert plan_sweep(base, SweepSettings(seeds=[0])).metric == "total_return_mean"
    with pytest.raises(rollick.UsageError, match="this is a trainer file"):
        plan_sweep({"behaviors": {"Crew": {}}}, SweepSettings(seeds=[0]))


def test_compare_counts_it_and_takes_teammates_as_one(game, tmp_path):
    script = tmp_path / "expert.py"
    script.write_text("def act(obs, mask):\n    return {'discrete': [int(obs['obs_0'][0])]}\n")
    rows = compare([f"{script}:act", "random"], 80, env=game.env, settings=game.settings("crews"))
    expert, random = rows
    wins = round(40 * random["return_mean"])
    assert expert["return_mean"] == 1 and 10 < wins < 30 and not random["within_noise"]
    of_teams = margins_of_episodes([1] * wins + [0] * (40 - wins))
    assert (random["low"], random["high"]) == pytest.approx(around(wins / 40, of_teams))
    scores = rollick.evaluate("random", 80, env=game.env, settings=game.settings("crews"))
    assert (scores["total_low"], scores["total_high"]) == (random["low"], random["high"])
    assert "Each played 80 episodes of its own" in as_text(rows)
    assert "They count as 40" in as_text(rows)
