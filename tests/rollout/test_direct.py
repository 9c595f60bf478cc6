"""Steps that go straight into the rollout, against those of the general loop."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from policies.errors import RunError
from rollout.gathering import Gatherer
from tests.envs import Strict
from tests.helpers import assert_same, parts

BOX = spaces.Box(-1, 1, (3,))
SEEN = spaces.Dict(near=spaces.Box(-1, 1, (2, 3)), far=spaces.Box(-9, 9, (4,)))


class Rough(Strict):
    """It gives other types than the usual ones, numbers in `info`, and now and then raises."""

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        if self.np_random.random() < 0.01:
            raise OSError("lost")
        huge = 1e30 if self.np_random.random() < 0.05 else 1
        return obs.tolist(), np.float64(reward * huge), terminated, truncated, {"t": self.time}


def vector_of(make):
    return lambda num_envs: gymnasium.vector.SyncVectorEnv([make] * num_envs)


CASES = {
    "masks": ("ppo", lambda: Strict(spaces.Tuple((BOX, spaces.Discrete(4))), "info"), {}),
    "parts": ("dqn", lambda: Strict(mask="observation", seen=SEEN), {"warmup": 30}),
    "long episodes": ("sac", lambda: Strict(BOX, length=40), {"warmup": 0}),
    "rough": ("ppo", Rough, {}),
    "native": ("ppo", "CartPole-v1", {"vectorize": "native"}),
    "batched parts": ("ppo", vector_of(lambda: Strict(BOX, seen=SEEN)), {}),
    "batched and rough": ("dqn", vector_of(Rough), {"warmup": 30}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_rows_and_the_episodes_are_those_of_the_general_loop(case, monkeypatch):
    algo, env, settings = CASES[case]
    (direct, learner), (general, _) = (parts(algo, env, **settings) for _ in range(2))
    general.gatherer.direct, episodes, crashes = None, 0, 0
    for worker in (direct, general):
        worker.pool._rng = np.random.default_rng(0)  # as on Ray, a crashed one is replaced
    for serial in range(16):
        weights = learner.weights()
        wanted, wanted_stats = general.collect(weights)
        with monkeypatch.context() as patch:
            if weights.steps >= settings.get("warmup", 0):
                patch.delattr(Gatherer, "_step")
            found, stats = direct.collect(weights)
        assert_same(found.rows, wanted.rows)
        assert (found.steps, stats.under_way) == (wanted.steps, wanted_stats.under_way)
        for one, other in zip(stats.episodes, wanted_stats.episodes, strict=True):
            assert one._replace(returns=()) == other._replace(returns=())
            assert one.returns == pytest.approx(other.returns, rel=1e-12)
        episodes, crashes = episodes + len(stats.episodes), crashes + len(stats.crashes)
        learner.learn(found)
        if serial == 7:
            direct.gatherer.cut(), general.gatherer.cut()
    assert episodes > 5 and bool(crashes) == ("rough" in case)


class Spoils(Strict):
    def __init__(self, what, at):
        super().__init__(BOX, length=100)
        self.what, self.left = what, at

    def step(self, action):
        obs, reward, *_ = super().step(action)  # which raises on an action of NaN
        self.left -= 1
        if not self.left:
            obs, reward = (obs * np.nan, reward) if self.what == "observation" else (obs, np.inf)
        return obs, reward, False, False, {}


@pytest.mark.parametrize("at", [3, 8])
@pytest.mark.parametrize("what", ["observation", "reward"])
@pytest.mark.parametrize("batched", [False, True])
def test_a_value_that_is_not_finite_is_refused_before_it_leads_to_an_action(batched, what, at):
    make = lambda: Spoils(what, at)  # noqa: E731
    worker, learner = parts("ppo", vector_of(make) if batched else make)
    with pytest.raises(RunError, match=f"{what} (holds|is) NaN or infinit"):
        worker.collect(learner.weights())
