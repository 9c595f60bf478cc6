"""Evaluation during training, what the metrics say, and self-play."""

import re

import numpy as np
import pytest
from pettingzoo.classic.tictactoe.tictactoe import raw_env as tictactoe

import rollick
from learner.self_play import OpponentPool, SelfPlayConfig
from policies.config import Game
from rollick.algorithms import resolve
from rollick.output.console import name_limit
from rollick.store import checkpoints
from rollick.training.summary import summarize
from rollout import evaluate
from tests.envs import Counter, Pair, Strict, Turns
from tests.helpers import assert_same, metrics, only, parts, train


def test_evaluation_keeps_the_best_policy_and_changes_nothing_that_is_learned(tmp_path):
    settings = {"steps": 3000, "lr": 0.1, "lr_final": 1, "eval.episodes": 4}
    train(tmp_path / "a", "ppo", "CartPole-v1", eval__every_steps=300, **settings)
    train(tmp_path / "b", "ppo", "CartPole-v1", **settings)
    assert_same(*(checkpoints.latest(tmp_path / name).learner["model"] for name in "ab"))
    scores = [line.get("eval_return_mean") for line in metrics(tmp_path / "a")]
    scores = [score for score in scores if score is not None]
    assert len(scores) == 10 and scores[-1] < max(scores)
    assert rollick.evaluate(tmp_path / "a", 4, best=True)["return_mean"] == max(scores)
    assert rollick.evaluate(tmp_path / "a", 4)["return_mean"] == scores[-1]


def test_an_episode_that_does_not_end_is_scored_only_up_to_the_users_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "LONGEST", 40)
    settings = {"eval.every_steps": 50, "eval.episodes": 2, "env_args.length": 41}
    assert "eval_return_mean" not in train(tmp_path, "ppo", Counter, **settings).metrics
    with pytest.raises(rollick.UsageError, match=r"has not ended after 40 steps.*`eval.longest`"):
        rollick.evaluate(tmp_path)
    for longest, wanted in (30, 30), (99, 41):
        limit = {"eval.longest": longest}
        assert rollick.evaluate(tmp_path, 3, settings=limit)["returns"] == [wanted] * 3
    assert rollick.resume(tmp_path, steps=200, settings=limit).metrics["eval_length_mean"] == 41


def test_an_evaluation_counts_the_episodes_that_crash():
    class Crashing(Counter):
        def reset(self, *, seed=None, options=None):
            self.crashes = seed is not None and seed % 2
            self.reward = -100.0 if self.crashes else 1.0
            return super().reset(seed=seed)

        def step(self, action):
            if self.crashes and self.time == 1:
                raise ValueError
            return super().step(action)

    worker, learner = parts("ppo", Crashing)
    worker.pool._rng = np.random.default_rng(0)  # as in a process of its own
    summary = summarize(worker.env_spec, worker.evaluate(learner.weights(), 12, 0, None))
    assert set(summary["returns"]) == {-100, 3} and summary["episodes"] == 12
    assert summary["crashed"] == summary["returns"].count(-100) / 12


def test_the_time_is_split_by_stage(tmp_path):
    train(tmp_path, "ppo", Strict)
    stages = "stepping_s", "acting_s", "shipping_s", "learning_s", "waiting_s"
    spent = [sum(line[stage] for line in metrics(tmp_path)) for stage in stages]
    assert min(spent) > 0 and sum(spent) == pytest.approx(metrics(tmp_path)[-1]["time_s"], abs=0.1)


@pytest.mark.parametrize(
    ("stepping", "acting", "learning", "said"),
    [
        (18, 1, 2, r"The environment was the limit.*raise `workers`"),
        (5, 12, 2, r"Acting was the limit.*`envs_per_worker`"),
        (3, 1, 9, r"The learner was the limit \(learning took 90%.*20%\).*`epochs`"),
        (3, 1, 2, "Neither side"),
    ],
)
def test_the_end_of_a_run_names_its_limit(stepping, acting, learning, said):
    spent = {"stepping_s": stepping, "acting_s": acting, "learning_s": learning}
    settings = resolve.check({"algo": "ppo", "workers": 2})
    assert re.search(said, name_limit(spent | {"time_s": 10, "worker_s": 20}, settings))


@pytest.mark.parametrize("env", [Pair, Turns])
def test_under_self_play_seats_take_turns_by_game_and_only_ours_is_learned_from(env):
    worker, learner = parts("ppo", env, self_play=True, envs_per_worker=1, unroll=48)
    batch = only(worker.collect(learner.weights())[0])
    games = batch.first[:-1, 0].cumsum(0) - 1
    for seat in (0, 1):
        learned = set(games[batch.live[:, 0, seat], seat].tolist())
        assert len(learned) > 1 and {game % 2 for game in learned} == {seat}


def test_the_rating_settles_where_the_results_put_it_and_the_pool_keeps_its_anchor():
    opponent_pool = OpponentPool(SelfPlayConfig(seed=0, size=3, every_steps=10), np.zeros(1))
    for steps in range(1, 300):
        opponent_pool.rate([Game(1000, 1)] * 10 + [Game(1000, 0)])  # ten to one is 400 points
        opponent_pool.enter(steps, np.full(1, steps))
    opponent_pool.rate([Game(1000, 1)] * 10 + [Game(1000, 0)])
    assert opponent_pool.rating == pytest.approx(1400, abs=10)
    assert {opponent_pool.opponent(version).vector.item() for version in range(50)} == {0, 280, 290}


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_self_play_beats_random_play_and_resumes_its_pool(algo, tmp_path):
    settings = {"self_play": True, "eval.episodes": 48, "eval.every_steps": 10_000}
    last = rollick.train(algo, tictactoe, steps=25_000, workers=0, out=tmp_path, settings=settings)
    result = rollick.evaluate(tmp_path, 200, best=True, opponent="random")
    assert last.metrics["elo"] > 1020 and last.metrics["eval_wins"] > 0.6
    assert result["wins"] > 0.65 and result["wins"] + result["draws"] + result[
        "losses"
    ] == pytest.approx(1)
    assert rollick.evaluate(tmp_path, 2, opponent=tmp_path)["return_mean"] == 0
    before = checkpoints.latest(tmp_path).learner["league"]["pool"]
    rollick.resume(tmp_path, steps=last.metrics["steps"] + 1)
    after = checkpoints.latest(tmp_path).learner["league"]["pool"]
    assert_same(after[0][1], before[0][1])
    assert len(after) >= len(before) > 2
    assert before[-1][0] in [rating for rating, _ in after[-2:]]  # one more may have been due


def test_self_play_is_refused_where_it_means_nothing():
    with pytest.raises(rollick.UsageError, match="two sides or more"):
        parts("ppo", "CartPole-v1", self_play=True)


def test_time_that_neither_side_took_points_to_evaluation():
    spent = {"stepping_s": 0.3, "acting_s": 0.4, "learning_s": 0.5, "time_s": 10, "worker_s": 10}
    settings = resolve.check({"algo": "ppo", "workers": 0, "eval": {"every_steps": 100}})
    assert re.search("Neither side.*evaluate less", name_limit(spent, settings))
