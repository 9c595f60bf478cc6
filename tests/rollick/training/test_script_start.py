"""`start_from` with a scripted policy."""

import pytest

import rollick
from policies.errors import UsageError
from tests.helpers import ROOT, metrics, only, parts, train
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
