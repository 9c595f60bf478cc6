import runpy

import numpy as np
import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize(("least", "most", "melts"), [(0.2, 0.4, False), (0.9, 1.0, True)])
def test_the_three_forms_play_the_same_episodes(forms, least, most, melts):
    plain, compiled, batched = forms["Rod"](), forms["CompiledRod"](), forms["Rods"](1)
    rng = np.random.default_rng(0)
    first = batched.reset(seed=0)[0]
    for seed in (0, None):
        np.testing.assert_array_equal(first[0], plain.reset(seed=seed)[0])
        np.testing.assert_array_equal(first[0], compiled.reset(seed=seed)[0])
        terminated = truncated = False
        while not (terminated or truncated):
            action = rng.uniform(least, most, 1).astype(np.float32)
            expected = _, _, terminated, truncated = plain.step(action)[:4]
            for found in (compiled.step(action)[:4], batched.step(action[None])[:4]):
                np.testing.assert_allclose(
                    np.concatenate(found, axis=None), np.concatenate(expected, axis=None), 1e-6
                )
        assert (terminated, truncated) == (melts, not melts)
        first, *nothing, _ = batched.step(action[None])
        assert not np.any(nothing)


@pytest.fixture(scope="module")
def forms():
    return runpy.run_path(str(ROOT / "examples/numba_rod.py"))
