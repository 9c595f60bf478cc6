import pytest

import rollick
from docs.settings_reference import page
from rollick import UsageError, presets
from rollick.settings_file import read_assignment, read_settings
from rollick.validation import merge
from tests.helpers import ROOT

CLEAN = "algo: ppo\nlr: 0.0003\nsteps: 1000000\nmodel:\n  hidden: [8, 8]\nout: née ici/a b\n"


def checked(tmp_path, content):
    path = tmp_path / "my réglages.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return presets.check(merge(read_settings(path)))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("0.0003", "3e-4").replace("1000000", "1e6"),
        CLEAN.replace("0.0003", "'3E-4'").replace("1000000", "1_000_000"),
        CLEAN.replace("ppo", "PPO") + "stop_return: None\n",
        CLEAN.replace("model:\n  hidden", "model.hidden"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n").rstrip(),
        "---\n# comment\n" + CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
    ],
)
def test_a_file_as_people_write_it_equals_a_clean_one(content, tmp_path):
    assert checked(tmp_path, content).model_dump() == checked(tmp_path, CLEAN).model_dump()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("  hidden", "\thidden"), r"réglages.yaml, line 5: .*not tabs"),
        (CLEAN + "lr: 1\n", r"réglages.yaml, line 7: `lr` is given twice"),
        ("a: &a [*a]", "line 1: aliases"),
        ("a: " + "[" * 5000, "nests more than 20 deep"),
        ("# " + "x" * 200_000, "over 100,000 bytes"),
        ("- ppo", "should hold `key: value` lines"),
        ("algo: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        (CLEAN.encode("latin-1"), "Save it as UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        checked(tmp_path, content)


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        ("pppo", {}, "no algorithm 'pppo'. The nearest is 'ppo'"),
        ("ppo", {"gama": 0.9}, "no setting `gama`. Did you mean `gamma`"),
        ("ppo", {"model": {"hiden": [8]}}, "`model.hiden`. Did you mean `model.hidden`"),
        ("ppo", {"modle.memory": "gru"}, "`modle.memory`. Did you mean `model.memory`"),
        ("ppo", {"learning_rate": 0.1}, "Did you mean `lr`"),
        ("ppo", {"n_step": 3}, "`n_step` means nothing to ppo"),
        ("dqn", {"epochs": 3}, "`epochs` means nothing to dqn"),
        ("ppo", {"model.memory": "lsmt"}, "The nearest is 'lstm'"),
        ("ppo", {"gamma": 1.5}, "`gamma` cannot be 1.5: .*less than or equal to 1"),
        ("ppo", {"lr": "fast"}, "`lr` cannot be 'fast': it should be a number"),
        ("ppo", {"lr": float("nan")}, "`lr` cannot be nan"),
        ("ppo", {"steps": 1.5}, "`steps` cannot be 1.5"),
        ("ppo", {"workers": True}, "it should be a number"),
        ("ppo", {"model.hidden": 64}, r"such as \[64,64\]"),
        ("ppo", {"model.hidden": [10**9]}, "`model.hidden` cannot be 1000000000"),
        ("ppo", {"envs_per_worker": 60_000, "unroll": 60_000}, "is over 16,777,216 rows"),
        ("ppo", {"batch": 100, "envs_per_worker": 4, "unroll": 8}, "The nearest is 96"),
        ("ppo", {"env_args.gravty": 1}, "`env_args` do not fit CartPole-v1"),
        ("dqn", {"burn_in": 4}, "`burn_in` needs `model.memory`"),
    ],
)
def test_bad_settings_are_refused_and_leave_nothing(algo, settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        rollick.train(algo, "CartPole-v1", settings=settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPol-v1", "The nearest is 'CartPole-v1'"),
        ("Taxi-v1", "The nearest is 'Taxi-v4'"),
        ("nowhere:Thing-v0", "needs the module 'nowhere'"),
        ("missing.py:make", "There is no file"),
        (f"{ROOT}/examples/vault.py", "vault.py:make_env"),
        (f"{ROOT}/examples/vault.py:Valut", "The nearest is 'Vault'"),
        (lambda: 3, "It must give one Gymnasium or PettingZoo"),
        (None, "`env` must be"),
    ],
)
def test_an_unknown_environment_is_refused(env, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        rollick.train("ppo", env, out=tmp_path / "run")


def test_assignments_follow_yaml_except_for_paths():
    assert read_assignment("model.hidden=[64,64]") == {"model.hidden": [64, 64]}
    assert read_assignment("env_args.g=1e1") == {"env_args.g": 10.0}
    assert read_assignment("out=runs/[a]: #1") == {"out": "runs/[a]: #1"}
    with pytest.raises(UsageError, match="KEY=VALUE"):
        read_assignment("lr")


def test_the_settings_reference_is_current():
    assert (ROOT / "docs/settings.md").read_text() == page(), "run `make docs`"
