import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
from statistics import fmean

import pytest
import yaml

from tests.helpers import ENVS, ROLLICK, cli, metrics

NOISY = """
import gymnasium
def make(g):
    print("the simulator says hello")
    return gymnasium.make("Pendulum-v1", g=g)
"""
STUCK = """
import sys, time
from gymnasium.envs.classic_control import CartPoleEnv
class Stuck(CartPoleEnv):
    def step(self, action):
        print("stuck now", file=sys.stderr)
        time.sleep(600)
"""


def test_train_resume_and_eval(tmp_path):
    (tmp_path / "my sim.py").write_text(NOISY)
    (tmp_path / "a.yaml").write_text("algo: PPO\nenv: my sim.py:make\nlr: 1\nseed: 1\ngamma: 0.5")
    sets = ["lr=3e-4", "seed=2", "env_args.g=9.8", "envs_per_worker=2", "epochs=1"]
    options = [word for one in sets for word in ("--set", one)]
    options += ["--seed", 3, "--steps", "5e2", "--workers", 0]
    done = cli("train", "a.yaml", *options, cwd=tmp_path, cold=True)
    (run,) = (tmp_path / "runs").iterdir()
    assert done.returncode == 0 and done.stdout.endswith(f"Run folder: {run}\n")
    assert "\x1b" not in done.stderr
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert [config[key] for key in ("gamma", "lr", "seed", "steps")] == [0.5, 3e-4, 3, 500]

    assert cli("resume", run, "--steps", 1000).returncode == 0
    assert metrics(run)[-1]["steps"] >= 1000
    result = json.loads(cli("eval", run, "--episodes", 3, "--json").stdout)
    assert result.keys() >= {"return_mean", "return_std", "length_mean", "episodes"}
    assert result["low"] < result["return_mean"] == fmean(result["returns"]) < result["high"]
    assert (result["episodes"], result["length_mean"]) == (3, 200)


def test_a_command_with_resume_can_be_repeated(tmp_path):
    (tmp_path / "sim.py").write_text(NOISY)
    (tmp_path / "stop.py").write_text("def now(metrics): return True")
    command = ["train", "ppo", "sim.py:make", "--workers", 0, "--out", "run", "--resume"]
    command += ["--steps", 2000, "--set", "env_args.g=9.8", "--set", "envs_per_worker=2"]
    assert cli(*command, "--set", "callback=stop.py:now", cwd=tmp_path).returncode == 0
    begun = metrics(tmp_path / "run")
    assert begun[-1]["steps"] < 2000

    going_on = cli(*command, "--set", "callback=null", cwd=tmp_path)
    ended = metrics(tmp_path / "run")
    assert going_on.returncode == 0 and "environment has changed" not in going_on.stderr
    assert ended[: len(begun)] == begun and ended[-1]["steps"] >= 2000

    assert cli(*command, cwd=tmp_path).returncode == 0 and metrics(tmp_path / "run") == ended


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "ppo", "CartPole-v1", "--set", "gama=1"], "Did you mean `gamma`?"),
        (["train", "ppo", "CartPole-v1", "--steps", "many"], "it should be a number"),
        (["train", "dqn", "Pendulum-v1"], "Use sac or ppo."),
        (["train", "missing.yaml"], "Cannot read the settings file"),
        (["train", "ppo", "CartPole-v1", "--resume"], "needs `--out`"),
        (["resume", "missing"], "There is no run folder"),
        (["eval", "."], "holds no checkpoint"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(arguments, message, tmp_path):
    done = cli(*arguments, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr
    assert len(done.stderr.splitlines()) == 1 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        ("algo: pp\n", [], "a.yaml, line 1: There is no algorithm 'pp'"),
        (
            "algo: ppo\nmodel:\n  hiden: [8]\n",
            [],
            "a.yaml, line 3: There is no setting `model.hiden`",
        ),
        ("algo: ppo\n\nlr: 0,003\n", [], "a.yaml, line 3: The setting `lr` cannot be '0,003'"),
        ("algo: ppo\nlr: 1\n", ["--set", "lr=-1"], "The setting `lr` cannot be -1"),
    ],
)
def test_a_mistake_in_a_file_is_told_with_its_line(text, more, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    assert cli("train", "a.yaml", *more, cwd=tmp_path).stderr.startswith(f"Error: {message}")


def test_a_second_ctrl_c_leaves_at_once(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    command = [*ROLLICK, "train", "ppo", "stuck.py:Stuck", "--workers", "0"]
    driver = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    for cue in ("stuck now", "Press Ctrl-C again"):
        assert any(cue in line for line in driver.stderr)
        driver.send_signal(signal.SIGINT)
    assert driver.wait(60) == 130


def test_an_environments_exception_comes_with_its_traceback_and_status_1(tmp_path):
    arguments = f"{ENVS}:Faulty", "--set", "env_args.fault=raise", "--workers", 0
    done = cli("train", "ppo", *arguments, cwd=tmp_path)
    assert done.returncode == 1
    assert 'raise KeyError("the simulator broke")' in done.stderr


def test_a_file_that_hides_one_of_our_packages_is_named(tmp_path):
    (tmp_path / "learner.py").touch()
    done = cli("train", "ppo", "CartPole-v1", cwd=tmp_path)
    assert done.returncode == 2 and "learner.py hides Rollick's own `learner`" in done.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["train", "ppo", "X", "--set", "gama=1"]])
def test_help_and_a_mistyped_setting_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", *ROLLICK[1:], *arguments]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "click" in imported and not imported & {"torch", "ray", "gymnasium"}


def test_a_terminal_gets_a_live_line(tmp_path):
    ours, theirs = pty.openpty()
    command = [*ROLLICK, "train", "ppo", "CartPole-v1", "--workers", "0", "--steps", "4000"]
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(command, cwd=tmp_path, stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.wait() == 0 and b"\x1b[2K" in shown and b"steps/s" in shown


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, 6000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0), ({"GOMP_SPINCOUNT": "70"}, 70)],
)
def test_threads_spin_briefly_unless_told_otherwise(given, spins, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    options = "--steps", 1, "--workers", 0, "--out", tmp_path
    shown = {"OMP_DISPLAY_ENV": "VERBOSE"}
    done = cli("train", "a3c", "CartPole-v1", *options, env=given | shown, cold=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr


@pytest.mark.parametrize("name", ["load", "evaluate", "record"])
def test_threads_spin_briefly_whichever_function_a_program_uses_first(name, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    monkeypatch.setenv("OMP_DISPLAY_ENV", "VERBOSE")
    program = f"from rollick import {name}; import torch"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "GOMP_SPINCOUNT = '6000'" in done.stderr
