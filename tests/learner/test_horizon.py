"""Episodes that terminate at a step that nothing shows get right values, with no setting."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollick
from learner.horizon.clock import count_steps
from tests.envs import Counter
from tests.helpers import parts, rounds, train

GAMMA, LENGTH = 0.9, 10
KEPT = (1 - GAMMA**LENGTH) / (1 - GAMMA)  # 6.5, and 10 if it went on


class Machine(gymnasium.Env):
    """Action 1 sells it at the start, for `price`. Otherwise it earns 1 at each step."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, price, ending="terminated"):
        self.price, self.ending = price, ending

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        if action and not self.time:
            return 0, self.price, True, False, {}
        self.time += 1
        over = self.time == LENGTH
        return 1, 1.0, over and self.ending == "terminated", over, {}


def trained(out, algo, env):
    settings = {"gamma": GAMMA, "lr": 0.01, "envs_per_worker": 8, "minibatch": 64}
    if algo in ("dqn", "sac"):
        settings |= {"replay_size": 5000, "n_step": 1}
    train(out, algo, env, 5000, **settings, **{"target_every": 10} if algo == "dqn" else {})
    return rollick.load(out)


@pytest.mark.parametrize("algo", ["ppo", "poca", "dqn", "pqn", "sac"])
def test_values_follow_the_steps_that_are_left(algo, tmp_path):
    agent = trained(tmp_path, algo, partial(Machine, 5.8))
    assert agent.act(0)[0] == 0
    expected = [(1 - GAMMA ** (LENGTH - step)) / (1 - GAMMA) for step in (1, 5, 9)]
    assert [agent.value(1, step=step) for step in (1, 5, 9)] == pytest.approx(expected, abs=0.6)


@pytest.mark.parametrize(("ending", "value"), [("terminated", KEPT), ("truncated", 10)])
def test_only_a_termination_is_a_horizon(ending, value, tmp_path):
    agent = trained(tmp_path, "dqn", partial(Machine, 8.0, ending))
    assert agent.logits(0) == pytest.approx([value, 8], abs=0.5)


@pytest.mark.parametrize(
    ("env", "horizons"),
    [(partial(Counter, 7, blind=True), [7]), (partial(Counter, 7), []), ("CartPole-v1", [])],
)
def test_none_is_found_where_the_observation_shows_the_end(env, horizons):
    worker, learner = parts("a2c", env, envs_per_worker=16, unroll=32)
    rounds(worker, learner, 6)
    assert list(learner.model.horizons.values()) == horizons


def test_wide_and_narrow_batches_are_counted_alike():
    rng = np.random.default_rng(0)
    first, live = rng.random((9, 300, 1)) < 0.2, rng.random((8, 300, 1)) < 0.8
    start = rng.integers(50, size=(300, 1))
    narrow = count_steps(start[:20], first[:, :20], live[:, :20])
    np.testing.assert_array_equal(count_steps(start, first, live)[:, :20], narrow)
    assert not narrow[first[:, :20]].any() and narrow.max() > 8


class Battle(gymnasium.Env):
    """It ends after 13 to 28 steps."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(13, 29)
        return 0, {}

    def step(self, action):
        self.left -= 1
        return 0, 0.0, not self.left, False, {}


def test_the_first_episodes_to_end_are_no_pile_while_the_others_go_on():
    worker, learner = parts("ppo", Battle, envs_per_worker=128, unroll=16, minibatch=2048, epochs=1)
    rounds(worker, learner, 4)
    assert not learner.model.horizons
