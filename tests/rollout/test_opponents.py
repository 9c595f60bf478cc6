"""Games against scripts, other runs and past selves, with any number of sides."""

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

import rollick
from learner.self_play import OpponentPool, SelfPlayConfig
from policies.config import Game
from rollick.store import checkpoints
from rollick.tools.compare import compare
from tests.helpers import only, parts, train

TEAMS = ["red_0", "blue_0", "red_1", "blue_1"]


class Bids(ParallelEnv):
    """One round, in which each agent is paid what it bids."""

    def __init__(self, names=("p_0", "p_1", "p_2")):
        self.possible_agents = list(names)

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.agents, info = [], {"all": sum(actions.values())}
        return dict.fromkeys(actions, 0), actions, True, False, info


def low(obs):
    return 0


def high(obs):
    return 2


@pytest.mark.parametrize(
    ("names", "teams", "ours"),
    [
        (["p_0", "p_1", "p_2"], None, [[1, 0, 0], [0, 1, 0], [0, 0, 1]]),
        (TEAMS, None, [[1, 0, 1, 0], [0, 1, 0, 1], [1, 0, 1, 0]]),
        (["a", "b", "c"], [["c"], ["a", "b"]], [[0, 0, 1], [1, 1, 0], [0, 0, 1]]),
    ],
)
def test_each_side_is_ours_in_turn_and_the_highest_mean_return_wins(names, teams, ours):
    worker, learner = parts("ppo", partial(Bids, names), opponents=[high], teams=teams)
    rollout, stats = worker.collect(learner.weights())
    live, sides = only(rollout).live, len(set(map(tuple, ours)))
    assert live[0].tolist() == live[: 3 * 2 : 2, 0].tolist() == ours
    for number, episode in enumerate(stats.episodes):
        size = sum(ours[(episode.env + number // 3) % sides])
        assert episode.info["all"] == size * episode.score + 2 * (len(names) - size)
        assert episode.result == (0.5 if episode.score == 2 else 0)


def test_scripts_and_past_selves_share_the_games_and_only_the_latter_are_rated():
    env = partial(Bids, ["a", "b"])
    worker, learner = parts("ppo", env, self_play=True, opponents=[high], unroll=400)
    rollout, stats = worker.collect(learner.weights())
    theirs = Counter(episode.info["all"] - episode.score for episode in stats.episodes)
    assert theirs[2] / len(stats.episodes) == pytest.approx(1 / 2 + 1 / 6, abs=0.07)
    assert len(rollout.games) / len(stats.episodes) == pytest.approx(1 / 2, abs=0.07)


@pytest.mark.cluster
def test_a_run_trains_against_a_run_and_is_chosen_against_a_script(tmp_path):
    first, second, script = tmp_path / "first", tmp_path / "second", f"{__file__}:high"
    last = train(first, "ppo", Bids, 600, opponents=f"{__file__}:low", lr=0.02).metrics
    assert last["win_rate"] > 0.9 and last["learner_return_mean"] > 1.8 and last["eval_wins"] == 1
    settings = {"opponents": [first], "eval__opponents": [script], "eval__episodes": 6}
    last = train(second, "dqn", Bids, 200, **settings).metrics
    assert last["win_rate"] < 0.2 and last["eval_info_all"] == 4 + last["eval_return_mean"]
    assert rollick.resume(second, steps=250, env=Bids).metrics["eval_wins"] == 0
    assert rollick.evaluate(first, 6, env=Bids, opponent=script)["draws"] == 1


class Shifted(BaseParallelWrapper):
    """Shows `by` in place of 0."""

    def __init__(self, env, by):
        super().__init__(env)
        self.by = by

    def reset(self, **kwargs):
        return dict.fromkeys(self.env.reset(**kwargs)[0], self.by), {}


def test_a_run_as_opponent_plays_in_its_mode_and_only_on_its_own_observations(tmp_path):
    env = f"{__file__}:Bids"
    for name, by in ("same", 0), ("other", 1):
        train(tmp_path / name, "ppo", env, 1, wrappers=[{f"{__file__}:Shifted": {"by": by}}])
    against = partial(rollick.evaluate, low, 60, env=env, opponent=tmp_path / "same")
    assert (
        against()["info_all"]
        == against(greedy=True)["info_all"]
        != against(sample=True)["info_all"]
    )
    checkpoints.save(
        tmp_path / "same", replace(checkpoints.latest(tmp_path / "same"), greedy=False), False
    )
    assert against()["info_all"] == against(sample=True)["info_all"]
    with pytest.raises(rollick.UsageError, match="would get other observations"):
        against(opponent=tmp_path / "other")
    runs = [str(tmp_path / name) for name in ("same", "other")]
    for run, row in zip(runs, compare(runs, 20), strict=True):
        assert row["return_mean"] == pytest.approx(rollick.evaluate(run, 20)["return_mean"])


def test_past_selves_that_are_hard_to_beat_are_drawn_more_often():
    pool = OpponentPool(SelfPlayConfig(seed=0, size=4, every_steps=1), np.zeros(1))
    for steps in (1, 2, 3):
        pool.enter(steps, np.full(1, steps))
    pool.rate([Game(1000, 1, 1), Game(1000, 0.4, 2)] * 300)
    again = OpponentPool(pool.config, np.zeros(1))
    again.load_arrays(pool.to_arrays(), [])
    for one in (pool, again):
        drawn = Counter(one.opponent(version).vector.item() for version in range(500))
        assert drawn[2] > 5 * drawn[1] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"self_play": True, "teams": [["p_0"], ["p_1"]]}, "name each of the agents once"),
        ({"opponents": [3]}, "takes runs, scripts and `random`"),
    ],
)
def test_bad_settings_of_a_game_are_refused(settings, message):
    with pytest.raises(rollick.UsageError, match=message):
        parts("ppo", Bids, **settings)
