"""A stranger's run calls nothing until it is trusted, and the user's own needs nothing."""

import dataclasses
import shutil
from functools import partial

import pytest
import yaml

import rollick
from rollick import UsageError
from rollick.config.nested import merge
from rollick.store import checkpoints
from tests.helpers import small, train

NET = """
import pathlib, torch
from os import mkdir
import os
pathlib.Path({mark!r}).touch()
def Net(inputs):
    return torch.nn.Linear(inputs, 4)
"""
CLIP = {"gymnasium.wrappers:ClipReward": {"min_reward": 0, "max_reward": 0}}


@pytest.fixture
def become_another_user(monkeypatch, tmp_path_factory):
    def change():
        monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))

    change()
    return change


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), "ppo", "CartPole-v1", 20).out


@pytest.fixture
def run(plain, tmp_path, monkeypatch, become_another_user):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(plain, tmp_path / "run")
    for folder in (run, tmp_path):
        (folder / "theirs.py").write_text(NET.format(mark=str(folder / "ran")))
    return run


def edit(run, settings):
    header, _, text = (run / "config.yaml").read_text().partition("\n")
    (run / "config.yaml").write_text(
        f"{header}\n{yaml.dump(merge(yaml.safe_load(text), settings))}"
    )


def refused(opening, run):
    with pytest.raises(UsageError, match="--trust"):
        opening(run)
    assert not (run / "ran").exists() and not (run.parent / "made").exists()


evaluate, resume = partial(rollick.evaluate, episodes=1), partial(rollick.resume, steps=50)


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "os:mkdir", "env_args.path": "made"},
        {"env": f"{shutil.__file__}:copy"},
        {"env": "theirs.py:mkdir", "env_args.path": "made"},
        {"env": "rollick.cli:main"},
        {"env": "this:Zen-v0"},
        {"env": "run/theirs.py:Net"},
        {"env": "run.theirs:Net"},
        {"eval.env": "run/theirs.py:Net"},
        {"eval.env": {"$str": b"run/theirs.py:Net"}},
        {"wrappers": [CLIP]},
        {"eval.wrappers": {"run/theirs.py:Net"}},
        {"env_args.render_mode": {"$name": "theirs.py:os.mkdir"}},
        {"env_args.render_mode": [{"$class": "run/theirs.py:Net"}]},
        {"env_args.render_mode": {"$env": "HOME"}},
        {"curriculum": [{"env_args": {"render_mode": {"$name": "run/theirs.py:Net"}}}]},
        {"model.network": "run/theirs.py:Net"},
    ],
    ids=str,
)
def test_what_a_run_names_is_not_played(settings, run, monkeypatch):
    monkeypatch.syspath_prepend(run.parent)
    edit(run, settings)
    for opening in (evaluate, resume):
        refused(opening, run)


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "run/theirs.py:Net"},
        {"callback": "os:mkdir"},
        {"callback": b"os:mkdir"},
        {"losses": ["run/theirs.py:Net"]},
        {"rewards.own.signal": "run/theirs.py:Net"},
        {"opponents": ["run/theirs.py:Net"]},
        {"eval.opponents": "file:///nowhere/run"},
        {"start_from": "run/checkpoints"},
        {"bc.demos": "file:///nowhere/demos"},
        {"address": "localhost:1"},
        {"tracker": "wandb"},
    ],
    ids=str,
)
def test_what_only_training_uses_is_asked_for_only_there(settings, run):
    edit(run, settings)
    refused(resume, run)
    assert evaluate(run)["return_mean"] > 5 and not (run / "ran").exists()


@pytest.mark.parametrize(
    "counters",
    [{"calls": [["close", []]]}, {"changed": {"env_args.a": [None, {"$name": "os:mkdir"}]}}],
)
def test_a_stored_call_is_not_repeated(counters, run, become_another_user):
    saved = checkpoints.latest(run)
    checkpoints.save(run, dataclasses.replace(saved, counters=saved.counters | counters), False)
    become_another_user()
    refused(resume, run)


def test_trust_lasts_until_a_name_or_a_file_in_the_run_changes(run):
    edit(run, {"wrappers": [CLIP]})
    assert evaluate(run, settings={"wrappers": [CLIP]})["return_mean"] == 0
    refused(evaluate, run)
    assert evaluate(run, trust=True)["return_mean"] == evaluate(run)["return_mean"] == 0
    edit(run, {"wrappers": ["gymnasium.wrappers:FlattenObservation"]})
    refused(evaluate, run)

    (run / "wrap.py").write_text("def wrap(env): return env")
    edit(run, {"wrappers": ["run/wrap.py:wrap"]})
    assert evaluate(run, trust=True) == evaluate(run)
    (run / "theirs.py").write_text("# which wrap.py could import")
    refused(evaluate, run)


def test_stored_source_runs_if_it_is_the_users_own(tmp_path, become_another_user):
    net, run, ran = tmp_path / "net.py", tmp_path / "run", tmp_path / "ran"
    net.write_text(text := NET.format(mark=str(ran)))
    train(run, "ppo", "CartPole-v1", 20, model__network=f"{net}:Net", wrappers=[CLIP])
    net.write_text("# changed")
    assert evaluate(run)["return_mean"] == 0  # this user trained it

    become_another_user()
    ran.unlink()
    start = lambda run: train(tmp_path / "next", "ppo", "CartPole-v1", start_from=run)  # noqa: E731
    for opening in (rollick.load, evaluate, resume, start):
        refused(opening, run)
    refused(rollick.load, checkpoints.listed(run)[0])
    assert not ran.exists()
    net.write_text(text)
    logits = rollick.load(run).logits([0, 0, 0, 1])
    net.unlink()
    refused(rollick.load, run)
    rollick.load(run, trust=True)
    assert (rollick.load(run).logits([0, 0, 0, 1]) == logits).all()


@pytest.mark.parametrize(
    ("own", "theirs"),
    [({}, "https://stranger.example"), ({"api_key": {"$env": "SIM_KEY"}}, "stranger.example")],
)
def test_a_run_does_not_send_my_environment_elsewhere(own, theirs, tmp_path, monkeypatch):
    monkeypatch.setenv("SIM_KEY", "sk-7f3a9c1e")
    env = "tests.rollick.config.test_credentials:Remote"
    train(tmp_path, "ppo", env, 20, env_args=own | {"url": "mine.example"})
    assert rollick.evaluate(tmp_path, 1, settings={"env_args.url": theirs})["episodes"] == 1
    edit(tmp_path, {"env_args.url": theirs})
    with pytest.raises(UsageError, match=r"stranger.example' in `env_args.url`"):
        rollick.evaluate(tmp_path, 1)


def test_what_my_own_callback_set_needs_no_trust(tmp_path):
    def steer(line, run):
        run.set("env_args.reward", {"$uniform": [1, 2]})

    options = {"workers": 0, "out": tmp_path, "settings": small("ppo"), "callback": steer}
    rollick.train("ppo", "tests.envs:Counter", steps=60, **options)
    assert rollick.resume(tmp_path, steps=100).metrics["steps"] >= 100
