"""For random spaces and extreme values, the worker, the learner, `Agent` and ONNX agree."""

import copy
from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import rollick
from policies.model import acting_tensors, make_policies, pack, unpack
from policies.parts import follow
from policies.policy import Inputs
from rollick.agent import restore_model
from rollick.store import checkpoints
from rollick.tools.export import export
from tests.envs import draw
from tests.helpers import train
from tests.policies.test_spaces import random_space

LARGEST = float(np.finfo(np.float32).max)
SIZES = [0, 1e-42, 1e-20, 1e-6, 1, 101325, 1.7e9, 1e20, LARGEST / 2]
ROWS = 40


class Extreme(gymnasium.Env):
    """Each float has an offset and a spread of its own, from nothing to float32's largest."""

    def __init__(self, number, discrete):
        rng = np.random.default_rng(number)
        self.observation_space = spaces.Dict(
            vector=spaces.Box(-np.inf, np.inf, (12,)),
            image=spaces.Box(-np.inf, np.inf, (2, 10, 10)),
            other=random_space(rng),
        )
        branches = spaces.MultiDiscrete(rng.choice([2, 3, 200], 3))
        self.action_space = branches if discrete else spaces.Tuple((branches, random_space(rng)))
        self.sizes = {
            name: rng.choice(SIZES, (2, *shape)) * rng.choice([-1, 1], shape)
            for name, shape in {"vector": (12,), "image": (2, 1, 1)}.items()
        }

    def look(self, wild=False):
        """A `wild` observation is far from any that training saw."""
        rng, obs = self.np_random, {"other": draw(self.observation_space["other"], self.np_random)}
        for name, (offset, spread) in self.sizes.items():
            shape = self.observation_space[name].shape
            value = offset + spread * rng.uniform(-1, 1, shape)
            if wild:
                value = np.where(rng.random(shape) < 0.3, 2 * rng.choice(SIZES, shape), value)
            obs[name] = value.astype(np.float32)
        return obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def step(self, action):
        return self.look(), self.np_random.random(), self.np_random.random() < 0.2, False, {}


def trained(number, folder):
    algo = ("ppo", "dqn", "sac")[number % 3]
    env = partial(Extreme, number, algo == "dqn")
    assert train(folder, algo, env, 60, lr=0.01, precision="fp32").metrics["skipped_updates"] == 0
    (env := env()).reset(seed=1)
    return [env.look(wild=row % 2) for row in range(ROWS)]


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("number", range(18))
def test_the_worker_the_learner_and_the_agent_agree(number, tmp_path):
    observations = trained(number, tmp_path)
    model = restore_model(checkpoints.latest(tmp_path))
    ((_, learning),) = copy.deepcopy(model).requires_grad_().policies.items()
    acting = make_policies(model.env_spec, model.config, "fp32", compiled=True)["group_0"]
    unpack(pack(acting_tensors([learning])), acting_tensors([acting]))
    inputs = Inputs({k: torch.from_numpy(a) for k, a in acting.spec.encode(observations).items()})
    torch.set_flush_denormal(True)  # as in the learner
    try:
        expected = learning.forward(inputs)
    finally:
        torch.set_flush_denormal(False)
    with torch.inference_mode():
        found = acting.forward(inputs)
    for name in ("scores", "mean", "log_std"):
        torch.testing.assert_close(
            getattr(found, name), getattr(expected, name), atol=1e-4, rtol=1e-4
        )
    agent, unit = rollick.load(tmp_path), learning.reward_scale.unit.item()
    logits = np.stack([agent.logits(obs) for obs in observations]) / unit
    assert np.isfinite(logits).all()
    np.testing.assert_allclose(logits, expected.scores.detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("number", range(3))
def test_onnx_and_the_agent_agree(number, tmp_path):
    observations = trained(number, tmp_path)
    (path,) = export(tmp_path, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(path)

    def leaves(values, name):
        keys = [int(key) if key.isdigit() else key for key in name.split(".")[1:]]
        return np.array([follow(value, keys) for value in values])

    feed = {
        one.name: leaves(observations, one.name).astype("float32" if "float" in one.type else int)
        for one in session.get_inputs()
    }
    actions = rollick.load(tmp_path).act_batch(observations)[0]
    for output, values in zip(session.get_outputs(), session.run(None, feed), strict=True):
        np.testing.assert_allclose(values, leaves(actions, output.name), atol=1e-4)
