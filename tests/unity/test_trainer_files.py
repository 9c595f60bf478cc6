"""Trainer files and `.demo` files, with the stand-in for a build."""

import numpy as np
import pytest

import rollick
from rollick.store import checkpoints
from rollick.tools.export import export
from tests.demo_files import record, write_demo
from tests.helpers import metrics


def train(game, out, scene, **file):
    settings = file | game.settings(scene) | {"threads": 1}
    return rollick.train(env=game.env, workers=0, out=out, settings=settings).metrics


def behaviour(steps, trainer="ppo", **hyperparameters):
    usual = {"batch_size": 32, "buffer_size": 128, "learning_rate": 0.01}
    return {
        "trainer_type": trainer,
        "max_steps": steps,
        "hyperparameters": usual | hyperparameters,
        "network_settings": {"hidden_units": 16, "num_layers": 1},
    }


def test_ppo_updates_once_for_each_buffer_of_decisions(game, tmp_path):
    """Every other row is a final observation."""
    last = train(game, tmp_path / "run", "choosers", behaviors={"Chooser": behaviour(1280)})
    assert (last["steps"], last["updates"]) == (1280, 10 * 3 * 4)
    assert last["return_mean"] > 0.8


def test_sac_updates_once_for_each_steps_per_update(game, tmp_path):
    own = {"buffer_size": 2000, "buffer_init_steps": 96, "steps_per_update": 2, "init_entcoef": 0.1}
    last = train(game, tmp_path / "run", "choosers", default_settings=behaviour(640, "sac", **own))
    assert (last["steps"], last["updates"]) == (640, (640 - 96) / 2)
    assert last["return_mean"] > 0.8


def test_one_behaviour_learns_by_sac_and_another_by_ppo(game, tmp_path):
    """The watcher comes late, has every kind of sensor, and earns at most 2."""
    own = {"buffer_size": 2000, "buffer_init_steps": 96, "steps_per_update": 2, "init_entcoef": 0.1}
    behaviors = {"Chooser": behaviour(640, "sac", **own)}
    behaviors["Watcher"] = behaviour(16, batch_size=8, buffer_size=8)
    last = train(game, run := tmp_path / "run", "sensors", behaviors=behaviors)
    updates = [own["updates"] for own in checkpoints.latest(run).learner["groups"].values()]
    assert updates[0] == (last["Chooser/steps"] - 96) // 2 and updates[1] >= 3
    assert last["Chooser/return_mean"] > 0.8
    assert len(export(run, tmp_path / "Game.onnx", layout="unity")) == 2


def test_a_late_behaviour_with_memory_gets_all_its_own_steps(game, tmp_path):
    watcher = behaviour(24, batch_size=4, buffer_size=8)
    watcher["network_settings"]["memory"] = {"sequence_length": 4, "memory_size": 6}
    behaviors = {"Chooser": behaviour(20, buffer_size=32), "Watcher": watcher}
    last = train(game, tmp_path / "run", "sensors", behaviors=behaviors)
    assert last["Chooser/steps"] == 20 and 24 <= last["Watcher/steps"] < 28
    config = checkpoints.latest(tmp_path / "run").model_config
    assert [config.of(name).memory for name in behaviors] == ["none", "lstm"]
    assert config.of(list(behaviors)[1]).memory_size == 3
    assert checkpoints.latest(tmp_path / "run").env_spec.goals == ("Watcher",)


def test_lessons_end_on_reward_and_on_progress(game, tmp_path):
    ends = [
        {"behavior": "Echo", "threshold": 0.5, "min_lesson_length": 10},
        {"behavior": "Echo", "threshold": 0.5, "measure": "progress"},
        {"behavior": "Echo", "threshold": 3},  # which a return of 3 is not above
        None,
    ]
    curriculum = [
        {"name": f"Lesson{number}", "value": number + 1, "completion_criteria": end}
        for number, end in enumerate(ends)
    ]
    file = {"default_settings": behaviour(200, batch_size=8, buffer_size=8)}
    file["environment_parameters"] = {"pay": {"curriculum": curriculum}}
    train(game, tmp_path / "run", "echoes", **file)
    lines = [line for line in metrics(tmp_path / "run") if line["return_mean"]]
    assert {(line["stage"], line["return_mean"]) for line in lines} == {(0, 1), (1, 2), (2, 3)}
    assert max(line["steps"] for line in lines if line["stage"] == 1) == 104


@pytest.mark.parametrize(("trainer", "scene"), [("ppo", "duels"), ("poca", "team_duels")])
def test_self_play_finds_the_winning_choice(game, tmp_path, trainer, scene):
    """On the second side, which it takes after `team_change`."""
    self_play = {"save_steps": 300, "swap_steps": 50, "team_change": 256}
    player = behaviour(1024, trainer) | {"self_play": self_play}
    train(game, tmp_path / "run", scene, behaviors={"Player": player})
    agent, seen = rollick.load(tmp_path / "run"), {"obs_0": np.ones(1, np.float32)}
    odds = np.exp(agent.logits({"Player_0": seen}, mask={"Player_0": [1, 1, 1]})["Player_0"])
    assert odds[2] / odds.sum() > 0.8


@pytest.mark.parametrize("teacher", ["behavioral_cloning", "gail"])
def test_demonstrations_teach_without_the_builds_reward(game, tmp_path, teacher):
    shown = np.random.default_rng(0).integers(3, size=60)
    records = [
        record([np.eye(3)[right]], {"discrete_actions": [right * done]}, done=done)
        for right in shown
        for done in (False, True)
    ]
    spaces = {"discrete_branch_sizes": [3]}
    path = {"demo_path": write_demo(tmp_path / "a.demo", records, "Renamed", action_spec=spaces)}
    chooser = behaviour(2560) | {"reward_signals": {"extrinsic": {"strength": 0}}}
    if teacher == "gail":
        chooser["reward_signals"] = {"gail": path | {"use_actions": True, "learning_rate": 0.01}}
    else:
        chooser[teacher] = path
    last = train(game, tmp_path / "run", "choosers", behaviors={"Chooser": chooser})
    assert last["return_mean"] > 0.8


@pytest.mark.parametrize("trainer", ["ppo", "poca"])
def test_uneven_sides_take_turns_by_team_change_and_resume(game, tmp_path, trainer):
    """Eight strikers play four goalies. An episode that has begun is finished on its side."""
    player, run = behaviour(256, trainer, buffer_size=64), tmp_path / "run"
    player["self_play"] = {"save_steps": 100, "team_change": 128, "window": 3}
    settings = {"default_settings": player, "threads": 1} | game.settings("uneven_duels")
    how = {"env": game.env, "workers": 0, "out": run, "settings": settings}
    rollick.train(**how, callback=lambda line: line["steps"] >= 200)
    before = checkpoints.latest(run)
    rollick.train(**how, resume=True)
    after = checkpoints.latest(run)
    assert after.settings == before.settings
    assert (after.settings["batch_decisions"], after.settings["unroll"]) == (64, 8)
    for line in filter(lambda line: line["steps"] < 128, metrics(run)):
        assert "Goalie/return_mean" not in line
    assert "Goalie/return_mean" in metrics(run)[-1]
    assert after.learner["league"]["entries"] == after.learner["steps"] // 100
    untrained = [one.learner["league"]["pool"][0][1] for one in (before, after)]
    np.testing.assert_array_equal(*untrained)
    if trainer == "ppo":
        assert [own["updates"] for own in after.learner["groups"].values()] == [4 * 3 * 2] * 2


def test_a_side_keeps_its_replay_and_rests_while_the_other_learns(game, tmp_path):
    file = {"default_settings": behaviour(1, "sac", buffer_size=300, steps_per_update=8)}
    file["default_settings"]["self_play"] = {"team_change": 512}
    file |= {"behaviors": {"Goalie": {"hyperparameters": {"tau": 0.1}}}, "steps": 1000}
    train(game, tmp_path / "run", "uneven_duels", **file)
    striker = checkpoints.latest(tmp_path / "run").learner["groups"]["Striker"]
    assert 512 / 8 <= striker["updates"] <= (512 + 64) / 8  # with the rollout in which sides change
