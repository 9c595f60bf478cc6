"""A mock with the interface of godot-rl 0.8.2's wrapper for Stable-Baselines3."""

import numpy as np
import pytest
from gymnasium import spaces

import rollick
from tests.helpers import only, parts, rounds, train

AGENTS = 3


class Scene:
    """An episode is two steps, and each pays 1 if the agent's action repeats its cue.

    As in that wrapper, the spaces are properties, observations are float64 in a Dict, agents share
    one `info` that has no final observation, and choices count as such only if they are int64.
    """

    observation_space = property(lambda self: spaces.Dict(obs=spaces.Box(-1, 1, (2,))))
    num_envs = property(lambda self: AGENTS)

    def __init__(self, env_path=None, n_parallel=1, seed=0, **kwargs):
        self._is_discrete, self._rng = kwargs["is_discrete"], np.random.default_rng(seed)

    @property
    def action_space(self):
        return spaces.MultiDiscrete([2.0]) if self._is_discrete else spaces.Box(-1, 1, [1])

    def reset(self):
        self._times = np.zeros(AGENTS)
        return self._observe()

    def _observe(self):
        self._cues = self._rng.integers(2, size=AGENTS)
        return {"obs": np.stack([self._cues, self._times], axis=1)}

    def step(self, action):
        assert action.shape == (AGENTS, 1) and (action.dtype == np.int64) == self._is_discrete
        reward = ((action[:, 0] > 0) == self._cues).astype(np.float32)
        self._times = (self._times + 1) % 2
        return self._observe(), reward, self._times == 0, [{}] * AGENTS

    def get_attr(self, attr_name, indices=None):
        if attr_name == "render_mode":
            return [None] * AGENTS
        raise AttributeError(attr_name)

    def _unimplemented(self, *_):
        raise NotImplementedError

    seed = env_method = set_attr = step_async = step_wait = _unimplemented

    def close(self):
        pass


def test_each_agent_is_a_copy_whose_episode_ends_in_a_termination():
    batch = only(rounds(*parts("ppo", Scene, env_args={"is_discrete": True}), 1))
    (obs,) = batch.obs.values()
    cues, times = obs[:-1][batch.live].T
    assert batch.live.shape[1] == AGENTS and times.tolist()[: 2 * AGENTS] == [0, 0, 0, 1, 1, 1]
    np.testing.assert_array_equal(batch.terminated[batch.live], times == 1)
    np.testing.assert_array_equal(batch.reward[batch.live], batch.discrete[batch.live, 0] == cues)


@pytest.mark.parametrize("is_discrete", [True, False])
def test_it_is_trained_and_evaluated_by_its_class(is_discrete, tmp_path):
    train(tmp_path, "ppo", Scene, 800, lr=0.01, env_args={"is_discrete": is_discrete})
    assert rollick.evaluate(tmp_path, 12, greedy=True)["returns"] == [2] * 12
