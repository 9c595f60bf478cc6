"""Checkpoint, then config.yaml, then the call: a run plays the environment that it was told to."""

import dataclasses
import logging
import shutil
from functools import partial

import gymnasium
import numpy as np
import pytest
import yaml

import rollick
from rollick import UsageError
from rollick.config.files import read_assignment, read_settings
from rollick.loading.stored_run import open_run, open_to_resume
from rollick.store import checkpoints
from tests.helpers import cli, small, train


@dataclasses.dataclass
class Traffic:
    vehicles: int = 0
    lanes: tuple = (1, 2)


class Sim(gymnasium.Env):
    """An episode is one step, whose reward shows the arguments."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, level=0, goal=None, config=None, bonus=None, prices=()):
        self.reward = level + 10 * (goal == (3, 0)) + (bonus() if bonus else 0) + np.sum(prices)
        if config:
            config = Traffic(**config) if isinstance(config, dict) else config
            self.reward += 100 * config.vehicles + 1000 * (config.lanes != (1, 2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        return self.np_random.random(1, np.float32), float(self.reward), True, False, {}


class Adding(gymnasium.RewardWrapper):
    def __init__(self, env, amounts=(0.5,)):
        super().__init__(env)
        self.amount = sum(amounts) * isinstance(amounts, tuple)

    def reward(self, reward):
        return reward + self.amount


@pytest.fixture(autouse=True)
def info(caplog):
    caplog.set_level(logging.INFO, "rollick")


def score(run, **options):
    return rollick.evaluate(run, 1, **options)["return_mean"]


def edit(run, old, new):
    text = (run / "config.yaml").read_text()
    assert old in text
    (run / "config.yaml").write_text(text.replace(old, new))


@pytest.fixture
def run(tmp_path):
    train(tmp_path, "ppo", Sim, 20, env_args={"level": 1, "goal": (3, 0)})
    return tmp_path


def test_arguments_come_back_for_evaluate_resume_and_a_new_run(tmp_path, caplog):
    args = {"level": np.float64(1), "goal": (3, 0), "config": Traffic(2)}
    run = tmp_path / "a"
    first = train(run, "ppo", Sim, 20, env_args=args, wrappers=[partial(Adding, amounts=(0.25,))])
    caplog.clear()
    assert first.metrics["return_mean"] == score(run) == 211.25
    assert "goal=(3, 0), config=Traffic(vehicles=2" in caplog.text and "Adding(" in caplog.text
    assert rollick.resume(run, steps=60).metrics["return_mean"] == 211.25
    assert "has changed" not in caplog.text and "changes `env" not in caplog.text
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert rollick.train(settings=config, out=tmp_path / "b").metrics["return_mean"] == 211.25


def test_what_cannot_be_stored_is_named_and_then_asked_for(tmp_path, caplog):
    train(tmp_path, "ppo", Sim, 20, env_args={"level": 1, "bonus": lambda: 20})
    assert "`env_args.bonus` (function) cannot be stored" in caplog.text
    for opening in (score, partial(score, env=Sim), partial(rollick.resume, steps=99, env=Sim)):
        with pytest.raises(UsageError, match=r"could not store `env_args.bonus`"):
            opening(tmp_path)
    rollick.load(tmp_path)
    assert score(tmp_path, settings={"env_args.bonus": lambda: 30}) == 31
    assert score(tmp_path, env=partial(Sim, bonus=lambda: 40)) == 41
    assert score(tmp_path, env=lambda: Sim(7)) == 7


def test_a_wrapper_that_cannot_be_stored_is_asked_for(tmp_path, caplog):
    train(tmp_path, "ppo", Sim, 20, env_args={"level": 1}, wrappers=[lambda env: Adding(env)])
    assert "`wrappers` (<lambda>) cannot be stored" in caplog.text
    for env in (None, Sim, lambda: Sim(1)):
        for opening in (score, partial(rollick.resume, steps=99)):
            with pytest.raises(UsageError, match="could not store `wrappers`"):
                opening(tmp_path, env=env)
    assert score(tmp_path, settings={"wrappers": [Adding]}) == 1.5
    assert score(tmp_path, env=lambda: Adding(Sim(1)), settings={"wrappers": []}) == 1.5


def test_a_stored_value_stays_and_an_edited_one_follows_its_annotation(tmp_path):
    def make(limit: int | None = 0, version: str = ""):
        return Sim({"None": 1, None: 2}[limit] + {1.1: 10, "1.20": 20}[version])

    train(tmp_path, "ppo", make, 20, env_args={"limit": "None", "version": 1.1})
    edit(tmp_path, '"None"', "None")  # as earlier releases wrote this text
    assert score(tmp_path, env=make) == 11
    edit(tmp_path, "version: 1.1", "version: 1.20")
    assert score(tmp_path, env=make, settings=read_assignment("env_args.limit=None")) == 22


def test_the_environment_in_a_call_is_played_as_given(run, monkeypatch):
    for name, kwargs in {"Hard-v0": {"level": 7}, "Plain-v0": {}}.items():
        spec = gymnasium.envs.registration.EnvSpec(name, Sim, kwargs=kwargs)
        monkeypatch.setitem(gymnasium.registry, name, spec)
    asked = [
        None,
        Sim,
        partial(Sim, level=9),
        partial(Sim, 8),
        lambda: Sim(6),
        "Hard-v0",
        "Plain-v0",
    ]
    assert [score(run, env=env) for env in asked] == [11, 11, 19, 18, 6, 17, 11]


def test_the_call_overrides_the_file_which_overrides_the_checkpoint(run, caplog):
    edit(run, "level: 1", "level: 2")
    assert score(run) == score(run, best=True) == 12
    assert "config.yaml changes `env_args.level` from 1 to 2" in caplog.text
    assert rollick.record(run, 1, run / "demos")["return_mean"] == 12
    assert score(run, settings={"env_args.level": 3}) == 13
    assert score(checkpoints.listed(run)[0]) == 11
    edit(run, "  level: 2\n", "")
    assert score(run) == 10 and "removes `env_args.level`" in caplog.text
    with pytest.raises(UsageError, match="`lr` has no effect when a policy only plays"):
        score(run, settings={"lr": 1})


@pytest.mark.parametrize("config", [Traffic(2, (3,)), {"vehicles": 2, "lanes": (3,)}])
def test_a_dotted_key_changes_one_key_of_an_argument(config, tmp_path):
    train(tmp_path, "ppo", Sim, 20, env_args={"config": config}, env_args__config__vehicles=3)
    assert score(tmp_path) == 1300
    assert score(tmp_path, settings={"env_args.config.vehicles": 8}) == 1800
    assert score(tmp_path, settings={"env_args.config": {"vehicles": 8}}) == 800


@pytest.mark.parametrize(
    ("first", "change"),
    [
        ({"env_args.level": 9}, {"settings": {"env_args.level": 5}}),
        ({"env_args.level": 9}, {"env": partial(Sim, level=5)}),
        ({"env": partial(Sim, level=9)}, {"env": partial(Sim, level=5)}),
        ({"env": lambda: Sim(9)}, {"env": lambda: Sim(5)}),
    ],
)
def test_a_best_score_from_another_environment_is_not_the_one_to_beat(first, change, tmp_path):
    settings = small("ppo", env=Sim) | first
    rollick.train("ppo", steps=20, workers=0, out=tmp_path, settings=settings)
    last = rollick.resume(tmp_path, steps=60, **change).metrics
    assert last["return_mean"] == 5 == score(tmp_path, best=True, env=change.get("env"))
    assert checkpoints.best(tmp_path).learner["steps"] == last["steps"]
    if "env" not in first:
        assert score(tmp_path, best=True) == 5


def test_the_same_lambda_again_keeps_the_scores(tmp_path, caplog):
    train(tmp_path, "ppo", lambda: Sim(9), 20)
    rollick.resume(tmp_path, steps=60, env=lambda: Sim(9))
    assert "has changed" not in caplog.text


@pytest.mark.parametrize("prices", [[1 / 3] * 9000, np.full(100_000, 0.03)], ids=["list", "array"])
def test_large_arguments_open_again(prices, tmp_path):
    train(tmp_path / "a", "ppo", Sim, 20, env_args={"prices": prices})
    assert score(tmp_path / "a") == pytest.approx(3000)
    assert read_settings(tmp_path / "a/config.yaml")["env_args"]


def test_a_config_cut_anywhere_gives_the_checkpoints_settings(tmp_path, caplog):
    args = {"level": 125, "goal": (3, 0), "prices": [1.25, 2.25]}
    train(tmp_path, "ppo", Sim, 20, env_args=args, wrappers=[Adding], lr=0.0125)
    whole, expected = (
        (tmp_path / "config.yaml").read_bytes(),
        open_to_resume(tmp_path, None, {})[:2],
    )
    for end in [*range(400), *range(400, len(whole) - 1, 7)]:
        (tmp_path / "config.yaml").write_bytes(whole[:end])
        caplog.clear()
        assert open_to_resume(tmp_path, None, {})[:2] == expected
        assert "The checkpoint's values fill in" in caplog.text


def test_a_deleted_setting_is_filled_in_and_a_bad_one_has_its_line(run, caplog):
    edit(run, "  longest: null\n", "")
    assert score(run) == 11 and "lacks eval.longest" in caplog.text
    edit(run, "eval:\n", "eval:\n  longest: long\n")
    with pytest.raises(UsageError, match=r"config.yaml, line \d+: The setting `eval.longest`"):
        score(run)


def test_a_newer_run_format_is_refused(run):
    edit(
        run,
        run.joinpath("config.yaml").read_text().split("\n")[0],
        "# Rollick run folder, format 9",
    )
    for opening in (rollick.load, rollick.evaluate, rollick.resume):
        with pytest.raises(UsageError, match=r"format 9.*Upgrade Rollick"):
            opening(run)


@pytest.mark.parametrize("fate", ["deleted", "damaged"])
def test_the_best_checkpoint_serves_when_no_other_does(fate, run, caplog):
    done = checkpoints.latest(run).learner["steps"]
    for path in checkpoints.listed(run):
        path.unlink() if fate == "deleted" else path.write_bytes(b"")
    assert score(run) == score(run, best=True) == 11 and "best.msgpack" in caplog.text
    assert rollick.resume(run, steps=done).metrics == {"steps": done}


def test_copies_among_the_checkpoints_are_neither_opened_nor_deleted(run):
    (first,) = checkpoints.listed(run)
    strays = [first.with_name("step-old copy.msgpack"), first.with_stem(f"{first.stem} (1)")]
    for stray in strays:
        shutil.copy(first, stray)
    last = rollick.resume(run, steps=200, settings={"checkpoint_every_steps": 10}).metrics
    assert open_run(run).learner["steps"] == last["steps"] and all(s.exists() for s in strays)


@pytest.mark.parametrize(
    "start", [rollick.resume, lambda out, **how: train(out, "ppo", Sim, 20, **how["settings"])]
)
def test_a_users_config_in_the_run_folder_is_left_alone(start, tmp_path):
    own = f"algo: ppo  # for now\nenv: {__name__}:Sim\nsteps: 20\nworkers: 0\nenv_args.level: 1\n"
    (tmp_path / "config.yaml").write_text(own)
    start(tmp_path, settings=small("ppo", env_args__level=2))
    assert rollick.resume(tmp_path, steps=60).metrics["return_mean"] == score(tmp_path) == 2
    assert (tmp_path / "config.yaml").read_text() == own


@pytest.mark.parametrize("how", ["resume", "start_from"])
def test_observation_statistics_are_reset_once(how, run, tmp_path_factory):
    def seen(run):
        arrays = checkpoints.latest(run).learner["model"]
        return max(array for name, array in arrays.items() if name.endswith("normalizer.count"))

    batch = 12  # half of the 24 rows are final observations
    assert seen(run) == 2 * batch
    if how == "resume":
        rollick.resume(run, steps=2 * batch + 1, settings={"observation_statistics": "reset"})
    else:
        old, run = run, tmp_path_factory.mktemp("next")
        train(run, "ppo", Sim, 1, start_from=old, observation_statistics="reset")
    assert seen(run) == batch
    rollick.resume(run, steps=checkpoints.latest(run).learner["steps"] + 1)
    assert seen(run) == 2 * batch


def test_eval_says_what_it_played_on_standard_error(run):
    done = cli("eval", run, "--json", "--set", "env_args.level=4")
    assert yaml.safe_load(done.stdout)["return_mean"] == 14
    assert "Sim with level=4, goal=(3, 0)" in done.stderr


MODES = """
import enum, gymnasium
class Mode(enum.Enum):
    HARD = 1
def make(mode):
    assert mode is Mode.HARD
    return gymnasium.make("CartPole-v1")
"""


def test_an_arguments_class_follows_the_environments_file_also_to_a_worker(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "modes.py").write_text(MODES)
    old, run = tmp_path / "a/modes.py", tmp_path / "run"
    train(run, "ppo", f"{old}:make", 20, env_args={"mode": {"$name": f"{old}:Mode.HARD"}})
    old.unlink()
    done = cli("resume", run, "--steps", 60, "--workers", 1, "--env", tmp_path / "b/modes.py:make")
    assert done.returncode == 0 and "has changed" not in done.stderr, done.stderr


def test_a_repeated_call_resets_the_statistics_only_once(tmp_path):
    train(tmp_path / "first", "ppo", "CartPole-v1")
    settings = small("ppo", start_from=str(tmp_path / "first"), observation_statistics="reset")
    call = {"workers": 0, "out": tmp_path / "run", "settings": settings, "resume": True}
    for steps in (200, 400):
        done = rollick.train("ppo", "CartPole-v1", steps=steps, **call).metrics["steps"]
    model = checkpoints.latest(tmp_path / "run").learner["model"]
    assert [model[name] for name in model if name.endswith("normalizer.count")] == [done]
