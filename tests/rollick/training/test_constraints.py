"""`constraints`: what is counted, what is learned, and which policy is kept."""

import logging
from functools import partial

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from gymnasium.vector import AutoresetMode

import rollick
from rollick import RunError, UsageError
from rollick.cli import cli
from rollick.store import checkpoints
from rollout import worker as worker_module
from rollout.episodes import Episode
from rollout.limits import limit_excess, may_play_greedily
from tests.batched import TensorWalks
from tests.costly import Dictated, Drivers, Risk, Throttle
from tests.helpers import ROOT, assert_same, metrics, only, parts, rounds, train
from tests.rollout.test_time_limits import Coins

THROTTLE = f"{ROOT}/tests/costly.py:Throttle"
QUICK = {"envs_per_worker": 8, "unroll": 20, "minibatch": 80, "lr": 0.01}
BY_ALGO = {"ppo": QUICK | {"epochs": 2}, "sac": {"replay_size": 9999, "updates_per_step": 0.5}}
BY_ALGO["sac"] |= {"minibatch": 64, "lr": 0.002, "envs_per_worker": 8}


@pytest.mark.parametrize(
    ("algo", "steps", "unit", "pay"), [("ppo", 12_000, 1e-4, 1e3), ("sac", 8000, 1e3, 1e-2)]
)
def test_it_learns_the_best_throttle_under_the_limit_in_any_units(algo, steps, unit, pay, tmp_path):
    """With no limit, it would earn 4 and cost 4. The second limit never binds."""
    settings = {"constraints": {"cost": unit, "slowness": 5}, **BY_ALGO[algo]}
    settings |= {"eval.every_steps": steps // 10, "eval.episodes": 50}
    env = partial(Throttle, unit, pay)
    last = train(tmp_path, algo, env, steps, **settings).metrics
    found = rollick.evaluate(tmp_path, 200, env=env, best=True)
    assert found["cost_mean"] < 1.1 * unit and found["return_mean"] > 1.6 * pay
    prices = [line["cost_multiplier"] for line in metrics(tmp_path) if "eval_cost_mean" in line]
    assert 0.3 < np.median(prices) * unit / pay < 3 and last["slowness_multiplier"] == 0


def test_a_negative_cost_asks_for_at_least_so_much(tmp_path):
    env = partial(Throttle, pay=-1)
    train(tmp_path, "ppo", env, 12_000, constraints__slowness=-3, **BY_ALGO["ppo"])
    assert -3.8 < rollick.evaluate(tmp_path, 200, env=env, best=True)["slowness_mean"] < -2.9


def test_a_limit_of_zero_is_kept_by_greedy_play(tmp_path):
    train(tmp_path, "ppo", Risk, 3000, constraints__crash=0, **BY_ALGO["ppo"])
    assert checkpoints.latest(tmp_path).greedy
    assert rollick.evaluate(tmp_path, 50, env=Risk)["crash_mean"] == 0


def test_a_policy_whose_likeliest_action_breaks_the_limit_is_sampled(tmp_path):
    """Greedy play would earn 1, and crash every time."""
    train(tmp_path, "ppo", Risk, 6000, constraints__crash=0.8, **BY_ALGO["ppo"] | {"lr": 0.002})
    assert rollick.evaluate(tmp_path, 5, env=Risk, greedy=True)["limit_excess"] == pytest.approx(
        0.25
    )
    assert 0.55 < rollick.evaluate(tmp_path, 400, env=Risk)["crash_mean"] < 0.8


@pytest.mark.parametrize(
    ("greedy", "sampled", "is_greedy"),
    [
        ((5, [1]), (4, [0]), True),  # exactly at the limit
        ((5, [2]), (4, [3]), False),
        ((5, [0, 1.9]), (4, [0]), False),  # it may keep the limit, but not clearly
        ((4, [0]), (5, [0, 2]), False),
        ((4, [0]), (5, [3]), True),
    ],
)
def test_greedy_play_must_clearly_keep_the_limits(greedy, sampled, is_greedy):
    def play(greedily, first, count):
        paid, costs = greedy if greedily else sampled
        sums = [{"cost": (costs[n % len(costs)],)} for n in range(first, first + count)]
        return [Episode(0, 1, (paid,), sums=own) for own in sums]

    assert may_play_greedily({"cost": 1}, play, 16, 32) == is_greedy


def test_rounding_breaks_no_limit():
    assert limit_excess({"cost": 10 * float(np.float32(0.1))}, {"cost": 1}) == 0
    assert limit_excess({"a": 3, "b": -1, "c": 0.25}, {"a": 2, "b": -2, "c": 0}) == 1.25


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_batched_simulators_episodes_have_each_steps_cost_once(mode, on_device, monkeypatch):
    if on_device:
        monkeypatch.setattr(worker_module, "acting_device", lambda *_: torch.device("cpu"))
    worker, learner = parts("ppo", partial(TensorWalks, mode=mode), constraints__n=1)
    for _ in range(2):
        rollout, stats = worker.collect(learner.weights())
        sums = [one.length * (one.length + 1) / 2 for one in stats.episodes]
        assert len(set(sums)) > 1 and rollout.costs[:, 0].tolist() == sums
    played = worker.evaluate(learner.weights(), 7, 0, None)
    assert all(one.sum_of("n") == one.length * (one.length + 1) / 2 for one in played)


@pytest.mark.parametrize(
    ("algo", "listed", "settings"),
    [
        ("ppo", False, {}),
        ("ppo", True, {"model.share": False, "groups.group_0.lr": 1e-4}),
        ("ppo", True, {"rewards.rnd": {}, "backend": "torch"}),
        ("impala", True, {}),
        ("mappo", True, {}),
        ("poca", True, {}),
        ("sac", True, {"tau": 0.5}),
    ],
)
def test_with_several_agents_a_cost_is_their_mean(algo, listed, settings, tmp_path):
    settings = settings | {"constraints.cost": 4, "eval.every_steps": 100, "eval.episodes": 2}
    last = train(tmp_path, algo, partial(Drivers, listed), **settings).metrics
    assert last["cost_mean"] == last["eval_cost_mean"] == 6 and last["limit_excess"] == 0.5
    assert last["cost_multiplier"] > 1  # it began at 1 over the root of 5


def test_in_a_game_only_our_side_has_costs():
    worker, learner = parts("mappo", Drivers, opponents="random", constraints__cost=4)
    rollout, _ = worker.collect(learner.weights())
    batch = only(rollout)
    assert set(rollout.costs[:, 0]) == {3, 9}
    assert (batch.info["cost"] == batch.live * [1, 3]).all()


class Failing(TensorWalks):
    steps = 0

    def step(self, actions):
        self.steps += 1
        if self.steps == 6:
            raise OSError("the simulator failed")
        return super().step(actions)


@pytest.mark.parametrize("on_device", [False, True])
def test_an_episode_that_crashes_has_its_costs_so_far(on_device, monkeypatch):
    if on_device:
        monkeypatch.setattr(worker_module, "acting_device", lambda *_: torch.device("cpu"))
    env = partial(Failing, mode=AutoresetMode.NEXT_STEP)
    worker, learner = parts("ppo", env, constraints__n=1, unroll=10)
    worker.pool._rng = np.random.default_rng(0)  # as on Ray, a crashed one is replaced
    played = worker.collect(learner.weights())[1].episodes
    assert any(one.crashed for one in played) and not played[-1].crashed
    assert all(one.sum_of("n") == one.length * (one.length + 1) / 2 for one in played)


class Fined(Coins):
    def step(self, actions):
        *values, done, info = super().step(actions)
        return *values, done, info | {"fine": done * actions}


def test_a_step_at_the_time_limit_that_has_a_cost_of_its_own_is_learned_from():
    worker, learner = parts("ppo", Fined, constraints__fine=0.1, unroll=30)
    batch = only(worker.collect(learner.weights())[0])
    assert batch.info["fine"][batch.live].sum() == batch.info["fine"].sum() > 0


class Wearing(Risk):
    """Ten steps that look alike, and each cost 1."""

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return super().reset()

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), 0.0, self.time == 10, False, {"cost": 1.0}


def test_a_hidden_horizon_is_taken_out_of_the_costs_too():
    """Every step is as good as any other. Without that, the last would seem far the cheapest."""
    worker, learner = parts("ppo", Wearing, constraints__cost=1, gamma=0.9, lam=0, **QUICK)
    rounds(worker, learner, 30)
    rollout = worker.collect(learner.weights())[0]
    learner.update.whole_steps = True
    (samples,) = learner.update.whole_batch(learner._train_batch((rollout,)).rows).values()
    price = -learner.streams.weights[1]
    net = samples.advantages["env"] / price - samples.advantages["cost"]
    assert net[samples.live].abs().max() < 1.5


@pytest.mark.parametrize("evaluated", [False, True])
@pytest.mark.parametrize(
    ("script", "best", "said"),
    [
        ([(9, 2), (1, 0), (2, 1), (8, 1.5)], 3, "`--best` takes one that does not"),
        ([(9, 4), (1, 2), (5, 3)], 2, "No checkpoint has kept the limits"),
        ([(9, 4), (1, 0)], 2, "keeps its limits"),
    ],
)
def test_the_best_checkpoint_keeps_the_limit(script, best, said, evaluated, tmp_path, caplog):
    def callback(line):
        Dictated.now = script[min(line["steps"] // 120, len(script) - 1)]

    caplog.set_level(logging.INFO, "rollick")
    Dictated.now = script[0]
    settings = {"envs_per_worker": 6, "unroll": 40, "epochs": 1, "overlap": False}
    settings |= {"eval.every_steps" if evaluated else "checkpoint_every_steps": 120}
    settings |= {"constraints.cost": 1, "model.hidden": [4]}
    steps = 120 * len(script)
    rollick.train(
        "ppo", Dictated, steps=steps, workers=0, out=tmp_path, settings=settings, callback=callback
    )
    assert checkpoints.best(tmp_path).learner["steps"] == 120 * best
    assert said in caplog.text


@pytest.mark.parametrize(("cost", "reason"), [(1, "stop_return"), (2, "steps")])
def test_stop_return_waits_for_the_limit(cost, reason, tmp_path):
    Dictated.now = 5, cost
    assert (
        train(tmp_path, "a2c", Dictated, 200, constraints__cost=1, stop_return=4).reason == reason
    )


def test_a_checkpoint_holds_the_multipliers():
    (worker, learner), (_, other) = (
        parts("ppo", Throttle, constraints__cost=0.1, steps=200) for _ in range(2)
    )
    rounds(worker, learner, 4)
    other.restore(learner.state())
    assert torch.equal(other.streams.weights, learner.streams.weights)
    before, rollout = learner.streams.weights[1].item(), worker.collect(learner.weights())[0]
    for one in learner, other:
        one.learn(rollout, rollout)
    assert learner.streams.weights[1] < before < -1
    assert_same(other.state()["streams"], learner.state()["streams"])


def test_a_run_resumes_under_another_limit_but_not_under_another_constraint(tmp_path):
    first = train(tmp_path, "ppo", THROTTLE, 200, constraints__cost=9).metrics
    assert first["limit_excess"] == 0
    last = rollick.resume(tmp_path, steps=400, settings={"constraints.cost": 0.01}).metrics
    assert last["limit_excess"] > 1 and last["cost_multiplier"] > 1
    assert checkpoints.best(tmp_path).learner["steps"] > first["steps"]
    said = CliRunner().invoke(cli, ["eval", str(tmp_path), "--best"]).output
    assert "which breaks its limit of 0.01" in said
    with pytest.raises(UsageError, match="cannot gain or lose `constraints`"):
        rollick.resume(tmp_path, steps=600, settings={"constraints.slowness": 0})


def test_a_new_stage_has_its_own_costs(tmp_path):
    stages = [{"env_args": {"unit": 0}, "until": {"steps": 100}, "min_episodes": 1}, {}]
    train(tmp_path, "sac", THROTTLE, 200, constraints__cost=9, curriculum=stages)
    means = [(line["stage"], line["cost_mean"]) for line in metrics(tmp_path)]
    assert {cost for stage, cost in means if not stage} == {0} and means[-1][1] > 0.5


def test_a_script_is_held_to_a_limit_too():
    half = lambda obs, mask: [0.5]  # noqa: E731
    found = rollick.evaluate(half, env=Throttle, settings={"constraints.cost": 0.5})
    assert (found["cost_mean"], found["limit_excess"]) == (1, 1)


def test_a_misspelt_key_is_named(tmp_path):
    with pytest.raises(RunError, match=r"info\['costs'\] is missing. The nearest key is 'cost'"):
        train(tmp_path, "ppo", Throttle, constraints__costs=1)


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        *((algo, {}, f"{algo} cannot keep `constraints`") for algo in ("td3", "xqc")),
        *((algo, {}, f"{algo} cannot keep `constraints`") for algo in ("dqn", "pqn")),
        ("sac", {"her": True}, "cannot go with `her`"),
        ("sac", {"data": "logs.msgpack"}, "cannot go with `data`"),
        ("ppo", {"constraints.length": 9}, "has the name of a metric"),
        ("ppo", {"constraints.env": 9}, "or a reward stream"),
        ("ppo", {"info": [{"cost": [2]}]}, "limits one number"),
        ("ppo", {"constraints.other": float("nan")}, "constraints.other"),
    ],
)
def test_what_cannot_be_kept_is_refused(algo, settings, message):
    with pytest.raises(UsageError, match=message):
        env = Risk if algo in ("dqn", "pqn") else Throttle
        rollick.build(algo, env, {"constraints.cost": 1} | settings)


def test_a_loop_that_would_never_move_the_multipliers_is_refused():
    worker, learner = parts("ppo", Throttle, constraints__cost=1)
    gradients = learner.compute_gradients(worker.collect(learner.weights())[0])
    with pytest.raises(UsageError, match="Only `learn` sets the multipliers"):
        learner.apply_gradients(gradients)
