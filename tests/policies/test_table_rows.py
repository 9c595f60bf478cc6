"""A table with a row for each choice is scored row by row, without a setting."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollick
from policies.errors import UsageError
from policies.policy import Inputs
from policies.roles import Roles
from policies.spaces import read_spec
from rollick.store import checkpoints
from rollout.envs.probe import probe
from tests.helpers import assert_near, parts, train
from tests.starts import Offers

FAST = {"envs_per_worker": 16, "unroll": 16, "minibatch": 128, "lr": 5e-3, "gamma": 0.0}


@pytest.mark.parametrize(
    ("shape", "choices", "roles", "places"),
    [
        ((15, 7), 15, {}, 15),
        ((15, 7), 18, {}, 15),
        ((15, 7), 19, {}, 0),
        ((15, 7), 14, {}, 0),
        ((15,), 15, {}, 0),
        ((15, 7), 15, {"score_rows": False}, 0),
        ((15, 7), 15, {"pick": "observation"}, 0),
        ((6, 7), 7, {"board": True}, 0),
    ],
)
def test_which_tables_are_scored(shape, choices, roles, places):
    both = spaces.Box(0, 1, shape), spaces.Discrete(choices)
    assert read_spec((None,), *both, roles=Roles(**roles)).places == places


def test_stacked_frames_are_no_table():
    def make():
        return gymnasium.wrappers.FrameStackObservation(gymnasium.make("Acrobot-v1"), 3)

    assert probe("stack", make).spec_of(None).places == 0


@pytest.mark.parametrize(
    ("env_args", "least"),
    [
        ({}, 0.85),  # the best of 11 is 0.917, and a random one 0.42
        ({"low": -1.0}, -0.03),  # only the row of zeros costs nothing
        ({"bonus": 1.0}, 1.3),  # only its position shows that row 0 pays 1.46
    ],
)
def test_rows_share_what_is_learned_keep_their_position_and_are_all_there(
    env_args, least, tmp_path
):
    train(tmp_path / "run", "ppo", Offers, 5000, env_args=env_args, **FAST, epochs=2)
    assert rollick.evaluate(tmp_path / "run", 200, greedy=True)["return_mean"] > least


def test_the_back_ends_agree():
    plain, fast = (parts("ppo", Offers, backend=one)[1].model for one in ("torch", "auto"))
    fast.load_state_dict(plain.state_dict())
    table = torch.randn(5, 12, 3, generator=torch.Generator().manual_seed(0))
    table[:, 3] = 0
    inputs = Inputs({"observation": table.flatten(1)})
    found, wanted = (model.policies["group_0"].forward(inputs).scores for model in (fast, plain))
    assert_near([found], [wanted])
    assert wanted.abs().max() < 1


@pytest.mark.cluster
@pytest.mark.parametrize("algo", ["dqn", "rainbow", "pqn", "sac"])
def test_each_kind_of_head_learns_to_take_a_row_that_pays(algo, tmp_path):
    given = {"env_args": {"rows": 4, "bonus": 2.0}, "lr": 5e-3, "gamma": 0.0}
    train(tmp_path / "run", algo, Offers, 600, **given)
    assert rollick.load(tmp_path / "run").act(np.zeros((4, 3), np.float32), greedy=True)[0] == 0


@pytest.mark.parametrize("score_rows", [False, True])
def test_a_run_resumes_with_the_network_that_it_had(score_rows, tmp_path):
    given = {"model.memory": "gru", "rewards.curiosity": {}, "model.score_rows": score_rows}
    train(run := tmp_path / "run", "ppo", Offers, 30, **given)
    rollick.resume(run, steps=90)
    assert checkpoints.latest(run).env_spec.spec_of(None).places == 12 * score_rows
    with pytest.raises(UsageError, match="`score_rows` cannot change"):
        rollick.resume(run, steps=200, settings={"model.score_rows": not score_rows})
