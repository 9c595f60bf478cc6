"""Groups with settings of their own, and batches that are measured in decisions."""

import inspect

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import rollick
from learner.horizon.clock import RolloutClocks
from learner.learner import Learner
from learner.separate import SeparateLearners
from rollick.store import checkpoints
from tests.helpers import ENVS, metrics, parts, small, train

SHOP = f"{__file__}:Shop"
ONE = np.ones(1, np.float32)


class Shop(ParallelEnv):
    """Episodes of two steps. `often` acts at both, `rarely` at the first, and action 1 pays 1."""

    possible_agents = ("often", "rarely")

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2 if agent == "often" else 3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, ONE), {agent: {} for agent in self.agents}

    def step(self, actions):
        ended = {agent: agent == self.agents[-1] for agent in actions}
        self.agents = self.agents[:-1]
        rewards = {agent: float(action == 1) for agent, action in actions.items()}
        obs, cut = dict.fromkeys(actions, ONE * 0), dict.fromkeys(actions, False)
        return obs, rewards, ended, cut, {agent: {} for agent in actions}


# A run with `groups` never calls these. Any other method of Learner's needs its counterpart.
NOT_FOR_GROUPS = {
    "for several `learners`": {"computes_with", "join", "learn_share"},
    "for `rollick.build`": {"apply_gradients", "compute_gradients"},
    "for each group's own learner": {"stage", "use_kernels"},
}


def test_the_learners_of_groups_take_every_call_that_one_learner_does():
    def calls(kind):
        methods = inspect.getmembers(kind, inspect.isfunction)
        return {k: list(inspect.signature(x).parameters) for k, x in methods if k[0] != "_"}

    one, several = calls(Learner), calls(SeparateLearners)
    assert one.keys() - several.keys() == set().union(*NOT_FOR_GROUPS.values())
    assert several == {name: one[name] for name in several}


def chance_of_pay(run, agent):
    logits = rollick.load(run).logits({agent: ONE})[agent]
    return np.exp(logits[1]) / np.exp(logits).sum()


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_each_group_has_its_own_networks_and_rewards(tmp_path, algo):
    own = {"model": {"hidden": [5, 7], "memory": "gru"}, "rewards.env.weight": -1}
    faster = {"updates_per_step": 0.25, "entropy_weight": 0.01} if algo == "sac" else {}
    train(tmp_path, algo, SHOP, steps=400, lr=0.02, groups={"group_1": own}, **faster)
    weights = checkpoints.latest(tmp_path).learner["model"]
    assert weights["policy.group_0.head.last.weight"].shape == (2, 16)
    assert weights["policy.group_1.head.last.weight"].shape == (3, 7)
    assert {name.split(".")[1] for name in weights if ".core." in name} == {"group_1"}
    assert chance_of_pay(tmp_path, "often") > 0.7
    assert chance_of_pay(tmp_path, "rarely") < 0.2


class Dials(ParallelEnv):
    """One step. `left` is paid for being near -0.5, and `right` for being near 0.5."""

    possible_agents = ("left", "right")

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Box(-1, 1 + (agent == "right"), (1,))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, ONE), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.agents, aims = [], {"left": -0.5, "right": 0.5}
        rewards = {agent: 1 - abs(action[0] - aims[agent]) for agent, action in actions.items()}
        return dict.fromkeys(actions, ONE), rewards, True, False, {}


def test_a_group_of_a_ppo_run_learns_by_sac(tmp_path, caplog):
    """A batch is two rollouts, and a rollout twelve episodes."""
    own = {"algo": "sac", "warmup": 48, "updates_per_step": 0.5, "entropy_weight": 0.01}
    settings = {"groups": {"group_1": own}, "lr": 0.01, "batch": 48, "epochs": 4}
    train(run := tmp_path / "run", "ppo", Dials, 480, **settings, lr_schedule="constant")
    before = checkpoints.latest(run)
    rollick.resume(run, steps=960)
    after = checkpoints.latest(run)
    assert "refilled" not in caplog.text and after.settings == before.settings | {"steps": 960}
    assert (after.settings["max_grad_norm"], after.settings["groups"]["group_1"]["tau"]) == (
        0.5,
        0.01,
    )
    assert after.settings["groups"]["group_1"]["max_grad_norm"] == 100
    updates = [own["updates"] for own in after.learner["groups"].values()]
    assert updates == [960 / 24 * 4 * 2, (960 - 48) / 2]

    agent, seen = rollick.load(run), dict.fromkeys(Dials.possible_agents, ONE)
    actions, _ = agent.act(seen, greedy=True)
    assert [one.item() for one in actions.values()] == pytest.approx([-0.5, 0.5], abs=0.15)
    assert list(agent.value(seen).values()) == pytest.approx([0.85, 0.85], abs=0.25)
    with pytest.raises(rollick.UsageError, match="outputs mean something else"):
        train(tmp_path / "other", "ppo", Dials, start_from=run)
    train(tmp_path / "same", "ppo", Dials, 1, start_from=run, **settings)


def test_a_groups_steps_count_its_decisions_and_the_run_waits_for_them(tmp_path):
    groups = {"group_0": {"steps": 40}, "group_1": {"steps": 100, "lr": 0.5}}
    settings = {"unroll": 6, "envs_per_worker": 5, "lr_schedule": "constant", "lr": 0.25}
    train(tmp_path, "ppo", SHOP, steps=1, groups=groups, **settings)
    last = metrics(tmp_path)[-1]  # a rollout has ten episodes
    assert (last["steps"], last["group_0/steps"], last["group_1/steps"]) == (200, 40, 100)
    assert (last["group_0/lr"], last["group_1/lr"]) == (0.25, 0.5)

    before = checkpoints.latest(tmp_path).learner["model"]
    with pytest.raises(rollick.UsageError, match=r"Raise `groups\.group_0\.steps`"):
        rollick.resume(tmp_path, steps=300)
    assert rollick.resume(tmp_path, settings={"groups.group_1.steps": 120}).metrics["steps"] == 240
    after = checkpoints.latest(tmp_path).learner["model"]
    moved = {name.split(".")[1] for name in before if (before[name] != after[name]).any()}
    assert moved == {"group_1"}


def test_each_groups_replay_is_saved_and_a_new_run_starts_from_its_networks(tmp_path, caplog):
    groups = {"group_1": {"model.hidden": [4], "replay_size": 400}}
    train(tmp_path / "a", "dqn", SHOP, steps=60, groups=groups)
    rollick.resume(tmp_path / "a", steps=120)
    assert "refilled" not in caplog.text
    train(tmp_path / "b", "dqn", SHOP, steps=1, warmup=100, start_from=tmp_path / "a")
    was, now = (checkpoints.latest(tmp_path / run).learner["model"] for run in "ab")
    for name in ("policy.group_0.head.last.weight", "policy.group_1.head.last.weight"):
        np.testing.assert_array_equal(was[name], now[name])


@pytest.mark.parametrize(
    ("algo", "groups", "message"),
    [
        ("ppo", {"group_1": {"unroll": 4}}, "`unroll` is common to the run"),
        ("ppo", {"group_1": {"model.memory": "a.py:B"}}, "custom `model.memory` is common"),
        ("ppo", {"group_1": {"rewards.own.signal": "a.py:B"}}, "rewards.own.signal` is common"),
        ("ppo", {"group_1": {"lr": -1}}, "groups.group_1.*`lr` cannot be -1"),
        ("ppo", {"group_1": {"tau": 0.1}}, "groups.group_1.*`tau`"),
        ("ppo", {"rarely": {"lr": 1}}, r"no group `groups.rarely`.*group_1 of \['rarely'\]"),
        ("ppo", {"group_1": {"algo": "dqn"}}, "group_1.*only as sac in a run of ppo"),
        ("sac", {"group_1": {"algo": "ppo"}}, "group_1.*only as sac in a run of ppo"),
        ("ppo", {"group_1": {"algo": "sac", "her": True}}, "`her` needs a whole run of sac"),
        ("ppo", {"group_1": {"algo": "sac", "epochs": 2}}, "groups.group_1.*`epochs`"),
        ("mappo", {"group_1": {"lr": 1}}, "whole team"),
    ],
)
def test_what_a_group_cannot_have_is_refused(tmp_path, algo, groups, message):
    with pytest.raises(rollick.UsageError, match=message):
        train(tmp_path, algo, SHOP, groups=groups)


def test_batches_and_minibatches_count_decisions_however_empty_the_rows(tmp_path):
    own = {"batch_decisions": 40, "minibatch": 10, "epochs": 3}
    groups = {"group_0": own, "group_1": own}
    settings = small("ppo", unroll=6, envs_per_worker=5, groups=groups)
    rollick.train("ppo", SHOP, steps=160, workers=0, out=tmp_path, settings=settings)
    by_group = checkpoints.latest(tmp_path).learner["groups"]
    # 160 and 80 decisions make four and two batches, of four minibatches for each epoch.
    assert [own["updates"] for own in by_group.values()] == [4 * 4 * 3, 2 * 4 * 3]


def test_the_step_count_runs_through_a_workers_rollouts_in_one_batch():
    worker, learner = parts("ppo", f"{ENVS}:Counter", unroll=2, minibatch=6, env_args={"length": 9})
    batch = [worker.collect(learner.weights())[0] for _ in range(3)]
    clocks = RolloutClocks()
    for _ in range(2):
        counts = [clock[:, 0, 0].tolist() for clock in clocks.of(batch, "group_0")]
        assert counts == [[0, 1, 2], [2, 3, 4], [4, 5, 6]]
