"""Copies of an environment share nothing by accident: with each other, or with Rollick."""

import dataclasses
import random
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from pettingzoo.classic.tictactoe.tictactoe import raw_env as tictactoe
from pettingzoo.utils import BaseParallelWrapper

import rollick
from rollick import RunError, UsageError
from rollick.evaluation import open_match
from rollick.store import checkpoints
from rollout.envs.probe import probe
from rollout.process_state import TorchModes, generator_states
from tests.envs import Counter, Crowd, Relay, Strict
from tests.helpers import assert_same, metrics, only, parts, train


def weights_of(run):
    return checkpoints.latest(run).learner["model"]


@pytest.mark.parametrize(
    ("make", "wrap"),
    [(Counter, lambda env: env), (Counter, gymnasium.Wrapper), (Relay, BaseParallelWrapper)],
)
def test_one_object_for_every_copy_is_refused(make, wrap):
    env = make()
    with pytest.raises(UsageError, match="gave the same environment twice"):
        parts("ppo", lambda: wrap(env))


class Licensed(Counter):
    """Only `licences` may be open at once, and a closed one is of no use."""

    opened = 0

    def __init__(self, licences=1):
        super().__init__(length=5, ending="truncated")
        assert Licensed.opened < licences, "no licence is free"
        Licensed.opened += 1

    def close(self):
        Licensed.opened -= 1
        self.obs = None


@pytest.fixture(autouse=True)
def licences_are_free(monkeypatch):
    monkeypatch.setattr(Licensed, "opened", 0)


def test_one_object_for_one_copy_works_and_is_left_open(tmp_path):
    env = Licensed()
    last = train(tmp_path, "ppo", lambda: env, envs_per_worker=1, minibatch=8, eval__every_steps=30)
    assert last.metrics["return_mean"] == last.metrics["eval_return_mean"] == 5
    assert rollick.evaluate(tmp_path, env=lambda: env)["return_mean"] == 5 and Licensed.opened == 1


@pytest.mark.parametrize("count", [1, 3])
def test_evaluation_needs_no_more_licences_than_training(count, tmp_path):
    settings = {"envs_per_worker": count, "env_args.licences": count, "minibatch": 8}
    train(tmp_path, "ppo", Licensed, 200, eval__every_steps=25, **settings)
    last = metrics(tmp_path)[-1]
    assert last["return_mean"] == last["length_mean"] == last["eval_return_mean"] == 5
    assert rollick.evaluate(tmp_path, 30)["return_mean"] == 5 and Licensed.opened == 0


def test_a_training_episode_that_evaluation_interrupts_is_cut_as_by_a_time_limit():
    worker, learner = parts("ppo", Licensed, envs_per_worker=1, unroll=3, minibatch=3)
    worker.collect(learner.weights())
    assert [one.score for one in worker.evaluate(learner.weights(), 2, 0, 99)] == [5, 5]
    rollout, rollout_stats = worker.collect(learner.weights())
    batch = only(rollout)
    assert batch.obs["observation"].ravel().tolist() == [3, 0, 1, 2] and not rollout_stats.episodes
    assert batch.live.ravel().tolist() == [0, 1, 1] and batch.first.ravel().tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("env", "playing"),
    [
        (partial(Strict, "hybrid", "info"), {"sample": False}),
        (partial(Crowd, "discrete", "info"), {"sample": True}),
        (tictactoe, {"sample": False, "opponent": "random"}),
    ],
)
def test_the_number_of_copies_changes_no_episode(env, playing, tmp_path):

    train(tmp_path, "ppo", env, model__memory="gru")
    played = []
    for envs in (1, 5, 24):
        match = open_match(tmp_path, 30, seed=3, best=False, env=env, **playing)
        episodes = dataclasses.replace(match, envs=envs).play()
        played.append(sorted((one.length, one.returns) for one in episodes))
    assert played[0] == played[1] == played[2] and len(set(played[0])) > 2


class Scenarios(Counter):
    def __init__(self, shown):
        super().__init__(length=1)
        self.shown, self.reward = shown, -1

    def reset(self, **kwargs):
        self.reward += 1
        obs, info = super().reset(**kwargs)
        return obs + self.shown * (self.reward + self.np_random.random()), info


@pytest.mark.parametrize("shown", [True, False])
def test_scenarios_that_come_in_turn_are_each_played_once(shown, tmp_path):
    train(tmp_path, "ppo", Scenarios, env_args__shown=shown)
    assert rollick.evaluate(tmp_path, 10)["return_mean"] == np.mean(range(10))


def test_each_copy_gets_its_own_arguments():
    def make(jobs):
        return Counter(reward=jobs["queue"].pop())

    worker, _ = parts("ppo", make, env_args={"jobs": {"queue": [1, 2, 3, 4, 5]}})
    assert [env.reward for env in worker.pool.envs] == [5, 5, 5]


class Drawing(Counter):
    def step(self, action):
        self.reward = random.random() + np.random.randn() + torch.rand(()).item()
        return super().step(action)


def test_global_generators_follow_the_seed_and_the_callers_are_restored(tmp_path):
    scores = []
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        np.random.randn()
        before = generator_states()
        trained = train(tmp_path / name, "ppo", Drawing, seed=seed).metrics["return_mean"]
        scores.append((trained, rollick.evaluate(tmp_path / name, seed=seed)["return_mean"]))
        assert generator_states() == before
    assert scores[0] == scores[1] and not set(scores[0]) & set(scores[2])


class Meddling(Counter):
    """Learns by itself at its first step, and then changes all that it can."""

    def __init__(self):
        super().__init__()
        self.weight = torch.ones(1, requires_grad=True)

    def reset(self, **kwargs):
        torch.set_grad_enabled(True)
        return super().reset(**kwargs)

    def step(self, action):
        assert not TorchModes.current().flush_denormal and not torch.is_inference_mode_enabled()
        with torch.enable_grad():
            (self.weight * 2).sum().backward()
        torch.set_default_dtype(torch.float64)
        torch.set_autocast_enabled("cpu", True)
        torch.set_grad_enabled(False)
        torch.set_num_threads(2)
        torch.manual_seed(7)
        return super().step(action)


def test_torch_state_crosses_in_neither_direction(tmp_path):
    before = TorchModes.current()
    train(tmp_path / "plain", "ppo", Counter, eval__every_steps=50)
    with torch.inference_mode():
        train(tmp_path / "meddling", "ppo", Meddling, eval__every_steps=50)
    assert rollick.evaluate(tmp_path / "meddling")["return_mean"] == 3
    assert_same(weights_of(tmp_path / "plain"), weights_of(tmp_path / "meddling"))
    assert TorchModes.current() == before


def test_gradients_are_on_in_an_environment_of_a_loop_of_ones_own():
    class Learning(Counter):
        def step(self, action):
            torch.ones(1, requires_grad=True).sum().backward()
            return super().step(action)

    before = TorchModes.current(), generator_states()
    worker, learner = parts("ppo", Learning)
    with torch.no_grad():
        learner.learn(worker.collect(learner.weights())[0])
    assert learner.updates and (TorchModes.current(), generator_states()) == before


class Hanging(Counter):
    def __init__(self, resets=0):
        super().__init__()
        self.resets = resets

    def reset(self, **kwargs):
        self.resets -= 1
        if self.resets < 0:
            time.sleep(3600)
        return super().reset(**kwargs)


def test_the_time_out_holds_for_the_probes_reset():
    with pytest.raises(RunError, match=r"hung for `step_timeout_s`, 0.2 seconds, in reset\(\)"):
        probe("hanging", Hanging, timeout_s=0.2)


@pytest.mark.parametrize("resets", [0, 1])
def test_a_time_out_that_was_set_holds_in_this_process_too(resets, tmp_path):
    with pytest.raises(RunError, match="hung for `step_timeout_s`"):
        train(tmp_path, "ppo", Hanging, env_args__resets=resets, step_timeout_s=1)
