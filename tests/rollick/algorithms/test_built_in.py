"""Every algorithm, through the public interface, in this process."""

from functools import partial
from itertools import product

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollick
from examples.two_step import TwoStep
from tests.envs import ACTIONS, Counter, Crowd, Pair, Strict
from tests.helpers import DISTINCT, ON_POLICY, ONLINE, only, parts, rounds, train
from tests.rollick.algorithms.test_pairs import is_refused


@pytest.mark.parametrize(
    ("algo", "action"), [x for x in product(ONLINE, ACTIONS) if is_refused(*x)]
)
def test_actions_that_an_algorithm_cannot_take_are_refused(algo, action, tmp_path):
    with pytest.raises(rollick.UsageError, match=r"needs \w+ actions.*(sac|ppo)"):
        train(tmp_path, algo, partial(Strict, action))


@pytest.mark.parametrize("algo", DISTINCT)
def test_like_agents_learn_to_act_differently(algo, tmp_path):
    train(tmp_path, algo, Pair, steps=600, lr=0.02)
    assert rollick.evaluate(tmp_path, 2)["return_by_agent"] == {"0": 1, "1": 1}


@pytest.mark.parametrize(
    ("algo", "ending"),
    [*product(DISTINCT, ["truncated", "terminated"]), ("ppo", "both"), ("dqn", "both")],
)
def test_values_bootstrap_at_truncation_only(algo, ending, tmp_path):
    """A step with both endings is terminated before any algorithm sees it."""
    settings = {"gamma": 0.5, "lr": 0.03, "model.memory": "none", "unroll": 4, "minibatch": 12}
    if algo == "sac":
        settings |= {"tau": 0.5, "entropy_weight": 1e-6, "updates_per_step": 0.3}
    elif algo not in ON_POLICY:
        settings |= {"target_every": 2, "updates_per_step": 0.3}
    elif algo in ("ppo", "mappo", "poca", "nashpg"):
        settings |= {"epochs": 2}
    last = train(tmp_path, algo, partial(Counter, 1, ending, blind=True), 600, **settings).metrics
    # An agent's own Q has no unit once it is mixed.
    found = last["q_mean"] if algo == "qmix" else rollick.load(tmp_path).value(np.zeros(1))
    assert found == pytest.approx(2 if ending == "truncated" else 1, rel=0.1)


class Exit(gymnasium.Env):
    """An action above 0.5 pays 1 and ends the episode."""

    observation_space, action_space = spaces.Discrete(1), spaces.Box(-1, 1, (4,))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action[0] > 0.5), action[0] > 0.5, False, {}


@pytest.mark.parametrize("algo", ["sac", "xqc"])
def test_the_entropy_bonus_is_no_wage_for_staying(algo, tmp_path):
    settings = {"entropy_weight": 1.0, "lr": 0.003, "tau": 0.5, "updates_per_step": 0.5}
    assert train(tmp_path, algo, Exit, 600, **settings).metrics["q_mean"] < 5


class Gamble(gymnasium.Env):
    """Action 0 pays 5, and action 1 pays 40 one time in ten."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.gambles = getattr(self, "gambles", 0)
        return 0, {}

    def step(self, action):
        self.gambles += action
        return 0, 40.0 * (self.gambles % 10 == 0) if action else 5.0, True, False, {}


def test_rainbow_values_a_gamble_at_its_mean(tmp_path):
    rollick.train("rainbow", Gamble, steps=10_000, workers=0, out=tmp_path, settings={"threads": 1})
    assert rollick.load(tmp_path).logits(0) == pytest.approx([5, 4], abs=0.7)


def test_a_centred_critic_finds_a_far_level_at_once(tmp_path):
    settings = {"gamma": 0.99, "center_values": True, "lr": 1e-4, "unroll": 100}
    train(tmp_path, "ppo", partial(Counter, 1, "truncated", blind=True), 50, **settings)
    assert rollick.load(tmp_path).value(np.zeros(1)) == pytest.approx(100, rel=0.02)


@pytest.mark.parametrize(("popart", "expected"), [(True, 1), (False, 1.25)])
def test_without_popart_values_follow_the_mean_of_the_returns(popart, expected):
    """The first batch's targets are 1, and the second's 1 + 0.5 x 1. No weight is learned."""
    env = partial(Counter, 1, "truncated", blind=True)
    worker, learner = parts("ppo", env, gamma=0.5, lr=1e-12, popart=popart)
    rounds(worker, learner, 2)
    (critic,) = learner.model.critics.values()
    assert critic.in_reward_units(torch.zeros(1, 1)).item() == pytest.approx(expected, abs=1e-4)


def test_continuous_actions_start_with_the_deviation_asked_for():
    env = partial(Strict, spaces.Box(-4, 4, (2,)))
    worker, learner = parts("ppo", env, std_start=0.1, unroll=100)
    assert only(rounds(worker, learner, 1)).continuous.std() == pytest.approx(0.1, rel=0.1)


def test_sac_refuses_unbounded_actions_and_ppo_takes_them(tmp_path):
    env = partial(Strict, spaces.Box(0, np.inf, (2,)))
    with pytest.raises(rollick.UsageError, match=r"sac needs bounded actions.*use ppo"):
        train(tmp_path, "sac", env)
    assert train(tmp_path, "ppo", env).metrics["skipped_updates"] == 0


@pytest.mark.parametrize("env", ["lbforaging:Foraging-8x8-2p-2f-v3", "rware:rware-tiny-2ag-v2"])
def test_gymnasium_teams(env, tmp_path):
    train(tmp_path, "qmix", env)
    made = rollick.make_env(env)
    action, _ = rollick.load(tmp_path).act(made.reset(seed=0)[0])
    assert made.action_space.contains(action)


def test_a_softmax_over_q_values_explores_legally(tmp_path):
    env = partial(Crowd, "branches", "observation")
    assert train(tmp_path, "iql", env, exploration="softmax", temperature=0.01).metrics["updates"]


@pytest.mark.parametrize(
    ("algo", "env", "steps", "settings", "target"),
    [
        ("ppo", "CartPole-v1", 200_000, {"stop_return": 475}, 475),
        ("qmix", TwoStep, 20_000, {"epsilon_end": 1, "n_step": 1}, 8),
        ("vdn", TwoStep, 20_000, {"epsilon_end": 1, "n_step": 1}, 7),
    ],
)
@pytest.mark.cluster
def test_the_defaults_learn(algo, env, steps, settings, target, tmp_path):
    rollick.train(algo, env, steps=steps, workers=0, out=tmp_path, settings=settings)
    found = rollick.evaluate(tmp_path, 100, greedy=True, env=env)["return_mean"]
    assert found == target if env is TwoStep else found >= target
