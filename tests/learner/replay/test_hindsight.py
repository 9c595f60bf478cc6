from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformReward

import rollick
from examples.bits import Bits
from tests.envs import Crowd
from tests.helpers import parts, rounds, small, train


class Line(gymnasium.Env):
    """Walks from 100 x its episode's number, for 19 steps. Action 1 costs 8, whatever the goal."""

    action_space, episode = spaces.Discrete(2), 0
    observation_space = spaces.Dict(
        achieved_goal=spaces.Box(0, 1e6, (1,)), desired_goal=spaces.Box(0, 1e6, (1,))
    )

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.place = 100 * self.episode
        return {"achieved_goal": [self.place], "desired_goal": [0]}, {}

    def step(self, action):
        self.place += 1
        reward = -1 - 8 * (action and self.place % 4 == 0)
        obs = {"achieved_goal": [self.place], "desired_goal": [0]}
        return obs, reward, False, self.place % 100 == 19, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.array_equal(achieved_goal, desired_goal))  # of one goal only


def test_four_goals_in_five_become_later_ones_of_the_same_episode():
    worker, learner = parts("dqn", Line, her=True, n_step=2, unroll=4, replay_size=90)
    rounds(worker, learner, 23)  # the ring has wrapped, and episodes are under way
    replay = learner.update.replay
    draw = replay.draw(20_000)
    batch = draw.rows.groups["group_0"]
    cost = batch.reward + 1
    learner.update.hindsight.relabel(replay, draw)
    place, goal = (batch.obs[f"observation['{k}_goal']"][..., 0] for k in ("achieved", "desired"))
    new = goal[0] > 0
    assert new.float().mean() == pytest.approx(0.8, abs=0.01) and (goal == goal[0]).all()
    assert (goal[0] > place[0])[new].all() and (goal[0] // 100 == place[0] // 100)[new].all()
    reached = place[1:] == goal[1:]
    assert torch.equal(batch.reward[batch.live], (reached.float() - 1 + cost)[batch.live])
    assert cost.min() == -8 and torch.equal(batch.terminated[batch.live], reached[batch.live])
    from_start = goal[0][new & (place[0] % 100 == 3) & (place[0] // 100 == 4)] % 100
    counts = torch.bincount(from_start.long(), minlength=20)[4:]
    assert counts.min() > 0.4 * counts.float().mean()


def test_it_learns_what_random_play_never_reaches(tmp_path):
    env, settings = partial(Bits, 8), {"her": True, "updates_per_step": 0.1}
    rollick.train("dqn", env, steps=20_000, workers=0, out=tmp_path, settings=settings)
    assert rollick.evaluate(tmp_path, 100, env=env)["info_is_success"] > 0.9


class Paying(Line):
    """It pays 1 at the goal, where it never gets, and would go on from there."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 0.0, *rest

    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) + 1

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return False


def test_bins_have_room_for_returns_that_only_new_goals_give():
    worker, learner = parts("rainbow", Paying, her=True, gamma=0.9)
    rounds(worker, learner, 3)
    assert 10 <= 5 * learner.model.q_scale("group_0").unit < 12


class Reach(gymnasium.Env):
    """Steps along a line of nine places, to within `tolerance` of the goal. That pays 1, or with
    `dense` each step costs its distance. It has no compute_terminated.
    """

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        achieved_goal=spaces.Box(0, 8, (1,)), desired_goal=spaces.Box(0, 8, (1,))
    )

    def __init__(self, tolerance=0.5, ends=True, dense=False):
        self.tolerance, self.ends, self.dense = tolerance, ends, dense

    def widen(self, tolerance):
        self.tolerance = tolerance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.time = self.np_random.integers(9, size=(2, 1)), 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place, self.time = np.clip(self.place + 2 * action - 1, 0, 8), self.time + 1
        ended = self.ends and bool(abs(self.place - self.goal) < self.tolerance)
        obs = {"achieved_goal": self.place, "desired_goal": self.goal}
        return obs, self.compute_reward(self.place, self.goal, {}), ended, self.time == 12, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        distance = np.abs(achieved_goal - desired_goal)[..., 0]
        return -distance if self.dense else 1.0 * (distance < self.tolerance)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("ends", [True, False])
def test_without_compute_terminated_new_goals_end_episodes_as_real_ones_do(ends, dense):
    env = partial(Reach, 1.5, ends, dense)
    worker, learner = parts("dqn", env, her=True, save_replay=True)
    rounds(worker, learner, 10)
    _, resumed = parts("dqn", env, her=True, save_replay=True)
    resumed.restore(learner.state())
    draw = resumed.update.replay.draw(2000)
    resumed.update.hindsight.relabel(resumed.update.replay, draw)
    batch = draw.rows.groups["group_0"]
    place, goal = (batch.obs[f"observation['{k}_goal']"][..., 0] for k in ("achieved", "desired"))
    expected = ((place[1:] - goal[:-1]).abs() < 1.5) & ends
    assert torch.equal(batch.terminated[batch.live], expected[batch.live])


def test_a_goal_that_pays_1_and_ends_is_worth_1(tmp_path):
    train(tmp_path, "dqn", Reach, 1500, her=True, lr=0.01, gamma=0.9, target_every=10)
    near = {"achieved_goal": [3], "desired_goal": [4]}
    assert rollick.load(tmp_path).value(near) == pytest.approx(1, abs=0.2)


def widen_late(line, run):
    if line["steps"] > 600:
        run.call_envs("widen", 2.5)


@pytest.mark.parametrize(
    ("env_args", "callback"), [({"tolerance": {"$uniform": [0.5, 3]}}, None), ({}, widen_late)]
)
def test_a_tolerance_that_the_learner_cannot_know_is_refused(env_args, callback, tmp_path):
    settings = small("dqn", her=True, env_args=env_args)
    with pytest.raises(rollick.UsageError, match="Keep a tolerance"):
        rollick.train(
            "dqn", Reach, steps=9000, workers=0, out=tmp_path, settings=settings, callback=callback
        )


def test_a_small_cost_is_taken_and_a_scaled_goal_is_not(tmp_path):
    costs = np.random.default_rng(0)

    def with_costs():
        return TransformReward(Reach(), lambda reward: reward - 0.02 * costs.random())

    assert train(tmp_path / "a", "dqn", with_costs, 600, her=True).metrics["updates"]
    with pytest.raises(rollick.UsageError, match="wrapper that changes rewards"):
        train(
            tmp_path / "b", "dqn", lambda: TransformReward(Reach(), lambda r: 9 * r), 600, her=True
        )


class NeedsInfo(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["cost"]


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "`achieved_goal` and `desired_goal`"),
        (Crowd, {}, "one agent"),
        (NeedsInfo, {}, "empty info.*KeyError"),
        (lambda: TransformReward(Line(), lambda r: r / 10), {}, "wrapper that changes rewards"),
        (Line, {"model__memory": "gru"}, "`model.memory`"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, message, tmp_path):
    with pytest.raises(rollick.UsageError, match=message):
        train(tmp_path, "dqn", env, her=True, **settings)
