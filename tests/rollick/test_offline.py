"""Learning from logged episodes: alone, beside a replay, and estimating a return from them."""

import dataclasses
import json
from functools import partial
from operator import itemgetter

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollick
from policies.policy import Inputs
from rollick.demos import fitting
from rollick.estimation import choices, estimates, logs
from rollick.store import checkpoints
from rollout.batch import map_arrays
from tests.envs import Counter, Crowd, Strict
from tests.helpers import cli, demonstrate, metrics, parts, rounds, train

OFFLINE = ["bc", "offline_iql", "cql"]


@pytest.mark.parametrize(
    ("algo", "agents", "memory"),
    [
        ("bc", Strict, "none"),
        ("bc", Crowd, "gru"),
        ("offline_iql", Strict, "gru"),
        ("offline_iql", Crowd, "none"),
        ("cql", Strict, "none"),
        ("cql", Crowd, "gru"),
    ],
)
def test_data_alone_trains_resumes_and_reports_on_held_out_episodes(algo, agents, memory, tmp_path):
    env = partial(agents, "branches" if algo == "cql" else "hybrid", "info", "nested")
    data, run = demonstrate(tmp_path, env, episodes=12), tmp_path / "run"
    last = train(run, algo, None, 20, data=data, model__memory=memory).metrics
    assert last["steps"] == last["updates"] == 20 and last["skipped_updates"] == 0
    assert last["held_out_bc_loss"] > 0 and last["held_out_bc_loss"] != last["bc_loss"]
    assert rollick.resume(run, steps=90).metrics["updates"] == 90
    assert rollick.evaluate(run, 2, env=env)["episodes"] == 2  # which checks every action


def test_held_out_episodes_are_learned_from_only_in_the_second_half(tmp_path):
    data = str(tmp_path / "data")
    with rollick.DemoWriter(data, Counter) as writer:
        for episode in range(20):
            writer.add_episode([[episode]] * 3, [0, 1], [1, 1])
    worker, learner = parts("cql", Counter, data=data, held_out=0.25, steps=40)

    def drawn(dataset):
        return set(dataset.draw(999).groups["group_0"].obs["observation"].flatten().tolist())

    rounds(worker, learner, 1)
    held_out = drawn(learner.update.held_out)
    assert len(held_out) == 5 and drawn(learner.update.data) == set(range(20)) - held_out
    rounds(worker, learner, 2)
    assert drawn(learner.update.data) == set(range(20)) and learner.update.held_out is None


def test_ten_demonstrations_of_ten_situations_are_all_cloned(tmp_path):
    env, data = Strict(spaces.Discrete(10), seen=spaces.Discrete(10)), str(tmp_path / "data")
    with rollick.DemoWriter(data, env) as writer:
        for situation in range(10):
            writer.add_episode([situation], [situation])
    train(tmp_path / "run", "bc", None, 256, data=data, lr=0.03)
    assert rollick.load(tmp_path / "run").act_batch(range(10))[0] == list(range(10))
    before = len(metrics(tmp_path / "run"))
    rollick.resume(tmp_path / "run", steps=700)
    assert not any("held_out_bc_loss" in line for line in metrics(tmp_path / "run")[before:])


@pytest.mark.parametrize("algo", ["bc", "offline_iql"])
def test_the_parts_of_a_cloned_action_were_shown_together(algo, tmp_path):
    """The likeliest part by part would be 1 and 0, with the mean amount of 0.2."""
    action = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (1,))])
    shown = [([0, 0], [-0.7])] * 8 + [([1, 1], [0.8])] * 7 + [([1, 2], [0.8])] * 5
    with rollick.DemoWriter(data := str(tmp_path / "data"), Strict(action)) as writer:
        for one in shown:
            writer.add_episode([[0, 0, 0]], [one], [1])
    settings = {"lr": 0.03, "minibatch": 256, "held_out": 0}
    train(tmp_path / "run", algo, None, 150, data=data, **settings)
    choices, amount = rollick.load(tmp_path / "run").act([0, 0, 0])[0]
    assert (choices.tolist(), pytest.approx(amount, abs=0.1)) in shown


@pytest.mark.parametrize("has_final_mask", [True, False])
def test_a_cut_step_counts_if_its_successor_is_known(has_final_mask, tmp_path):
    """The observation never changes, and the only reward comes with the truncation."""
    env, data = partial(Strict, "discrete", "info"), str(tmp_path / "data")
    with rollick.DemoWriter(data, env) as writer:
        masks = [[1, 1, 1], [1, 1, 1], [0, 1, 0]][: 2 + has_final_mask]
        writer.add_episode([[0, 0, 0]] * 3, [0, 0], [0, 1], masks, terminated=False)
    if has_final_mask:
        rows = parts("cql", env, data=data)[1].update.data.demos["group_0"]
        assert rows.followed.tolist() == [1, 1, 0] and rows.mask[2].tolist() == [0, 1, 0]
    else:
        with pytest.raises(rollick.UsageError, match=r"Every reward .* cannot be learned from"):
            parts("cql", env, data=data)


def test_rewards_that_were_not_given_are_not_taken_for_zeros(tmp_path):
    with rollick.DemoWriter(data := str(tmp_path / "data"), Counter) as writer:
        writer.add_episode([[0], [1]], [0, 1])
    with pytest.raises(rollick.UsageError, match="without finite rewards"):
        parts("dqn", Counter, data=data)


@pytest.mark.parametrize("algo", ["bc", "cql"])
def test_a_logged_pick_of_an_absent_row_is_refused(algo, tmp_path):
    items = spaces.Dict({"jobs": spaces.Box(-1, 1, (3, 2))})
    env, seen = partial(Strict, spaces.Discrete(3), seen=items), {"jobs": [[1, 0], [0, 0], [0, 1]]}
    with rollick.DemoWriter(data := str(tmp_path / "data"), env) as writer:
        writer.add_episode([seen] * 2, [0, 2], [1, 1])
        writer.add_episode([seen] * 3, [0, 2, 1], [1, 1, 1])
    with pytest.raises(rollick.UsageError, match="step 2 of episode 1 picks row 1"):
        parts(algo, env, data=data, model__pick="jobs")


@pytest.mark.parametrize(("terminated", "final", "value"), [(1, 0, 1.5), (0, 1, 2), (0, 0, 2)])
@pytest.mark.parametrize("algo", ["offline_iql", "cql"])
def test_only_cut_episodes_bootstrap_and_never_from_a_made_up_observation(
    algo, terminated, final, value, tmp_path
):
    """Two steps pay 1 each. Without a final observation, the second's reward is a trap."""
    data, paid = str(tmp_path / "data"), 1 if terminated or final else 50
    with rollick.DemoWriter(data, Counter) as writer:
        seen = [[0], [1], [0]]
        actions, rewards = ([0, 0], [1, 1]) if paid == 1 else ([0, 0, 0], [1, 1, paid])
        writer.add_episode(seen, actions, rewards, terminated=terminated)
    more = {"tau": 0.2} if algo == "offline_iql" else {"target_every": 5}
    train(tmp_path / "run", algo, None, 250, data=data, gamma=0.5, lr=0.02, **more)
    assert rollick.load(tmp_path / "run").value([0]) == pytest.approx(value, rel=0.05)


@pytest.mark.parametrize("algo", ["dqn", "apex", "rainbow", "r2d2", "sac"])
def test_beside_a_replay_data_is_half_of_each_minibatch(algo, tmp_path, monkeypatch):
    data = str(tmp_path / "data")
    with rollick.DemoWriter(data, Counter) as writer:
        writer.add_episode([[-1]] * 99, [0] * 99, [1] * 99)
    worker, learner = parts(algo, Counter, data=data, minibatch=32, backend="torch")
    learn_each, shares = learner.update.learn_each, []

    def watched(stack):
        shares.append((stack["group_0"].inputs.obs["observation"] < 0).float().mean((1, 2)))
        return learn_each(stack)

    monkeypatch.setattr(learner.update, "learn_each", watched)
    rounds(worker, learner, 4)
    assert len(torch.cat(shares)) > 4 and torch.cat(shares).unique().tolist() == [0.5]


@pytest.mark.parametrize(
    ("algo", "env", "settings", "message"),
    [
        ("iql", None, {}, "use offline_iql"),
        ("ppo", Counter, {}, "takes no `data`"),
        ("sac", None, {}, "needs an environment beside `data`"),
        ("cql", Counter, {"data": None}, "Set `data`"),
        ("cql", None, {"data": "logs.csv"}, "rollick import"),
        ("cql", None, {"eval__every_steps": 5}, "`eval.every_steps` needs an environment"),
        ("cql", "CartPole-v1", {}, "other observations"),
    ],
)
def test_mistakes_are_named(algo, env, settings, message, tmp_path):
    settings = {"data": demonstrate(tmp_path, Counter)} | settings
    with pytest.raises(rollick.UsageError, match=message):
        train(tmp_path / "run", algo, env, **settings)


def test_an_estimate_finds_the_return_of_a_policy_that_the_logs_did_not_follow(tmp_path):
    """Action 1 pays 1, and the logs take it half of the time, for three steps."""
    data, rng = str(tmp_path / "data"), np.random.default_rng(0)
    with rollick.DemoWriter(data, Counter) as writer:
        for actions in rng.integers(2, size=(200, 3)):
            writer.add_episode([[0], [1], [2]], actions, actions)
    train(tmp_path / "run", "cql", None, 200, data=data, gamma=0.5, lr=0.02, target_every=5)
    found = json.loads(cli("eval", tmp_path / "run", "--json").stdout)
    assert found["return_mean"] == pytest.approx(1.75, abs=0.03) and not found["doubts"]
    assert found["logged_return_mean"] == pytest.approx(0.875, abs=0.1)
    assert found["agreement"] == pytest.approx(0.5, abs=0.06)

    with rollick.DemoWriter(tmp_path / "idle", Counter) as writer:
        writer.add_episode([[0], [1], [2]], [0, 0, 0], [0, 0, 1])
    doubts = rollick.evaluate(tmp_path / "run", data=tmp_path / "idle")["doubts"]
    assert "too few examples of what the policy does" in doubts[0]


def test_an_estimate_plays_as_the_checkpoint_says(tmp_path):
    """The logs take the action that pays 1 in three of four episodes, and so does their clone."""
    with rollick.DemoWriter(data := str(tmp_path / "data"), Counter) as writer:
        for action in [0, 1, 1, 1] * 150:
            writer.add_episode([[0]], [action], [action])
    train(tmp_path / "run", "bc", None, 150, data=data, lr=0.03, minibatch=256)
    sampled = dataclasses.replace(checkpoints.latest(tmp_path / "run"), greedy=False)
    assert estimates.estimate(sampled, data, 0)["return_mean"] == pytest.approx(0.75, abs=0.07)


@pytest.mark.parametrize("memory", ["none", "gru", "lstm"])
def test_an_estimate_replays_the_logs_as_a_plain_loop_does(memory, tmp_path, monkeypatch):
    data, rng = str(tmp_path / "data"), np.random.default_rng(0)
    with rollick.DemoWriter(data, Counter) as writer:
        for length in (3, 1, 7, 2, 7, 4):
            seen = rng.uniform(0, 5, (length, 1))
            writer.add_episode(seen, rng.integers(2, size=length), np.ones(length))
    learner = parts("cql", Counter, data=data, model__memory=memory)[1]
    (policy,) = learner.update.model.policies.values()
    logged = logs.LogFiles(data).in_spaces(fitting.spaces_of(data))
    demos = logged.rows
    monkeypatch.setattr(choices, "ROWS_AT_ONCE", 4)
    features, _, discrete, _ = choices.of_policy(policy, logged, greedy=True)

    previous = demos.continuous.roll(1, 0), demos.discrete.roll(1, 0)
    whole = Inputs(demos.obs, demos.mask, demos.first, *previous)
    state = torch.zeros(1, policy.memory_size)
    for row in range(len(demos.first)):
        output = policy.forward(map_arrays(itemgetter([row]), whole)._replace(memory=state))
        state = output.memory
        torch.testing.assert_close(features[row], output.features[0])
        assert discrete[row] == policy.greedy(output)[1][0]


def test_a_learner_in_ray_trains_from_data_alone(tmp_path):
    data = f"data={demonstrate(tmp_path, Counter)}"
    done = cli(
        "train", "cql", "--set", data, "--steps", 100, "--workers", 1, "--out", tmp_path / "a"
    )
    assert done.returncode == 0 and metrics(tmp_path / "a")[-1]["updates"] == 100, done.stderr
