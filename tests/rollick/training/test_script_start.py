"""`start_from` with a scripted policy."""

import pytest

import rollick
from policies.errors import UsageError
from tests.helpers import ROOT, metrics, only, parts, small, train
from tests.starts import Dose, Offers

TOO_LITTLE, BEST_OFFER = (f"{ROOT}/tests/starts.py:{n}" for n in ("too_little", "best_offer"))
FAST = {"envs_per_worker": 8, "unroll": 16, "minibatch": 64, "lr": 5e-3, "gamma": 0.0}


@pytest.mark.cluster
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_run_begins_at_the_script_and_improves_on_it(algo, tmp_path):
    """The script gets -0.004, and a new policy in this range -0.02."""
    given = {"start_from": TOO_LITTLE, "action_range": [0, 0.06]}
    if algo == "sac":  # its critics must have learned by the time that cloning ends
        given |= {"model.hidden": [32, 32], "updates_per_step": 1, "replay_size": 2000}
    train(run := tmp_path / "run", algo, Dose, 4000, **FAST, **given)
    returns = [line["return_mean"] for line in metrics(run) if line["episodes"]]
    assert min(returns) > -0.0065
    assert rollick.evaluate(run, 50, greedy=True)["return_mean"] > -0.002


@pytest.mark.cluster
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_choices_are_cloned_and_the_recording_counts_as_steps(algo):
    given = {"env_args.rows": 4, "steps": 2000, "epsilon_start": 0.0, "epsilon_end": 0.0}
    given = {key: x for key, x in given.items() if algo == "dqn" or "epsilon" not in key}
    worker, learner = parts(algo, Offers, start_from=BEST_OFFER, unroll=128, **given)
    batch = only(worker.collect(learner.weights())[0])
    best = batch.obs["observation"][:-1, ..., ::3].argmax(-1)
    assert (batch.discrete[..., 0] == best)[batch.live].mean() > 0.75
    assert learner.steps in (100, 150, 200, 250)


def test_with_no_trial_a_script_sets_the_range_that_it_needs(tmp_path):
    train(tmp_path, "ppo", Dose, 2000, start_from=TOO_LITTLE, **FAST)
    assert rollick.evaluate(tmp_path, 50, greedy=True)["return_mean"] > -0.006


def test_logs_set_the_range_that_they_need(tmp_path):
    rollick.record(TOO_LITTLE, 200, data := str(tmp_path / "data"), env=Dose)
    train(tmp_path / "run", "bc", None, 200, data=data, lr=0.01)
    assert rollick.evaluate(tmp_path / "run", 50, env=Dose, greedy=True)["return_mean"] > -0.006


def test_cloning_goes_on_after_a_resume_until_it_has_faded(tmp_path):
    settings = small("sac", start_from=TOO_LITTLE, action_range=[0, 0.06], workers=0)

    def until(steps):
        return {"callback": lambda line: line["steps"] >= steps}

    settings["checkpoint_every_steps"] = 24  # and a line of metrics with each
    first = rollick.train("sac", Dose, steps=1000, out=tmp_path, settings=settings, **until(120))
    second = rollick.resume(tmp_path, env=Dose, **until(200)).metrics
    left = [(one["steps"], one["bc_weight"]) for one in (first.metrics, second)]
    assert (1 - left[0][1]) / left[0][0] == pytest.approx((1 - left[1][1]) / left[1][0])
    assert 0 < left[1][1] < left[0][1]
    rollick.resume(tmp_path, env=Dose, **until(400))
    assert "bc_weight" not in rollick.resume(tmp_path, steps=9000, env=Dose, **until(450)).metrics


def test_the_script_is_stored_by_name_and_needs_trust_once_it_has_changed(tmp_path):
    (run := tmp_path / "run").mkdir()
    (run / "rule.py").write_text("def rule(obs):\n    return obs\n")
    train(run, "ppo", Dose, 100, start_from=f"{run}/rule.py:rule")
    for checkpoint in (run / "checkpoints").iterdir():
        checkpoint.unlink()  # so that resuming plays the script again
    (run / "rule.py").write_text("raise SystemExit('it was run')\n")
    with pytest.raises(UsageError, match=r"rule.py:rule' in `start_from`.*--trust"):
        rollick.resume(run)


@pytest.mark.parametrize(
    ("algo", "given", "message"),
    [
        ("ppo", {"start_from": "random"}, "cannot go with `random`"),
        ("ppo", {"start_from": TOO_LITTLE + "r"}, "nearest is 'too_little'"),
        ("ppo", {"start_from": BEST_OFFER}, "IndexError"),
    ],
)
def test_a_bad_start_is_refused(algo, given, message):
    with pytest.raises((UsageError, rollick.RunError), match=message):
        parts(algo, Dose, **given)
