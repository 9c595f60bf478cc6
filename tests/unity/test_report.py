"""`rollick report` on a scene, whose agents each have their own episodes."""

import pytest

from rollick.tools.report.command import as_data, report
from tests.unity.test_scenes import train


def test_each_agents_episode_counts(game, tmp_path):
    train(tmp_path / "run", "ppo", game, "clocks", 60)
    data = as_data(report(str(tmp_path / "run"), str(tmp_path / "report.html"), episodes=3))
    assert [one["returns"]["mean"] for one in data["scores"]] == pytest.approx([19 / 3] * 2)
    assert (data["episode"]["steps"], data["episode"]["total"]) == (2, 4)


def test_a_game_is_played_against_random_play(game, tmp_path):
    train(tmp_path / "run", "ppo", game, "duels", 60, {"self_play": True, "eval.every_steps": None})
    data = as_data(report(str(tmp_path / "run"), str(tmp_path / "report.html"), episodes=8))
    assert data["opponent"] == "random" and data["scores"][0]["wins"] is not None
    assert sum(data["actions"][0]["shares"]) == pytest.approx(1)
