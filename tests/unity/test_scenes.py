"""What a scene sends, and the rows, episodes and metrics that come of it."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest

import rollick
from policies.errors import RunError, UsageError
from rollout.envs.unity.behaviours import unity_inputs
from tests.helpers import decisions, metrics, only

SMALL = {"unroll": 8, "minibatch": 8, "model.hidden": [16], "threads": 1}


@contextmanager
def parts(algo, game, scene, settings=None, **env_args):
    settings = SMALL | game.settings(scene, **env_args) | (settings or {})
    worker, learner = rollick.build(algo, game.env, settings)
    try:
        yield worker, learner
    finally:
        worker.close()


def train(out, algo, game, scene, steps, settings=None, **env_args):
    settings = SMALL | game.settings(scene, **env_args) | (settings or {})
    rollick.train(algo, game.env, steps=steps, workers=0, out=out, settings=settings)
    return metrics(out)


def test_each_agent_has_its_own_time_and_a_time_limit_is_no_termination(game):
    with parts("ppo", game, "clocks") as (worker, learner):
        columns = decisions(worker, learner, 12)
    rows = {row for column in columns.values() for row in column}
    # What it saw, its reward, whether it terminated, and what it saw next.
    assert rows == {
        (period, time, period, time + 1 == length and period != 2, period, time + 1)
        for period, length in ((1, 3), (2, 2), (3, 4))
        for time in range(length)
    }


def test_steps_are_decisions_and_each_agent_has_its_own_episodes(game):
    with parts("ppo", game, "clocks") as (worker, learner):
        stats = [worker.collect(learner.weights())[1] for _ in range(13)]
    # A rollout is two episodes of the quickest agent, and so six frames.
    episodes = Counter((one.length, one.score) for each in stats for one in each.episodes)
    assert episodes == {(3, 3): 78 // 3, (2, 4): 78 // 4, (4, 12): 78 // 13}
    assert sum(each.steps for each in stats) == 78 + 78 // 2 + 78 // 13 * 4


def test_more_agents_than_were_seen_get_more_columns(game):
    with parts("ppo", game, "crowd", {"model.memory": "gru"}) as (worker, learner):
        assert worker.config.envs_per_worker == 1
        for _ in range(6):
            rollout, stats = worker.collect(learner.weights())
            learner.learn(rollout)
    assert only(rollout).live.shape == (8, 5, 1)
    assert [one.score for one in stats.episodes] == [3] * 10


@pytest.mark.parametrize(
    ("scene", "shape"), [("sensors", (1, 20, 24)), ("old_sensors", (20, 24, 1))]
)
def test_every_kind_of_sensor_arrives_and_a_late_behaviour_gets_its_group(scene, shape, game):
    with parts("ppo", game, scene) as (worker, learner):
        for _ in range(4):
            rollout, _ = worker.collect(learner.weights())
            learner.learn(rollout)
    assert list(worker.env_spec.groups) == ["Chooser", "Watcher"]
    batch, inputs = rollout.rows.groups["Watcher"], unity_inputs(worker.env_spec.groups["Watcher"])
    assert [(part.kind, part.shape) for part in inputs] == [
        ("image", (4, 20, 24)),
        ("image", shape),
        ("set", (3, 2)),
        ("vector", (2,)),
        ("image", (3, 20, 20)),
    ]
    row = tuple(np.argwhere(batch.live)[0])
    stacked, grey, items, goal, grid = (batch.obs[part.name][row] for part in inputs)
    assert stacked[:, 0, 0].tolist() == [10, 20, 60, 7]
    assert stacked[:, 2, 5].tolist() == [255, 0, 0, 7]
    assert (grey[0, 0, 0], grey[0, 2, 5]) == (30, 85)
    assert (items.tolist(), goal.tolist()) == ([[1, 2], [3, 4], [0, 0]], [0, 1])
    assert grid[1, 2, 3] == pytest.approx(443 / 1200)
    assert batch.mask[row].tolist() == [False, True, True, True, False]
    paid = batch.continuous[..., 0].clip(-1, 1) + batch.discrete[..., 1]
    np.testing.assert_allclose(batch.reward[batch.live], paid[batch.live], atol=1e-6)


def test_each_behaviour_has_its_return_and_a_stage_can_wait_for_it(game, tmp_path):
    stages = [{"until": {"Watcher/return_mean": -1}, "min_episodes": 10}, {}]
    lines = train(tmp_path / "run", "ppo", game, "sensors", 100, {"curriculum": stages})
    assert lines[-1]["stage"] == 1

    def script(obs, mask):
        if "obs_4" in obs:
            return {"continuous": [0.5], "discrete": [1, 1]}
        return {"discrete": [obs["obs_0"].argmax()]}

    scores = rollick.evaluate(script, 20, env=game.env, settings=game.settings("sensors"))
    assert (scores["Chooser/return_mean"], scores["Watcher/return_mean"]) == (1, 1.5)


def test_a_behaviour_that_is_listed_is_waited_for(game):
    settings = game.settings("shy", probe_steps=3)
    assert rollick.evaluate("random", 30, env=game.env, settings=settings)["Clock/return_mean"] == 3


def test_a_behaviour_that_comes_after_the_probe_is_refused_by_name(game, tmp_path):
    with pytest.raises(RunError, match=r"Watcher has no network.*`env_args.probe_steps`"):
        train(tmp_path / "run", "ppo", game, "sensors", 100, probe_steps=2)


def test_a_team_keeps_its_own_time_and_gets_its_group_reward_once(game):
    with parts("mappo", game, "squads") as (worker, learner):
        rollouts = [worker.collect(learner.weights())[0] for _ in range(9)]
    seen = set()
    for rollout in rollouts:
        rows, batch = rollout.rows, only(rollout)
        (obs,) = batch.obs.values()
        assert batch.live.shape == (8, 2, 4)
        np.testing.assert_array_equal(rows.live, batch.live.any(2))
        for t, b in np.argwhere(rows.live):
            ((group, time),) = {tuple(one) for one in obs[t, b][batch.live[t, b]].tolist()}
            following = obs[t + 1, b][batch.live[t, b], 1].max()
            members, reward = batch.live[t, b].sum(), batch.reward[t, b].sum()
            seen.add((group, time, members, reward, following, rows.terminated[t, b]))
    assert seen == {
        (group, time, members, 1 + members / 4, time + 1, time == 3 and group == 2)
        for group in (1, 2)
        for time, members in enumerate([2, 1, 2, 2])
    }


def test_alone_each_member_learns_from_its_own_reward_and_its_groups(game):
    with parts("ppo", game, "squads") as (worker, learner):
        rollout, stats = worker.collect(learner.weights())
    assert set(only(rollout).reward[only(rollout).live]) == {1.25}
    found = {(one.own_return, one.info["group_return"]) for one in stats.episodes}
    assert found == {(0.25, 1), (0.5, 2), (1, 4)}
    assert stats.statistics["group_return_mean"].value == 4


def test_a_team_that_outgrows_its_room_is_refused_by_name(game, tmp_path):
    with pytest.raises(RunError, match=r"`env_args.team_size`"):
        train(tmp_path / "run", "mappo", game, "squads", 100, team_size=1)


def test_statistics_become_metrics(game, tmp_path):
    lines = train(tmp_path / "run", "ppo", game, "echoes", 80, parameters={"pay": 2.5})
    last = lines[-1]
    assert (last["return_mean"], last["stat_Game/Mean"], last["stat_Game/Latest"]) == (2.5, 3, 6)
    assert sum(line.get("stat_Game/Sum", 0) for line in lines) == 2 * last["steps"] == 160


def test_a_curriculum_and_its_evaluation_change_parameters_in_the_running_build(game, tmp_path):
    between = {"min_value": 5, "max_value": 6}
    sampler = {"sampler_type": "uniform", "sampler_parameters": between}
    stages = [
        {"env_args": {"parameters": {"pay": 1}}, "until": {"steps": 80}},
        {"env_args": {"parameters": {"pay": sampler}}},
    ]
    evaluation = {"eval.every_steps": 32, "eval.env_args.parameters.pay": 9}
    lines = train(tmp_path / "run", "ppo", game, "echoes", 200, {"curriculum": stages} | evaluation)
    assert {line["return_mean"] for line in lines if line["stage"] == 0} == {1}
    assert lines[-1]["stage"] == 1 and 5.3 < lines[-1]["return_mean"] < 5.7
    assert {line["eval_return_mean"] for line in lines if "eval_return_mean" in line} == {9}
    assert len(game.reported("pid")) == 2  # the probe's, and the worker's


@pytest.mark.parametrize("algo", ["dqn", "sac", "poca", "qmix"])
def test_it_learns_under_masks_and_is_evaluated(algo, game, tmp_path):
    settings = {"lr": 0.01} | ({} if algo == "poca" else {"warmup": 50, "updates_per_step": 0.25})
    train(tmp_path / "run", algo, game, "choosers", 800, settings)
    scores = rollick.evaluate(tmp_path / "run", 30, greedy=True)
    assert (scores["return_mean"], scores["episodes"]) == (1, 30)


def test_evaluation_takes_the_first_episodes_to_begin_and_can_cut_them(game):
    settings = game.settings("clocks")
    assert rollick.evaluate("random", 3, env=game.env, settings=settings)["returns"] == [3, 4, 12]
    cut = rollick.evaluate("random", 3, env=game.env, settings=settings | {"eval.longest": 2})
    assert (cut["returns"], cut["lengths"]) == ([2, 4, 6], [2, 2, 2])


def test_episodes_that_are_lost_with_a_build_are_played_again(game):
    settings = game.settings("clocks", "--fault", "crash", "--fault-at", 13)
    with parts("ppo", game, "clocks", settings) as (worker, learner):
        played = worker.evaluate(learner.weights(), 9, seed=0, longest=None)
    assert [one.number for one in played] == list(range(9))
    assert {(one.length, one.score) for one in played} <= {(3, 3), (2, 4), (4, 12)}
    assert len(game.reported("pid")) > 2


def test_a_scripts_play_is_recorded_and_cloned(game, tmp_path):
    def expert(obs, mask):
        return {"discrete": [obs["obs_0"].argmax()]}

    demos, settings = tmp_path / "demos.msgpack", game.settings("choosers")
    assert rollick.record(expert, 40, demos, env=game.env, settings=settings)["return_mean"] == 1
    settings |= {"bc.demos": str(demos), "lr": 0.01, "unroll": 8}
    rollick.train("bc", game.env, steps=400, workers=0, out=tmp_path / "run", settings=settings)
    assert rollick.evaluate(tmp_path / "run", 30, greedy=True)["return_mean"] == 1


@pytest.mark.parametrize(("algo", "scene"), [("ppo", "duels"), ("poca", "team_duels")])
def test_self_play_learns_from_one_side_at_a_time_and_from_each_in_turn(algo, scene, game):
    with parts(algo, game, scene, {"self_play": True}) as (worker, learner):
        results = [worker.collect(learner.weights()) for _ in range(4)]
    sides = set()
    for rollout, stats in results:
        batch = only(rollout)
        (obs,) = batch.obs.values()
        assert batch.live.sum() == stats.steps == len(stats.episodes)
        for t in range(0, 8, 2):
            (side,) = set(obs[t][batch.live[t], 0].tolist())
            sides.add(side)
        won = (batch.reward.sum(2) > 0) & rollout.rows.live
        assert won.sum() * (1 + (algo == "poca")) == sum(e.result == 1 for e in stats.episodes)
    assert sides == {0, 1}
    assert any(rollout.games for rollout, _ in results)


def test_each_side_plays_an_opponent(game):
    def highest(obs, mask):
        return {"discrete": [2]}

    def middling_on_side_0(obs, mask):
        return {"discrete": [1 + int(obs["obs_0"][0])]}

    how = {"env": game.env, "settings": game.settings("duels"), "opponent": middling_on_side_0}
    scores = rollick.evaluate(highest, 12, **how)
    assert (scores["wins"], scores["draws"], scores["return_mean"]) == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"self_play": True}, "Team Ids"),
        ({"envs_per_worker": 3}, "`env_args.num_areas`"),
        ({"model.clock": True}, "`model.clock`"),
    ],
)
def test_what_a_scene_cannot_do_is_refused(settings, message, game, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(tmp_path / "run", "ppo", game, "choosers", 10, settings)
