import numpy as np
import pytest
import torch
from gymnasium import spaces

from rollout.batch import map_arrays
from rollout.inference import PolicyRunner
from tests.envs import Strict
from tests.helpers import parts

BOX, BRANCHES = spaces.Box(-1, 1, (3,)), spaces.MultiDiscrete([5, 5, 5])
HYBRID = spaces.Tuple((BOX, BRANCHES))
SEEN = spaces.Dict(near=spaces.Box(-1, 1, (2, 3)), far=spaces.Box(-1e6, 1e6, (19,)))


@pytest.mark.usefixtures("instructions")
@pytest.mark.parametrize(
    ("algo", "action", "mask"),
    [
        ("ppo", spaces.Discrete(2), None),
        ("ppo", BOX, None),
        ("ppo", HYBRID, "info"),
        ("dqn", BRANCHES, "info"),
        ("apex", spaces.Discrete(17), None),
        ("sac", BRANCHES, "method"),
        ("sac", HYBRID, "info"),
        ("r2d2", BRANCHES, "info"),
    ],
)
def test_the_kernels_play_what_the_plain_worker_plays(algo, action, mask, monkeypatch):
    settings = {"envs_per_worker": 19} | ({} if algo == "ppo" else {"warmup": 0})
    settings |= {"epsilon_start": 0.5} if algo == "dqn" else {}
    (fast, learner), (plain, _) = (
        parts(algo, lambda: Strict(action, mask, SEEN), backend=backend, **settings)
        for backend in ("compiled", "torch")
    )
    for parameter in learner.model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    learner.model.policies["group_0"].encoder.parts[1].normalizer.center.normal_()
    wanted, _ = plain.collect(learner.weights())
    monkeypatch.delattr(PolicyRunner, "_in_torch")
    found, _ = fast.collect(learner.weights())
    map_arrays(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), found.rows, wanted.rows)
