"""Time limits at which an environment gives no final observation, or no mask for it."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import rollick
from rollout.batch import map_arrays
from tests.batched import Reach, TensorWalks, Walk
from tests.envs import Counter
from tests.helpers import only, parts, rounds
from tests.rollout.envs.test_returned import (
    Cornered,
    CorneredPair,
    CorneredParallel,
    parallel_to_turns,
)


class Coins:
    """rsl_rl's protocol, with no final observation. A coin shows, and pays, 0 or 1.

    It is tossed at each step, or `stays`, or after an episode's first step is `heads`. At the
    limit, action 1 also pays `bonus`. With a `period`, the step count modulo that shows too.
    """

    num_actions, single_action_space = 1, spaces.Discrete(2)

    def __init__(self, num_envs, coin="tossed", length=2, pay=1.0, bonus=0.0, noise=0.0, period=0):
        self.period = period
        self.num_envs, self.rule, self.length = num_envs, coin, length
        self.pay, self.bonus, self.noise = pay, bonus, noise
        self.coin, self.episode_length_buf = self.toss(), torch.zeros(num_envs, dtype=torch.long)

    def toss(self):
        return torch.randint(2, [self.num_envs]).float()

    def get_observations(self):
        phase = [self.episode_length_buf % self.period] if self.period else []
        return {"policy": torch.stack([self.coin, *phase], dim=1)}

    def step(self, actions):
        self.episode_length_buf += 1
        done = self.episode_length_buf == self.length
        self.episode_length_buf *= ~done
        reward = self.pay * self.coin + self.bonus * done * actions
        reward += self.noise * torch.randn(self.num_envs)
        coins = {"tossed": self.toss(), "stays": self.coin, "heads": torch.ones(self.num_envs)}
        self.coin = torch.where(done, self.toss(), coins[self.rule])
        return self.get_observations(), reward, done, {"time_outs": done}


@pytest.fixture(params=["host", "device"])
def path(request):
    if request.param == "device":
        request.getfixturevalue("on_cpu")


@pytest.mark.parametrize("final", [False, True])
def test_every_step_that_is_learned_from_has_its_true_successor(final, path):
    worker, learner = parts("ppo", partial(Reach, final=final))
    rollout, stats = worker.collect(learner.weights())
    batch = map_arrays(np.asarray, only(rollout))
    time = batch.obs["observation['critic']"][..., 0]
    assert (time[1:][batch.live] == time[:-1][batch.live] + 1).all()
    assert set(time[:-1][batch.live]) == set(range(5 if final else 4))
    # On a device, the step beyond `unroll` rows counts now, and opens the next rollout.
    assert not batch.terminated.any() and stats.steps == 3 * (8 if worker.on_device else 7)


@pytest.mark.parametrize(
    ("given", "terminates"),
    [
        ({}, False),
        ({"noise": 1}, False),
        ({"coin": "heads"}, False),
        ({"coin": "heads", "noise": 0.3, "length": 3}, False),
        ({"pay": 0, "bonus": 0.01}, True),
        ({"bonus": -1, "length": 5}, True),
        ({"bonus": 1, "noise": 1}, True),
        ({"length": 1}, True),
        ({"period": 2}, True),
        ({"period": 2, "length": 4}, False),
        ({"period": 9, "length": 9}, True),
    ],
)
def test_a_limit_ends_the_episode_only_if_its_step_is_unlike_the_others(given, terminates, path):
    worker, learner = parts("ppo", partial(Coins, **given), envs_per_worker=32)
    for _ in range(12):
        batch = map_arrays(np.asarray, only(worker.collect(learner.weights())[0]))
    assert batch.terminated.any() == terminates and batch.live[batch.terminated].all()


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize(("coin", "values"), [("tossed", [0.5, 1.5]), ("stays", [0, 2])])
def test_values_are_those_of_the_task_without_its_limit(algo, coin, values, tmp_path):
    settings = {"gamma": 0.5, "envs_per_worker": 64, "model.hidden": [16], "lr": 0.01, "unroll": 9}
    if algo == "dqn":
        settings |= {"warmup": 500, "updates_per_step": 1 / 32, "target_every": 20}
    env = partial(Coins, coin=coin)
    rollick.train(algo, env, steps=12_000, workers=0, out=tmp_path, settings=settings)
    agent = rollick.load(tmp_path)
    found = [agent.value({"policy": [side]}) for side in (0, 1)]
    assert found == pytest.approx(values, abs=0.1)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_reward_that_comes_only_at_the_limit_is_learned(algo, tmp_path):
    settings = {"envs_per_worker": 32, "model.hidden": [16], "lr": 0.01, "unroll": 9, "gamma": 0.5}
    settings |= {"warmup": 200, "updates_per_step": 1 / 16} if algo == "dqn" else {}
    env = partial(Coins, pay=0, bonus=1)
    rollick.train(algo, env, steps=3000, workers=0, out=tmp_path, settings=settings)
    assert rollick.evaluate(tmp_path, 32, env=env, greedy=True)["return_mean"] == 1


@pytest.mark.parametrize(("bonus", "steps"), [(0, 2), (5, 3)])
def test_pettingzoo_may_truncate_without_observations(bonus, steps):
    class Closing(CorneredParallel):
        def step(self, actions):
            self.time = (self.time + 1) % 3
            if self.time:
                return {"a": [0.0]}, {"a": 1}, {}, {}, {"a": {"action_mask": [1, 0]}}
            self.agents = []
            return {}, {"a": 1 + bonus}, {"a": False}, {"a": True}, {}

    rows = rounds(*parts("vdn", Closing), 1).rows
    for flags in (rows, *rows.groups.values()):
        assert flags.live[:4, 0].sum() == steps
        assert (flags.live & flags.terminated)[:4, 0].sum() == bool(bonus)


def without_final_mask(kind, info):
    class Bare(kind):
        def step(self, action):
            *outcome, last = super().step(action)
            return *outcome, {"a": info} if "a" in last else info

    return Bare


def vector(make, mode, num_envs):
    return SyncVectorEnv([make] * num_envs, autoreset_mode=mode)


BARE = without_final_mask(Cornered, {})
UNMASKED = {
    "missing": BARE,
    "none": without_final_mask(Cornered, {"action_mask": None}),
    "empty": without_final_mask(Cornered, {"action_mask": [0, 0]}),
    "tuple": without_final_mask(CorneredPair, {}),
    "parallel": without_final_mask(CorneredParallel, {}),
    "turns": lambda: parallel_to_turns(without_final_mask(CorneredParallel, {})()),
    **{mode: partial(vector, BARE, mode) for mode in ("NextStep", "SameStep", "Disabled")},
}


@pytest.mark.parametrize("form", UNMASKED)
def test_a_truncation_without_a_mask_is_refused_only_where_q_values_need_it(form):
    with pytest.raises(rollick.RunError, match="last observation of a truncated episode"):
        rounds(*parts("dqn", UNMASKED[form]), 1)
    assert only(rounds(*parts("ppo", UNMASKED[form]), 1)).live.any()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_on_a_device_too_a_truncation_needs_its_mask(mode, on_cpu, monkeypatch):
    env = partial(TensorWalks, mode=mode)
    assert only(rounds(*parts("dqn", env), 1)).live.any()
    step = Walk.step

    def bare_step(self, action):
        obs, reward, terminated, truncated, _ = step(self, action)
        return obs, reward, terminated, truncated, {"action_mask": self.legal() & (not truncated)}

    monkeypatch.setattr(Walk, "step", bare_step)
    with pytest.raises(rollick.RunError, match="last observation of a truncated episode"):
        rounds(*parts("dqn", env), 1)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_each_copy_of_a_simulator_plays_its_scenarios_in_turn(mode):
    class Scenarios(Counter):
        def reset(self, **options):
            self.reward += 1
            return super().reset(**options)

    def copies():
        return SyncVectorEnv([partial(Scenarios, 1, reward=0)] * 2, autoreset_mode=mode)

    returns = rollick.evaluate("random", 8, env=copies)["returns"]
    assert np.diff(returns[::2]).tolist() == [1, 1, 1]
