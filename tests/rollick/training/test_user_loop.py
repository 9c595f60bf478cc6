"""`rollick.save` makes a run folder of a loop that the user writes."""

import gc
import shutil
import weakref

import numpy as np
import pytest

import rollick
from policies.model import to_arrays
from rollick.store import checkpoints
from rollick.tools.plot import curves
from tests.helpers import ENVS, assert_same, metrics, parts, rounds, train

COUNTER = f"{ENVS}:Counter"


def gradient_rounds(worker, learner, count):
    for _ in range(count):
        rollout, _ = worker.collect(learner.weights())
        learner.apply_gradients(learner.compute_gradients(rollout))


@pytest.mark.parametrize(
    ("algo", "loop"), [("ppo", rounds), ("dqn", rounds), ("a3c", gradient_rounds)]
)
def test_a_loop_saves_again_and_again_and_opens_as_a_run(algo, loop, tmp_path):
    worker, learner = parts(algo, COUNTER)
    out = tmp_path / "run"
    for _ in range(2):
        loop(worker, learner, 3)
        assert rollick.save(learner, out) == rollick.save(learner, str(out)) == out
        for best in False, True:
            assert_same(to_arrays(rollick.load(out, best)._model), to_arrays(learner.model))
    assert checkpoints.latest(out).learner["steps"] == learner.steps
    assert [line["episodes"] for line in metrics(out)] == list(range(6, 37, 6))
    (curve,) = curves([out], "steps", "return_mean")
    assert curve.x.tolist() == list(range(18, 109, 18)) and set(curve.mean) == {3}
    assert len(list(out.glob("events.*"))) == 1

    assert rollick.evaluate(out, 2)["return_mean"] == 3
    assert rollick.record(out, 2, tmp_path / "demos")["episodes"] == 2
    train(tmp_path / "next", algo, COUNTER, start_from=str(out))
    last = rollick.resume(out, steps=200).metrics
    assert last["updates"] > learner.updates > 0 and last["episodes"] > 36


def test_saving_does_not_change_what_the_loop_learns(tmp_path):
    weights = []
    for saves in False, True:
        worker, learner = parts("ppo", "CartPole-v1")
        for _ in range(3):
            rounds(worker, learner, 1)
            if saves:
                rollick.save(learner, tmp_path)
        weights.append(learner.weights().vector)
    np.testing.assert_array_equal(*weights)


def test_each_folder_gets_the_whole_history_and_the_best_that_was_saved_there(tmp_path):
    worker, learner = parts("ppo", COUNTER)
    rounds(worker, learner, 6)
    rollick.save(learner, tmp_path / "a")
    for env in worker.pool.envs:
        env.unwrapped.reward = 0.0
    rounds(worker, learner, 2)
    for name in "ab":
        rollick.save(learner, tmp_path / name)
    assert metrics(tmp_path / "a") == metrics(tmp_path / "b")
    assert [checkpoints.best(tmp_path / name).learner["steps"] for name in "ab"] == [108, 144]
    shutil.rmtree(tmp_path / "a")
    assert metrics(rollick.save(learner, tmp_path / "a")) == metrics(tmp_path / "b")


@pytest.mark.parametrize("other", ["train", "loop", "resume"])
def test_a_folder_that_holds_another_run_is_refused_and_left_alone(other, tmp_path):
    _, learner = parts("ppo", COUNTER)
    if other == "train":
        train(tmp_path, "ppo", COUNTER)
    elif other == "loop":
        rollick.save(parts("ppo", COUNTER)[1], tmp_path)
    else:
        rollick.resume(rollick.save(learner, tmp_path), steps=50)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    for _ in range(2):
        with pytest.raises(rollick.UsageError, match="already holds a run"):
            rollick.save(learner, tmp_path)
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*.*")}


def test_only_a_learner_can_be_saved(tmp_path):
    worker, learner = parts("ppo", COUNTER)
    for given in (worker, tmp_path), (str(tmp_path), learner), ((worker, learner), tmp_path):
        with pytest.raises(rollick.UsageError, match=r"the learner that `rollick\.build` returned"):
            rollick.save(*given)


def test_a_learner_that_the_program_drops_is_freed(tmp_path):
    worker, learner = parts("ppo", COUNTER)
    rollick.save(learner, tmp_path)
    reference = weakref.ref(learner)
    del worker, learner
    gc.collect()
    assert reference() is None
