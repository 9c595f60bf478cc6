"""Beside a run, `compare` and `report` play a script on that run's task."""

import shutil

import gymnasium
import numpy as np
import pytest

import rollick
from rollick.tools.compare import compare
from rollick.tools.report.command import report
from tests.costly import Drivers
from tests.helpers import ROOT, train

FIRST, THREE = f"{__file__}:first", f"{__file__}:Three"


def first(obs, mask):
    return 0


class Three(Drivers):
    """One step, which pays `a` 0, `b` 3 and `c` 6."""

    def __init__(self):
        self.possible_agents = ["a", "b", "c"]

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b", "c"]
        return self.each([0.0]), self.each({})

    def step(self, actions):
        self.agents, rewards = [], {"a": 0.0, "b": 3.0, "c": 6.0}
        return self.each([0.0]), rewards, self.each(True), self.each(False), self.each({})

    def each(self, value):
        return dict.fromkeys("abc", value)


def test_a_script_plays_the_sides_that_the_run_names(tmp_path):
    """The two sides earn 0 and 4.5. Agents that each play alone would earn 3 on average."""
    teams = [["a"], ["b", "c"]]
    run = str(train(tmp_path / "run", "ppo", THREE, 24, teams=teams, opponents=["random"]).out)
    rows = compare([FIRST, run, "random"], 6, opponent="random")
    assert [(row["name"], row["return_mean"]) for row in rows] == [
        (name, 2.25) for name in (FIRST, run, "random")
    ]
    found = report(run, out=None, rules=[FIRST], episodes=6)
    assert [score.returns.mean for score in found.scores] == [2.25] * 3


def test_a_script_plays_beside_an_earlier_run_whose_text_varies(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    run = str(shutil.copytree(ROOT / "tests/data/run-2/impala-sample", tmp_path / "run"))
    own, rule, _ = compare([run, FIRST, "random"], 3, trust=True)
    assert own["return_mean"] == pytest.approx(rollick.evaluate(run, 3)["return_mean"])
    assert rule["return_mean"] == 0  # the reward is a multiple of the action
    assert report(run, out=None, rules=[FIRST], episodes=3).scores[1].returns.mean == 0


class Orders(gymnasium.Env):
    """Pays the whole units of each order, and 100 if the third is exactly a tenth."""

    observation_space = gymnasium.spaces.Sequence(gymnasium.spaces.Box(0, 1, (1,)))

    def __init__(self, dtype="float32", items=1):
        self.action_space = gymnasium.spaces.Box(-3, 3200, (3,), dtype)
        self.obs = (np.ones(1, np.float32),) * items

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        reward = np.floor(action[:2]).sum() + 100 * (action[2] == action.dtype.type(0.1))
        return self.obs, float(reward), True, False, {}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_simulator_gets_the_very_amounts_of_a_script(dtype):
    amounts = iter(range(200))
    options = {"env": Orders, "settings": {"env_args.dtype": dtype}}
    played = rollick.evaluate(lambda obs: [next(amounts), 0, 0.1], 200, **options)
    assert played["returns"] == list(range(100, 300))


def test_a_script_sees_as_many_items_as_are_allowed():
    settings = {"env_args.items": 70, "model.max_items": 70}
    played = rollick.evaluate(lambda obs: [len(obs), 0, 0], 1, env=Orders, settings=settings)
    assert played["returns"] == [70]
