"""Sets of items, picking from them, parts that only critics see, and boards."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.classic.connect_four.connect_four import raw_env as connect_four

import rollick
from policies.roles import Roles
from policies.spaces import read_spec
from rollick.algorithms import ALGORITHMS
from rollick.tools.export import export
from tests.envs import Strict
from tests.helpers import ROOT, only, parts, rounds, train

PICK = {"model__sets": {"jobs": "there"}, "model__pick": "jobs"}


class Shop(gymnasium.Env):
    """The choices are the rows of `jobs`, and then waiting. An absent row holds nonsense."""

    def __init__(self, rows=5):
        self.rows, self.action_space = rows, spaces.Discrete(rows + 1)
        self.observation_space = spaces.Dict(
            jobs=spaces.Box(-np.inf, np.inf, (rows, 2)),
            there=spaces.MultiBinary(rows),
            hour=spaces.Box(0, 9, (1,)),
            secret=spaces.Box(-np.inf, np.inf, (2,)),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        assert action == self.rows or self.there[action], "an absent row was picked"
        reward, self.time = 0 if action == self.rows else self.jobs[action, 0], self.time + 1
        return self.look(), reward - 100 * (action < self.rows), False, self.time == 4, {}

    def look(self):
        self.there = self.np_random.random(self.rows) < 0.6
        drawn = self.np_random.normal([100, -5], [1, 3], (self.rows, 2))
        self.jobs = np.where(self.there[:, None], drawn, 1e9)
        return {"jobs": self.jobs, "there": self.there, "hour": [self.time], "secret": drawn[0]}


@pytest.mark.parametrize(
    "algo", ["ppo", "mappo", "poca", "impala", "r2d2", "qmix", "sac", "rainbow", "pqn", "bc"]
)
def test_order_and_padding_change_nothing_but_the_order_of_the_scores(algo, tmp_path):
    settings = PICK | {"model__memory": "gru", "model__critic_only": "secret"}
    if algo == "rainbow":
        del settings["model__critic_only"]
    if algo == "bc":
        train(tmp_path / "teacher", "ppo", Shop, 1, **PICK)
        rollick.record(tmp_path / "teacher", 3, tmp_path / "demos", env=Shop)
        settings["bc__demos"] = str(tmp_path / "demos")
    assert train(tmp_path / "run", algo, Shop, 150, **settings).metrics["updates"]
    agent, obs = rollick.load(tmp_path / "run"), Shop().reset(seed=3)[0]
    order, state = np.array([3, 0, 4, 1, 2]), agent.act(obs)[1]
    moved = obs | {
        "jobs": np.pad(obs["jobs"][order], ((0, 3), (0, 0)), constant_values=-7),
        "there": np.pad(obs["there"][order], (0, 3)),
    }
    was, now = agent.logits(obs, state), agent.logits(moved, agent.act(moved)[1])
    assert np.isfinite(was).tolist() == [*obs["there"], True] and np.ptp(was[np.isfinite(was)]) > 0
    np.testing.assert_allclose(now, [*was[order], *[-np.inf] * 3, was[-1]], rtol=1e-4, atol=1e-5)
    if ALGORITHMS[algo].team == "none" and algo != "bc":
        assert agent.value(moved) == pytest.approx(agent.value(obs), rel=1e-4, abs=1e-4)
    assert rollick.evaluate(tmp_path / "run", 2, env=partial(Shop, 9))["lengths"] == [4, 4]


def test_statistics_are_by_feature_over_the_items_that_are_there():
    worker, learner = parts("ppo", Shop, **PICK)
    batch = only(rounds(worker, learner, 1))
    jobs, there = (batch.obs[f"observation[{key!r}]"][:-1][batch.live] for key in ("jobs", "there"))
    (policy,) = learner.model.policies.values()
    normalizer = policy.encoder.parts[-1].normalizer
    np.testing.assert_allclose(normalizer.mean, jobs[there > 0].mean(0), rtol=1e-6)
    np.testing.assert_allclose(normalizer.variance, jobs[there > 0].var(0), rtol=1e-4)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_it_learns_to_pick_the_best_item(algo, tmp_path):
    train(tmp_path, algo, Shop, 2500, gamma=0, lr=3e-3, **PICK)
    assert rollick.evaluate(tmp_path, 100, env=Shop)["return_mean"] > 2.6  # at best about 3.5


def test_a_sequence_is_a_set_of_limited_size_and_exports(tmp_path):
    env, settings = f"{ROOT}/examples/dispatch.py:Dispatch", {"model__pick": "jobs"}
    train(tmp_path / "run", "ppo", env, model__max_items=20, model__memory="gru", **settings)
    export(str(tmp_path / "run"), str(tmp_path / "policy.onnx"))  # which compares it with `act`
    with pytest.raises(rollick.UsageError, match=r"has 21 items, and `model.max_items` is 20"):
        rollick.load(tmp_path / "run").act({"jobs": np.ones((21, 7))}, mask=np.ones(20))
    with pytest.raises(rollick.UsageError, match=r"has 64 rows, and .* only 20 choices"):
        parts("ppo", env, **settings)


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac"])
def test_only_critics_see_what_is_for_them(algo, backend, tmp_path):
    seen = spaces.Dict(open=spaces.Box(-1, 1, (2,)), hidden=spaces.Box(-1, 1, (4, 3)))

    settings = {"model__critic_only": ["hidden"], "model__sets": ["hidden"], "backend": backend}
    env = partial(Strict, seen=seen)
    worker, learner = parts(algo, env, **settings)
    (encoder,) = learner.model.privileged.values()
    before = encoder.parts[0].embed.weight.clone()
    rounds(worker, learner, 3)
    assert not torch.equal(before, encoder.parts[0].embed.weight)
    agent = rollick.load(rollick.save(learner, tmp_path))
    one, other = ({"open": [0.1, 0.2], "hidden": np.full((4, 3), x)} for x in (-0.5, 0.5))
    assert agent.value(one) != agent.value(other)
    logits = [agent.logits(obs) for obs in (one, other, {"open": one["open"]})]
    np.testing.assert_allclose(np.ptp(np.diff(logits), axis=0), 0, atol=1e-6)
    assert "value" not in agent.act_batch([{"open": one["open"]}])[2]
    with pytest.raises(rollick.UsageError, match=r"also reads observation\['hidden'\]"):
        agent.value({"open": one["open"]})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model__sets": ["job"]}, "`model.sets` names 'job'.* hour, jobs"),
        ({"model__sets": ["hour"]}, r"Make it a Box of shape \[items, features\]"),
        ({"model__sets": {"jobs": "hour"}}, "such a key with 5 flags"),
        ({"model__critic_only": ["jobs", "there", "hour", "secret"]}, "nothing to see"),
        (PICK | {"model__critic_only": ["there"]}, "The policy needs"),
        (PICK | {"model__critic_only": ["jobs"]}, "cannot be critic_only"),
    ],
)
def test_roles_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(rollick.UsageError, match=message):
        parts("ppo", Shop, **settings)


def test_a_trained_policy_keeps_its_roles(tmp_path):
    train(tmp_path, "ppo", Shop, 1, **PICK)
    rollick.resume(tmp_path, steps=50, env=Shop)
    with pytest.raises(rollick.UsageError, match="`critic_only` cannot change"):
        rollick.resume(tmp_path, steps=99, env=Shop, settings={"model.critic_only": "secret"})


@pytest.mark.parametrize("board", [None, False])
def test_a_board_is_convolved_unless_told_otherwise(board):
    _, learner = parts("ppo", connect_four, model__board=board)
    convolves = any(isinstance(module, torch.nn.Conv2d) for module in learner.model.modules())
    assert convolves == (board is None)


@pytest.mark.parametrize(("choices", "places"), [(7, 7), (42, 42), (43, 42), (5, 0)])
def test_choices_that_match_a_boards_columns_or_cells_are_scored_by_them(choices, places):
    board = spaces.Box(0, 1, (6, 7, 2))
    assert (
        read_spec((0,), board, spaces.Discrete(choices), roles=Roles(board=True)).places == places
    )
