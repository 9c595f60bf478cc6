"""However a run ends, it saves and says why."""

from functools import partial

import numpy as np
import pytest

import rollick
from rollick import checkpoints
from tests.envs import Faulty
from tests.helpers import train


def test_a_fault_ends_the_run_and_keeps_what_was_learned(tmp_path):
    with pytest.raises(rollick.RunError, match="observation holds NaN"):
        train(tmp_path, "ppo", partial(Faulty, "nan", at=20), 200)
    saved = checkpoints.latest(tmp_path).learner
    assert saved["updates"] > 0
    assert all(np.isfinite(array).all() for array in saved["model"].values())
