"""A narrowed range is learned in, stored, and the same wherever the policy acts."""

import numpy as np
import onnxruntime
import pytest

import rollick
from policies.errors import UsageError
from rollick.demos import file
from rollick.store import checkpoints
from rollick.tools.export import export
from tests.helpers import assert_same, metrics, only, parts, train
from tests.starts import Dose

FAST = {"envs_per_worker": 8, "unroll": 16, "minibatch": 64, "lr": 5e-3, "gamma": 0.0}


def range_of(run):
    return checkpoints.latest(run).env_spec.spec_of(None).range.ravel()


def doses(run):
    agent = rollick.load(run)
    return [agent.act(np.float32([need]), greedy=True)[0].item() for need in (0.01, 0.03)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(run := tmp_path_factory.mktemp("range") / "run", "ppo", Dose, 5000, **FAST)
    return run


def test_ppo_finds_a_dose_that_is_a_thousandth_of_the_bound(run):
    assert range_of(run)[1] < 0.2
    assert doses(run) == pytest.approx([0.01, 0.03], abs=0.003)


def test_sac_finds_it_too(tmp_path):
    train(tmp_path / "run", "sac", Dose, 4000, **FAST, updates_per_step=0.25)
    assert doses(tmp_path / "run") == pytest.approx([0.01, 0.03], abs=0.003)


def test_the_trial_counts_as_steps_and_repeats(tmp_path):
    Dose.taken = 0
    worker, learner = parts("ppo", Dose)
    assert learner.steps == Dose.taken > 0
    _, again = parts("ppo", Dose)
    assert again.model.policies["group_0"].spec.range.tolist() == (
        worker.env_spec.spec_of(None).range.tolist()
    )


def test_the_warmup_follows_the_trial():
    worker, learner = parts("td3", Dose, warmup=100, unroll=32, action_noise=0.001)
    batch = only(worker.collect(learner.weights())[0])
    assert batch.continuous[batch.live].std() > 0.4


def test_a_trial_that_changes_nothing_leaves_the_very_same_run(tmp_path):
    for name in ("auto", "bounds"):
        given = {"env_args.high": 0.05, "action_range": name, "epochs": 1}
        train(tmp_path / name, "ppo", Dose, 3100, **FAST, **given)
    assert_same(*(checkpoints.latest(tmp_path / n).learner["model"] for n in ("auto", "bounds")))


def test_evaluation_recording_and_export_act_as_the_agent_does(run, tmp_path):
    scores = rollick.record(run, 20, tmp_path / "demos", greedy=True)
    assert scores["return_mean"] > -0.003
    env_spec, tracks = file.read(tmp_path / "demos")
    spec, agent = env_spec.spec_of(None), rollick.load(run)
    assert spec.range.ravel().tolist() == [0, 30]
    needs = np.float32([track.obs["observation"][0] for track in tracks])
    wanted = np.float32([agent.act(need, greedy=True)[0] for need in needs])
    recorded = [spec.decode(track.continuous, track.discrete)[0] for track in tracks]
    np.testing.assert_allclose(recorded, wanted, atol=1e-5)

    # A run with another range reads the same doses.
    given = {"bc.demos": str(tmp_path / "demos"), "action_range": [0, 1]}
    shown = parts("ppo", Dose, **given)[1].cloning.data.demos["group_0"]
    np.testing.assert_allclose((shown.continuous[shown.live] + 1) / 2, wanted, atol=1e-5)


@pytest.mark.cluster
def test_an_exported_policy_has_the_range(run, tmp_path):
    export(str(run), str(tmp_path / "policy.onnx"), greedy=True)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (found,) = session.run(["action"], {"observation": np.float32([[0.01], [0.03]])})
    assert found.ravel() == pytest.approx(doses(run), abs=1e-6)


def test_resuming_and_starting_from_it_keep_the_range(run, tmp_path):
    still = {"lr": 1e-12, "observation_statistics": "freeze"}
    train(other := tmp_path / "other", "ppo", Dose, 50, start_from=run, **still)
    rollick.resume(other, steps=100)
    assert range_of(other).tolist() == range_of(run).tolist()
    assert doses(other) == pytest.approx(doses(run)) and metrics(other)[-1]["return_mean"] > -0.02
    with pytest.raises(UsageError, match="`action_range` cannot change"):
        rollick.resume(other, steps=200, settings={"action_range": [0, 1]})


def test_a_range_holds_all_that_was_demonstrated(tmp_path):
    rollick.record(lambda obs: [2.0], 3, tmp_path / "demos", env=Dose)
    learner = parts("sac", Dose, **{"bc.demos": str(tmp_path / "demos")})[1]
    assert learner.model.policies["group_0"].spec.range.ravel() == pytest.approx([0, 2], abs=1e-4)


@pytest.mark.parametrize("given", [[0, 31], [1, 1], [[0, 0], [1, 1]], [0], "wide", ["a", 1]])
def test_a_bad_range_is_refused(given):
    with pytest.raises(UsageError, match="action_range"):
        parts("ppo", Dose, action_range=given)


def test_a_mean_far_beyond_a_bound_comes_back():
    given = {"env_args.high": 0.04, "action_range": "bounds", "std_start": 0.2}
    worker, learner = parts("ppo", Dose, **FAST, **given, epochs=2)
    learner.model.policies["group_0"].head.last.bias.data.fill_(-2.5)
    for _ in range(80):
        learner.learn(rollout := worker.collect(learner.weights())[0])
    batch = only(rollout)
    assert batch.reward[batch.live].mean() > -0.01  # at the bound it is -0.02
