"""Runs that lose a worker, an environment, the learner, the driver or the disk."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

import rollick
from rollick.store import checkpoints
from tests.cluster.runs import (
    SIMULATOR,
    as_arguments,
    assert_sound,
    learners,
    seeded,
    settings,
    train,
)
from tests.helpers import ROLLICK, assert_all_end, cli, metrics, wait_for

pytestmark = pytest.mark.cluster


def train_until_replaced(folder, algo, trouble, **more):
    """However slowly the new worker starts, the run lasts until it has been in use."""

    def listen(line):
        replaced = line["workers_lost"] and line["workers"] == 2
        return replaced and line["steps"] >= 6000 and (line["return_mean"] or 0) > 4.5

    last = train(folder, algo, trouble, steps=10**6, listen=listen, **more)
    made = seeded(folder)
    assert last["workers_lost"] == 1 and len({one.pid for one in made}) == 3
    assert len({one.seed for one in made}) == len(made)
    assert_sound(folder / "run", 6000)


@pytest.mark.usefixtures("local_ray")
class TestARunGoesOn:
    @pytest.mark.parametrize("algo", ["ppo", "appo", "dqn"])
    def test_when_a_worker_is_killed(self, algo, tmp_path):
        more = {"epsilon_steps": 1000} if algo == "dqn" else {}
        kill = lambda: os.kill(seeded(tmp_path)[0].pid, signal.SIGKILL)  # noqa: E731
        train_until_replaced(tmp_path, algo, kill, **more)

    @pytest.mark.parametrize("fault", ["exit", "hang"])
    def test_when_an_environment_exits_or_hangs(self, fault, tmp_path):
        train_until_replaced(tmp_path, "ppo", (tmp_path / fault).touch, step_timeout_s=3)

    def test_when_an_environment_raises_now_and_then(self, tmp_path, caplog):
        last = train(tmp_path, "ppo", raises=0.002)
        assert last["env_failures"] > 3 and last["workers_lost"] == 0
        assert 'raise KeyError("the simulator broke")' in caplog.text
        assert_sound(tmp_path / "run", 6000, crashes=True)

    def test_when_one_worker_is_slow(self, tmp_path):
        """It would take minutes over one rollout."""
        last = train(tmp_path, "appo", (tmp_path / "slow").touch)
        assert not (tmp_path / "slow").exists() and last["workers_lost"] == 0
        assert last["time_s"] < 16 * 10
        assert_sound(tmp_path / "run", 6000)

    @pytest.mark.parametrize("algo", ["ppo", "dqn"])
    def test_when_the_learner_is_killed(self, algo, tmp_path, caplog):
        last = train(tmp_path, algo, lambda: learners()[0].kill())
        assert "The learner was lost, and goes back to the last checkpoint" in caplog.text
        assert last["workers_lost"] == 0
        assert_sound(tmp_path / "run", 6000)

    @pytest.mark.parametrize(
        ("algo", "which", "fault"), [("ppo", 0, "kill"), ("dqn", 1, "kill"), ("ppo", 1, "suspend")]
    )
    def test_when_one_of_two_learners_is_lost(self, algo, which, fault, tmp_path, caplog):
        before = []

        def trouble():
            before.extend(learners())
            getattr(before[which], fault)()

        def listen(line):
            return line["steps"] >= 6000 and line["return_mean"] > 4.5

        more = {"learners": 2, "envs_per_worker": 4}
        more |= {"wait_timeout_s": 20} if fault == "suspend" else {}
        more |= {"epsilon_steps": 1000, "save_replay": True} if algo == "dqn" else {}
        last = train(tmp_path, algo, trouble, 10**6, workers=1, listen=listen, **more)
        assert caplog.text.count("The learner was lost, and goes back") == 1
        assert len(before) == 2 and last["workers_lost"] == 0 and "The replay" not in caplog.text
        assert_all_end(before)
        assert_sound(tmp_path / "run", 6000)


def arguments(folder, **more):
    given = as_arguments(settings("ppo", folder, **more))
    return ["train", "ppo", SIMULATOR, "--workers", "1", "--out", str(folder / "run"), *given]


# The command line, killed in the middle of its tenth write of a file.
KILLED_WHILE_SAVING = """
import itertools, os, rollick.cli
writes, fsync = itertools.count(1), os.fsync
def kill(file):
    if next(writes) >= 10 and "step-" in os.readlink(f"/proc/self/fd/{file}"):
        os.ftruncate(file, 100)
        os.kill(os.getpid(), 9)
    fsync(file)
os.fsync = kill
rollick.cli.main()
"""


@pytest.mark.parametrize("phase", ["starting", "training", "saving"])
def test_after_kill_9_no_process_is_left_and_resume_goes_on(phase, tmp_path):
    run, every_s = tmp_path / "run", 1
    program = [sys.executable, "-c", KILLED_WHILE_SAVING] if phase == "saving" else ROLLICK
    driver = psutil.Popen([*program, *arguments(tmp_path, checkpoint_every_s=every_s)])
    wait_for(learners if phase == "starting" else lambda: checkpoints.listed(run))
    family = driver.children(recursive=True)
    if phase == "training":
        wait_for(lambda: len(metrics(run)) > 3)
    if phase != "saving":
        driver.kill()
    assert driver.wait(120) == -signal.SIGKILL and len(family) > 3
    assert_all_end(family)
    done = 0
    if phase != "starting":
        saved = checkpoints.latest(run)
        done = saved.learner["steps"]
        # The line that a save writes comes when the learner has finished what it has in hand.
        assert metrics(run)[-1]["time_s"] - saved.counters["time_s"] < every_s + 2
    assert phase != "saving" or list(run.glob("checkpoints/*.partial"))
    rollick.resume(run, steps=done + 3000, workers=0)
    assert_sound(run, done + 3000)


WITHOUT_FORKS = """
import rollick.cli
rollick.cli.server.start = lambda: None
rollick.cli.main()
"""


@pytest.mark.parametrize("forked", [True, False])
def test_an_actor_that_is_still_connecting_ends_with_a_killed_driver(forked, tmp_path):
    """Left to Ray, it would try for 25 seconds or more."""
    program = ROLLICK if forked else [sys.executable, "-c", WITHOUT_FORKS]
    driver = psutil.Popen([*program, *arguments(tmp_path)])

    def has_actor():
        with suppress(psutil.Error):
            below = [process for child in driver.children() for process in child.children()]
            scripts = " ".join(word for process in below for word in process.cmdline()[:2])
            starting = "fork_server.py" if forked else "default_worker.py"
            return starting in scripts or "ray::" in scripts  # a busy machine may look too late

    wait_for(has_actor, every=0.005)
    family = driver.children(recursive=True)
    driver.kill()
    assert driver.wait(120) == -signal.SIGKILL
    assert_all_end(family, seconds=15)


@pytest.mark.usefixtures("warm_starts")
def test_a_full_disk_gets_a_clear_error_and_the_last_checkpoint_is_whole(tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", run], check=True)
    try:
        command = [*ROLLICK, *arguments(tmp_path, checkpoint_every_s=1)]
        driver = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        wait_for(lambda: checkpoints.listed(run))
        filling = f"while :; do cat /dev/zero >>{run}/filler; done"
        filler = subprocess.Popen(["sh", "-c", filling], stderr=subprocess.DEVNULL)
        said = driver.communicate(timeout=120)[1]
        filler.kill()
        assert driver.returncode == 1 and "Traceback" not in said
        assert "Error: Cannot write" in said and "No space left on device" in said
        done = min(checkpoints.read(path).learner["steps"] for path in checkpoints.listed(run))
        (run / "filler").unlink()
        rollick.resume(run, steps=done + 6000, workers=0)
        assert_sound(run, done + 6000)
    finally:
        subprocess.run(["umount", "--lazy", run], check=True)


def test_an_environment_that_always_fails_ends_the_run_with_its_traceback(tmp_path):
    done = cli(*arguments(tmp_path, raises=1), timeout=120)
    assert done.returncode == 1 and 'raise KeyError("the simulator broke")' in done.stderr
