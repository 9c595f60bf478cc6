"""A wrapper's running statistics are not saved, so it is refused wherever it sits."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import rollick
from rollick import UsageError
from tests.helpers import train


def cartpole():
    return gymnasium.make("CartPole-v1")


def normalized():
    return wrappers.TimeLimit(wrappers.NormalizeObservation(cartpole()), 9)


class Scaled(gymnasium.ObservationWrapper):
    def __init__(self, env, rate, applies=True):
        super().__init__(env)
        self.mean, self.std, self.rate, self.applies = np.ones(4), np.ones(4), rate, applies

    def observation(self, obs):
        self.mean += self.rate * (obs - self.mean)
        return ((obs - self.mean) / self.std).astype(np.float32) if self.applies else obs


class Extremes(gymnasium.ObservationWrapper):
    low = None

    def observation(self, obs):
        self.low = obs if self.low is None else np.minimum(self.low, obs)
        return obs - self.low


class Holder(gymnasium.Env):
    def __init__(self):
        self.sim = normalized()


class VecNormalize:
    """The attributes of Stable-Baselines3's."""

    num_envs, step_async, training, norm_obs = 2, None, True, True

    def __init__(self):
        self.venv, self.obs_rms = SyncVectorEnv([cartpole] * 2), {}

    def close(self):
        self.venv.close()


@pytest.mark.parametrize(
    ("env", "settings", "name"),
    [
        (normalized, {}, "NormalizeObservation"),
        (cartpole, {"wrappers": ["gymnasium.wrappers:NormalizeReward"]}, "NormalizeReward"),
        (cartpole, {"eval.wrappers": [wrappers.NormalizeObservation]}, "NormalizeObservation"),
        (lambda: SyncVectorEnv([normalized] * 3), {}, "NormalizeObservation"),
        (lambda: SyncVectorEnv([lambda: Scaled(cartpole(), 0.1)] * 3), {}, "Scaled"),
        (lambda: Extremes(cartpole()), {}, "Extremes"),
        (Holder, {}, "NormalizeObservation"),
        (lambda: AsyncVectorEnv([normalized]), {}, "NormalizeObservation"),
        (lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([cartpole])), {}, "NormalizeReward"),
        (lambda: VecNormalize(), {}, "VecNormalize"),
        (lambda: wrappers.TimeLimit(Scaled(cartpole(), 0.1), 9), {}, "Scaled"),
    ],
)
def test_running_statistics_are_refused(env, settings, name, tmp_path):
    with pytest.raises(UsageError, match=f"The wrapper {name} scales by running statistics"):
        train(tmp_path / "run", "ppo", env, **settings)
    assert not (tmp_path / "run").exists()


def frozen():
    env = wrappers.NormalizeObservation(cartpole())
    env.obs_rms.mean, env.update_running_mean = np.ones(4, np.float32), False
    return env


@pytest.mark.parametrize(
    ("env", "shift"),
    [(frozen, 1), (lambda: Scaled(cartpole(), 0), 1), (lambda: Scaled(cartpole(), 0.1, False), 0)],
)
def test_statistics_that_are_fixed_or_only_kept_are_left_alone(env, shift):
    expected = cartpole().reset(seed=3)[0] - shift
    np.testing.assert_allclose(rollick.make_env(env).reset(seed=3)[0], expected, rtol=1e-5)
