import dataclasses
import sys
from pathlib import Path
from typing import Literal, Optional

import gymnasium
import numpy as np
import pytest

import rollick
from docs.settings_reference import page
from rollick import UsageError
from rollick.algorithms import resolve
from rollick.config import arguments
from rollick.config.env_schema import EnvSettings
from rollick.config.files import read_assignment, read_settings
from rollick.config.nested import merge
from rollick.loading.env_settings import choose_env
from rollick.loading.stored_run import apart_from_seed
from rollick.training.plan import make_plan
from rollout.envs.draws import OneOf
from tests.helpers import ROOT, train

CLEAN = "algo: ppo\nlr: 0.0003\nsteps: 1000000\nmodel:\n  hidden: [8, 8]\nout: née ici/a b\n"


def checked(tmp_path, content):
    path = tmp_path / "my réglages.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return resolve.check(merge(read_settings(path)))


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
        *(
            CLEAN.replace("1000000", n)
            for n in ("1M", "1000k", "1,000,000", "1 000 000", "1.000.000")
        ),
        CLEAN.replace("ppo", "ppo\xa0").replace("8, 8", "008, 08"),
        CLEAN + "eval:\nenv_args:\nwrappers:\nrewards:\n  rnd: false\n",
        CLEAN + "overlap: on\ncenter_values: no\ncheckpoint_every_s: 1:00\n",
    ],
)
def test_a_file_as_people_write_it_equals_a_clean_one(content, tmp_path):
    assert checked(tmp_path, content).model_dump() == checked(tmp_path, CLEAN).model_dump()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("  hidden", "\thidden"), r"réglages.yaml, line 5: .*not tabs"),
        (CLEAN + "lr: 1\n", r"réglages.yaml, line 7: `lr` is given twice"),
        (CLEAN + "model.hidden: [4]\n", "`model.hidden` both nested and dotted"),
        ("a: &a [*a]", "line 1: aliases"),
        ("a: " + "[" * 5000, "nests more than 20 deep"),
        ("# " + "x" * 200_000, "over 100,000 bytes"),
        (CLEAN.replace("lr: ", "lr:\xa0"), r"line 2: 'lr:\\xa00.0003': it has a no-break space"),
        (CLEAN.replace("lr: ", "lr\xa0: "), r"line 2: 'lr\\xa0' has a no-break space"),
        (CLEAN.replace("  hidden", "\xa0\xa0hidden"), "line 5: .* has a no-break space"),
        (CLEAN.replace("lr: ", "lr:"), "line 2: 'lr:0.0003': put a space after the colon"),
        (CLEAN.replace("algo: ", "algo = "), "line 1: 'algo = ppo': write `key: value`"),
        (CLEAN.replace("8]", "8"), r"line 5: .*8, 8': .*not closed"),
        (CLEAN + "---\n", "line 7: '---': `---` begins a second document"),
        (CLEAN + 'start_from: "C:\\Users"', "line 7: .*Use single quotes"),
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
        ("trpo", {}, "For a policy gradient, use ppo"),
        ("ppo", {"device": "gpu"}, "For a GPU, write 'cuda'"),
        ("ppo", {"lr_schedule": None}, "For no schedule, write 'constant'"),
        ("ppo", {"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ("ppo", {"model.memory": False}, "For no memory, write 'none'"),
        ("ppo", {"model.image_layout": {"a": "tabel"}}, "`model.image_layout.a` .* is 'table'"),
        ("ppo", {"rewards.rnd": 0.5}, "rewards.rnd.weight, or turn it off with false"),
        ("ppo", {"steps": "1.500"}, "such as 1500"),
        ("ppo", {"steps": "100.000"}, "such as 100000"),
        ("ppo", {"checkpoint_every_s": "5m"}, "it should be a number"),
        ("ppo", {"env_args.a": 1, "env_args.a.b": 2}, "`env_args.a` is 1, which has no key `b`"),
        ("ppo", {"env_args.max_episode_steps": 1.5}, "it should be a whole number"),
        ("ppo", {"gama": 0.9}, "no setting `gama`. Did you mean `gamma`"),
        ("ppo", {"model": {"hiden": [8]}}, "`model.hiden`. Did you mean `model.hidden`"),
        ("ppo", {"modle.memory": "gru"}, "`modle.memory`. Did you mean `model.memory`"),
        ("ppo", {"learning_rate": 0.1}, "Did you mean `lr`"),
        ("ppo", {"batch_size": 64}, "Did you mean `minibatch`"),
        ("ppo", {"policy_kwargs": {"net_arch": [8]}}, "Did you mean `model.hidden`"),
        ("dqn", {"target_update_interval": 9}, "Did you mean `target_every`"),
        ("ppo", {"n_step": 3}, "`n_step` means nothing to ppo"),
        ("dqn", {"epochs": 3}, "`epochs` means nothing to dqn"),
        ("ppo", {"model.memory": "lsmt"}, "The nearest is 'lstm'"),
        ("ppo", {"gamma": 1.5}, "`gamma` cannot be 1.5: .*less than or equal to 1"),
        ("ppo", {"lr": lambda left: left}, "with `lr_schedule`"),
        ("ppo", {"callback": print}, r"train\(callback="),
        ("ppo", {"wrappers": [{"a.py:A": None, "size": 3}]}, "indented under it"),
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
        ("Taxi-v1", "The nearest is 'Taxi-v"),
        ("nowhere:Thing-v0", "needs the module 'nowhere'"),
        ("mpe2.simple_sprad_v4:env", "The nearest is 'mpe2.simple_spread_v4'"),
        ("mpe2.simple_spread_v4", "as mpe2.simple_spread_v4:NAME"),
        ("mpe2:simple_spread_v4", "as mpe2.simple_spread_v4:NAME"),
        ("mpe2.simple_spread_v4.env", "as mpe2.simple_spread_v4:env"),
        ("sims.v1/Thing-v0", "There is no environment"),
        ("./sims/sim:Env", "as ./sims/sim.py:Env"),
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


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("json:Env", "Write json.py:Env"),
        ("my_sim:Env", "Write my_sim.py:Env"),
        ("docs:Env", "folder"),
    ],
)
def test_a_file_that_is_named_as_a_module_gets_advice(env, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [one for one in sys.path if one])
    for name in ("json.py", "my_sim.py"):
        (tmp_path / name).touch()
    with pytest.raises(UsageError, match=message):
        rollick.make_env(env)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("FrozenLake8x8-v1", r"has observation with \[16\] choices, and this .* \[64\] choices"),
        ("CartPole-v1", r"this has observation with shape \(4,\) and type float32"),
        ("mpe2.simple_spread_v4:env", "has one agent, and this has agents that take turns"),
    ],
)
def test_other_spaces_are_refused_with_the_difference(env, message, tmp_path):
    train(tmp_path, "ppo", "FrozenLake-v1", 10)
    with pytest.raises(UsageError, match=message):
        rollick.evaluate(tmp_path, env=env)


def test_assignments_follow_yaml_except_for_paths():
    assert read_assignment("model.hidden=[64,64]") == {"model.hidden": [64, 64]}
    assert read_assignment("env_args.g=1e1") == {"env_args.g": 10.0}
    assert read_assignment("out=runs/[a]: #1") == {"out": "runs/[a]: #1"}
    assert read_assignment('env="my sim.py:Sim"') == {"env": "my sim.py:Sim"}
    with pytest.raises(UsageError, match="KEY=VALUE"):
        read_assignment("lr")


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("seed=010", 10),
        ("steps=1.1M", 1_100_000),
        ("stop_return=100.000", 100),
        ("address=10.10", "10.10"),
        ("wrappers=[a.py:A, {b.py:B: {c: 1}}]", ["a.py:A", {"b.py:B": {"c": 1}}]),
    ],
)
def test_a_value_is_read_as_it_is_meant(assignment, value):
    found = resolve.check(merge({"algo": "ppo"}, read_assignment(assignment)))
    assert getattr(found, assignment.partition("=")[0]) == value


@dataclasses.dataclass
class Market:
    country: str = "se"
    open: bool = True


class Base:
    def __init__(self, inherited: str = ""): ...


class Typed(Base):
    def __init__(
        self,
        limit: "Optional[int]" = 5,  # noqa: UP045
        unknown: "NotImported" = None,  # noqa: F821
        text: str = "",
        maybe: str | None = "",
        switch: bool = False,
        rate: float = 0.0,
        file: Path | None = None,
        mode: Literal["on", "off"] = "on",
        codes: list[str] = (),
        by_name: dict[str, str] | None = None,
        market: Market | None = None,
        bare=None,
        word="auto",
        version="1.0",
        flag=True,
        count=1,
        **others,
    ): ...


def passed(assignment):
    (value,) = arguments.to_pass("env_args", argument(assignment), Typed).values()
    return value


def argument(assignment):
    return merge(read_assignment(f"env_args.{assignment}"))["env_args"]


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        *[
            (f"text={x}", x)
            for x in ("no", "1.10", "010", "12", "None", "2024-01-01", "1e3", "9,81")
        ],
        *[(f"limit={x}", 1000) for x in ("1e3", "1,000", "1k", "01000")],
        *[(f"{name}=None", None) for name in ("limit", "maybe", "bare", "word", "unknown")],
        *[(f"{name}=no", False) for name in ("switch", "flag")],
        *[(f"{name}=no", "no") for name in ("maybe", "word", "inherited")],
        *[(f"{name}=1.10", 1.1) for name in ("rate", "bare", "word")],
        *[(f"{name}=1.10", "1.10") for name in ("version", "file")],
        ("count=1e3", 1000),
        ("limit='12'", 12),
        ("switch='false'", False),
        ("bare='12'", "12"),
        ("rate=1e3", 1000.0),
        ("rate=-inf", -np.inf),
        ("mode=off", "off"),
        ("codes=[no, 010]", ["no", "010"]),
        ("by_name={a: 1.10}", {"a": "1.10"}),
        ("market={country: no, open: no}", {"country": "no", "open": False}),
        (f"bare={{$class: {__name__}:Market, country: no}}", Market("no")),
        ("text={$choice: [no, se]}", OneOf(["no", "se"])),
        ("bare={$path: 1.10}", Path("1.10")),
        ("bare=(3, 0)", (3, 0)),
        ("bare=9:30", "9:30"),
        ("bare='None'", "None"),
        ("bare='010'", "010"),
        ("bare=#fff", "#fff"),
        ("bare={on: 1, a.b: 2}", {"on": 1, "a.b": 2}),
    ],
)
def test_an_argument_is_read_as_its_parameter_says(assignment, value, caplog):
    assert repr(passed(assignment)) == repr(value) and not caplog.text


@pytest.mark.parametrize(
    "assignment", ["bare=no", "other=010", "rate=9,81", "limit=1.200", "bare={a: [on]}"]
)
def test_an_argument_with_two_meanings_is_refused(assignment):
    with pytest.raises(UsageError, match=r"`env_args\.\w+(\.a)?` is .* in two ways"):
        passed(assignment)


def test_the_limit_of_any_id_is_a_whole_number():
    for written in ("1e3", "1,000"):
        limited = choose_env("CartPole-v1", argument(f"max_episode_steps={written}"), []).source()
        assert repr(limited.spec.max_episode_steps) == "1000"


@pytest.mark.parametrize("name", ["1.10", "2024-01-01", "010", "no"])
def test_a_folder_may_look_like_a_number(name, tmp_path):
    assert checked(tmp_path, f"algo: ppo\nout: {name}").out == name


@pytest.mark.parametrize(("version", "longest"), [(2, None), (3, 100_000)])
def test_the_former_default_limit_is_not_the_users_own(version, longest, tmp_path):
    text = f"# Rollick run folder, format {version}\nalgo: ppo\neval: {{longest: 100000}}"
    assert checked(tmp_path, text).eval.longest == longest


def test_a_config_of_format_1_means_what_it_meant(tmp_path):
    text = "# Rollick run folder, format 1\nalgo: dqn\nseed: 010\nenv_args: {a: 089, b: 1:30}"
    found = checked(tmp_path, text)
    assert (found.seed, found.env_args, found.normalize_rewards) == (
        8,
        {"a": "089", "b": 90},
        False,
    )


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        ("ppo", {"rewards.rnd": None}, "streams that are on: env (weight 1), rnd (weight 0.1)"),
        ("ppo", {"rewards.env": False}, "no reward to learn from"),
        ("ppo", {"model.memory_size": 9}, "`model.memory_size` does nothing without"),
        ("ppo", {"std_start": 0.5}, "`std_start` does nothing without continuous actions"),
        ("a2c", {"target_kl": 0.1}, "`target_kl` does nothing with `epochs` 1"),
        ("apex", {"epsilon_end": 0.1}, "`epsilon_end` does nothing with `exploration` ladder"),
        ("dqn", {"warmup": 500}, "may end without an update"),
        ("dqn", {"warmup": 0, "updates_per_step": 1e-3}, "make no update"),
        ("ppo", {"observation_statistics": "freeze"}, "a new run has no statistics yet"),
    ],
)
def test_the_log_points_out_what_may_not_be_meant(algo, settings, message, tmp_path, caplog):
    caplog.set_level("INFO", "rollick")
    train(tmp_path, algo, "CartPole-v1", 10, **settings)
    assert message in caplog.text


@pytest.mark.parametrize("algo", ["impala", "apex", "sac"])
def test_a_runs_own_config_has_no_setting_that_does_nothing(algo, tmp_path, caplog):
    settings = {"envs_per_worker": 1, "unroll": 4}
    rollick.train(algo, "CartPole-v1", steps=20, workers=0, out=tmp_path / "a", settings=settings)
    rollick.train(settings=read_settings(tmp_path / "a/config.yaml"), out=tmp_path / "b")
    assert "does nothing" not in caplog.text


@pytest.mark.parametrize("algo", ["impala", "a3c"])
def test_large_images_take_one_gradient_step_for_a_batch(algo):
    def make():
        env = gymnasium.make("CartPole-v1")
        space = gymnasium.spaces.Box(0, 255, (84, 84, 3), np.uint8)
        return gymnasium.wrappers.TransformObservation(env, lambda _: space.sample(), space)

    settings = make_plan(resolve.check({"algo": algo, "workers": 0}), make).settings
    assert settings.minibatch == settings.batch == 512 and settings.epochs == 1


def test_an_environment_s_settings_need_no_algorithm():
    found = resolve.check_for_env({"env_args": {"size": 3}, "lr": 0.1, "warmup": 5})
    assert type(found) is EnvSettings and found.env_args == {"size": 3}
    assert resolve.check_for_env({"algo": "QMIX"}).algo == "qmix"
    with pytest.raises(UsageError, match=r"no setting `wrapers`\. Did you mean `wrappers`"):
        resolve.check_for_env({"wrapers": []})


def test_actors_get_the_settings_that_the_run_stores():
    given = {
        "workers": 0,
        "env_args": {"size": (1, 2)},
        "curriculum": [{"env_args": {"size": range(3)}, "until": {"steps": 5}}, {}],
        "eval.env_args": {"size": Path("a")},
        "observation_statistics": "reset",
        "out": "somewhere",
    }
    plan = make_plan(
        resolve.check(merge(given, {"algo": "ppo"})), lambda size: gymnasium.make("CartPole-v1")
    )
    stored = plan.stored_settings()
    assert stored["curriculum"][0]["env_args"] == {"size": {"$range": [0, 3, 1]}}
    assert stored["eval"]["env_args"] == {"size": {"$path": "a"}}
    assert plan.builder().settings.to_dict() == resolve.check(stored).to_dict()
    assert plan.settings.env_args == {"size": (1, 2)}
    assert apart_from_seed(stored) == apart_from_seed(dict(reversed(stored.items())))


def test_the_settings_reference_is_current():
    assert (ROOT / "docs/settings.md").read_text() == page(), "run `make docs`"
