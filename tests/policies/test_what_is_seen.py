"""Observations that differ in the environment differ for the policy."""

import math
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import rollick
from policies.backends import compiled
from policies.model import use_kernels
from policies.networks.encoders import ImageEncoder, VectorEncoder
from policies.parts import BadValue, Part
from policies.roles import Roles
from policies.spaces import read_spec
from rollick.tools.export import export
from tests.helpers import train


class Cue(gymnasium.Env):
    """One step, which pays 1 for naming the cue that `show(cue, rng)` holds."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, show):
        self.observation_space, self.show = space, show

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.show(self.cue, self.np_random), {}

    def step(self, action):
        return self.show(self.cue, self.np_random), float(action == self.cue), True, False, {}


def learns(out, env, algo="ppo", **settings):
    train(out, algo, env, 600, lr=0.01, **settings)
    return rollick.evaluate(out, 40, env=env)["return_mean"] == 1


def box(shape, dtype):
    return (
        spaces.Box(0, 255, shape, dtype) if dtype == np.uint8 else spaces.Box(0, 4e18, shape, dtype)
    )


def table(shape, dtype, large):
    def show(cue, rng):
        values = np.zeros(shape, dtype)
        values[0, 0, :2] = large * rng.uniform(0.5, 1), cue
        return values

    return partial(Cue, box(shape, dtype), show)


def test_a_small_feature_beside_a_large_one_in_a_box_of_three_axes(tmp_path):
    assert learns(tmp_path, table((3, 4, 5), np.float32, 1000))


@pytest.mark.parametrize(("shape", "dtype"), [((3, 4, 5), np.uint8), ((2, 10, 10), np.float32)])
def test_entries_that_are_no_pixels_each_get_their_own_scale(shape, dtype):
    env = table(shape, dtype, 255)()
    spec = read_spec((None,), env.observation_space, env.action_space)
    x = torch.from_numpy(spec.encode([env.reset(seed=n)[0] for n in range(50)])["observation"])
    encoder = ImageEncoder(spec.parts[0], convolve=True, clip=True)
    encoder.observe(x, torch.ones(50, dtype=torch.bool))
    np.testing.assert_allclose(encoder(x)[:, 0, 0, :2].std(0, correction=0), 1, 1e-4)


def clock(start, dtype, shape=(1,)):
    return partial(Cue, box(shape, dtype), lambda cue, _: np.full(shape, start + 30 * cue, dtype))


@pytest.mark.parametrize(
    ("algo", "start", "dtype", "shape", "settings"),
    [
        ("dqn", 1_700_000_000_000_000, np.int64, (1,), {}),
        ("ppo", 1.7e9, np.float64, (3, 3, 3), {}),
        ("ppo", 1.7e12, np.float64, (2, 1), {"model__sets": ["observation"]}),
    ],
)
def test_large_numbers_are_centred_before_they_are_rounded(
    algo, start, dtype, shape, settings, tmp_path
):
    assert learns(tmp_path, clock(start, dtype, shape), algo, **settings)


def test_an_exported_file_takes_large_numbers_as_float64(tmp_path):
    assert learns(tmp_path, clock(1.7e9, np.float64))
    session = onnxruntime.InferenceSession(*export(tmp_path, tmp_path / "a.onnx", greedy=True))
    times = 1.7e9 + np.array([[0], [30]])
    assert session.run(None, {"observation": times})[0].tolist() == [0, 1]
    assert rollick.load(tmp_path).act_batch(times, greedy=True)[0] == [0, 1]


def test_only_large_numbers_are_kept_wide_and_merged_ones_are_refused():
    def part(dtype, first):
        roles = Roles().with_examples(np.array([first], dtype))
        return read_spec((None,), box((1,), dtype), Cue.action_space, roles=roles).parts[0]

    assert part(np.float64, 5).dtype == part(np.float32, 1e9).dtype == "float32"
    nanoseconds = part(np.int64, 17 * 10**17)
    assert np.ptp(nanoseconds.encode([[17 * 10**17], [17 * 10**17 + 2**20]])) == 2**20
    with pytest.raises(BadValue, match="cannot tell apart"):
        nanoseconds.encode([[17 * 10**17], [17 * 10**17 + 30]])


@pytest.mark.parametrize("legacy", [False, True])
def test_tails_are_squashed_alike_in_torch_and_c(legacy):
    encoder = VectorEncoder(replace(Part("x", (), "vector", (5,), "float32"), legacy=legacy))
    encoder.normalizer.scale.fill_(10)
    x = np.float32([[0.3, 1, math.e, -(math.e**2), 3e38]])
    wanted = [[3, 10, 10, -10, 10]] if legacy else [[3, 10, 20, -30, 897.228]]
    np.testing.assert_allclose(encoder(torch.from_numpy(x)), wanted, 1e-5)
    if not compiled.obstacle():
        use_kernels(encoder)
        np.testing.assert_allclose(encoder(torch.from_numpy(x)), wanted, 1e-5)


def worded(words):
    space = spaces.Dict(cue=spaces.Discrete(2), mission=spaces.Text(5))
    return Cue(space, lambda cue, _: {"cue": cue, "mission": words[cue]})


def test_text_may_be_constant_in_each_stage_and_is_refused_if_it_varies(tmp_path):
    stages = [{"until": {"steps": 30}}, {"env_args": {"words": "bb"}}]
    train(tmp_path / "a", "ppo", worded, env_args={"words": "aa"}, curriculum=stages)
    with pytest.raises(rollick.RunError, match=r"\['mission'\] was '.' and is now '.'"):
        train(tmp_path / "b", "ppo", worded, env_args={"words": "ab"})


class Origin(gymnasium.Env):
    """Two points in any order, and a row of padding. The point at the origin pays."""

    observation_space, action_space = spaces.Box(-1, 1, (3, 2)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.best, other, padding = self.np_random.permutation(3)
        self.points = np.zeros((3, 2), np.float32)
        self.points[other] = self.np_random.uniform(0.5, 1, 2)
        return self.points, {"action_mask": np.arange(3) != padding}

    def step(self, action):
        return self.points, float(action == self.best), True, False, {}


def test_the_mask_makes_a_row_of_zeros_an_item(tmp_path):
    assert learns(tmp_path, Origin, model__pick="observation")
