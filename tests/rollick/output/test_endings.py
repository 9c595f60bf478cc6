"""However a run ends, it saves and says why."""

import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import rollick
from rollick.store import checkpoints
from tests.envs import Counter, Faulty
from tests.helpers import ENVS, ROLLICK, ROOT, metrics, small, train


def test_a_fault_ends_the_run_and_keeps_what_was_learned(tmp_path):
    with pytest.raises(rollick.RunError, match="observation holds NaN"):
        train(tmp_path, "ppo", partial(Faulty, "nan", at=20), 200)
    saved = checkpoints.latest(tmp_path).learner
    assert saved["updates"] > 0
    assert all(np.isfinite(array).all() for array in saved["model"].values())


class Cancelled(BaseException):
    pass


class Troubled(Counter):
    """Calls `trouble` at its 20th step."""

    def __init__(self, trouble):
        super().__init__()
        self.trouble, self.left = trouble, 20

    def step(self, action):
        self.left -= 1
        if self.left == 0:
            self.trouble()
        return super().step(action)


def throw(error):
    raise error


def run(out, env=Counter, algo="ppo", steps=300, callback=None, **settings):
    values = small(algo, **settings)
    return rollick.train(
        algo, env, steps=steps, workers=0, out=out, settings=values, callback=callback
    )


def assert_saved(out, reason):
    assert checkpoints.latest(out).learner["steps"] == metrics(out)[-1]["steps"] > 0
    assert re.search(reason, (out / "ending.txt").read_text())


@pytest.mark.parametrize(
    ("reason", "said", "more"),
    [
        ("steps", "has done its `steps`", {}),
        ("stop_return", "reached `stop_return`", {"stop_return": 3, "steps": 10**6}),
        ("callback", "the callback asked", {"callback": lambda line: np.True_}),
        ("steps", "has done its `steps`", {"callback": lambda line: line["steps"] >= 300}),
    ],
)
def test_an_ordinary_end_gives_its_reason(reason, said, more, tmp_path, caplog):
    caplog.set_level("INFO", "rollick")
    result = run(tmp_path, **more)
    assert result.reason == reason and said in caplog.text and "returned" not in caplog.text
    assert all(isinstance(value, int | float | None) for value in result.metrics.values())
    assert_saved(tmp_path, said)


@pytest.mark.parametrize(
    "answer", [412, 1, "text", [True], np.ones(3), np.True_, torch.ones(1) > 0]
)
def test_only_true_from_a_callback_stops_the_run(tmp_path, answer):
    is_true = answer is np.True_ or torch.is_tensor(answer)
    reason = rollick.train(
        "ppo",
        Counter,
        steps=100,
        workers=0,
        out=tmp_path,
        settings=small("ppo"),
        callback=lambda line: answer,
    ).reason
    assert reason == ("callback" if is_true else "steps")


@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac"])
@pytest.mark.parametrize(
    ("trouble", "raised", "said"),
    [
        (lambda: sys.exit(), rollick.RunError, r"called sys.exit\(None\).*test_endings.py"),
        (partial(throw, Cancelled("by request")), Cancelled, "Cancelled: by request"),
        (partial(throw, KeyboardInterrupt), KeyboardInterrupt, "Interrupted"),
        (partial(throw, OSError("no licence")), rollick.RunError, "OSError: no licence"),
    ],
)
def test_whatever_an_environment_raises_the_run_saves(trouble, raised, said, algo, tmp_path):
    with pytest.raises(raised):
        run(tmp_path, lambda: Troubled(trouble), algo)
    assert_saved(tmp_path, said)


@pytest.mark.parametrize(
    ("error", "said"),
    [(SystemExit(3), r"the callback called sys.exit\(3\)"), (KeyError("loss"), "KeyError: 'loss'")],
)
def test_a_callbacks_exception_reaches_the_caller_after_a_save(error, said, tmp_path):
    with pytest.raises(type(error)) as caught:
        run(tmp_path, callback=lambda line: throw(error))
    assert caught.value.args == error.args
    assert_saved(tmp_path, said)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_breaks_off_an_environment_that_hangs(name, tmp_path):
    def hang():
        signal.raise_signal(signal.Signals[name])
        pytest.fail("the step went on")

    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, lambda: Troubled(hang))
    finally:
        assert signal.signal(signal.SIGHUP, before) is signal.SIG_DFL
    assert_saved(tmp_path, f"Interrupted by {name.replace('SIGINT', 'Ctrl-C')}")


def test_under_nohup_a_hangup_is_ignored(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        result = run(tmp_path, callback=lambda line: signal.raise_signal(signal.SIGHUP))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert result.reason == "steps"


@pytest.mark.parametrize(
    ("trouble", "raised", "said"),
    [
        (partial(signal.raise_signal, signal.SIGINT), KeyboardInterrupt, "Interrupted by Ctrl-C"),
        (partial(throw, OSError("no licence")), rollick.RunError, "evaluation failed.*no licence"),
    ],
)
def test_the_run_is_saved_before_an_evaluation_begins(trouble, raised, said, tmp_path):
    saved = []

    def look():
        saved.append(checkpoints.latest(tmp_path).learner["steps"])
        trouble()
        pytest.fail("the evaluation went on")

    # Training stops short of each environment's 20th step, and the evaluation does not.
    with pytest.raises(raised):
        run(tmp_path, lambda: Troubled(look), steps=1, eval__every_steps=9, eval__episodes=200)
    assert saved == [metrics(tmp_path)[-1]["steps"]]
    assert_saved(tmp_path, said)


def test_a_close_that_fails_leaves_the_outcome_as_it_was(tmp_path, caplog):
    class Stubborn(Faulty):
        def close(self):
            if checkpoints.listed(out):
                raise OSError("still busy")

    out = tmp_path / "done"
    assert run(out, partial(Stubborn, None)).reason == "steps"
    assert re.search("could not be closed.*still busy", caplog.text, re.DOTALL)
    out = tmp_path / "failed"
    with pytest.raises(rollick.RunError, match="observation holds NaN"):
        run(out, partial(Stubborn, "nan", at=20))


def test_a_module_that_exits_in_the_learner_keeps_the_batches_before(tmp_path):
    settings = {"model.network": f"{ROOT}/tests/quitters.py:Network"}
    with pytest.raises(rollick.RunError, match=r"quitters.py, line \d+, called sys.exit\(0\)"):
        run(tmp_path, steps=10**6, **settings)
    assert_saved(tmp_path, "called sys.exit")


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_output_that_nobody_reads_ends_the_run_after_a_save(stream, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*ROLLICK, "train", "ppo", f"{ROOT}/tests/quitters.py:Chatty", "--workers", "0"]
    command += ["--steps", "1e9", "--out", tmp_path]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: writer}
    done = subprocess.run(command, text=True, timeout=120, **streams)
    os.close(writer)
    assert done.returncode == 1 and "Traceback" not in (done.stderr or "")
    assert_saved(tmp_path, "output was closed")


def test_resuming_removes_the_reason_of_the_last_ending(tmp_path):
    run(tmp_path, f"{ENVS}:Counter")
    seen = []
    rollick.resume(
        tmp_path, steps=400, callback=lambda _: seen.append((tmp_path / "ending.txt").exists())
    )
    assert seen and not any(seen)


def test_a_signal_that_is_sent_twice_at_once_still_saves_and_a_later_one_leaves():
    script = """
import signal, time
from rollick.system.interrupts import SAME_REQUEST_S, Interrupts
with Interrupts().catching():
    signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)
    print("saving", flush=True)
    time.sleep(2 * SAME_REQUEST_S)
    signal.raise_signal(signal.SIGINT)
    print("still here")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (130, "saving\n")


def test_returns_from_other_env_args_neither_stop_a_resumed_run_nor_stay_its_best(tmp_path):
    run(tmp_path, f"{ENVS}:Counter", steps=400, env_args={"reward": 10.0})
    harder = {"env_args.reward": 1.0, "stop_return": 20}
    result = rollick.resume(tmp_path, steps=500, settings=harder)
    assert result.reason == "steps" and result.metrics["return_mean"] == 3
    best = checkpoints.read(tmp_path / "checkpoints/best.msgpack")
    assert best.counters["best"] == 3 and best.learner["steps"] == result.metrics["steps"]


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_run_is_saved_after_its_working_folder_is_deleted(algo, tmp_path, monkeypatch):
    """Ray deletes a job's folder as it stops the job."""
    (app := tmp_path / "app").mkdir()
    (app / "sim.py").write_text("from tests.envs import Counter\ndef make(): return Counter()")
    monkeypatch.chdir(app)

    def stop(line):
        shutil.rmtree(app, ignore_errors=True)
        return True

    options = {"workers": 0, "out": tmp_path / "run", "settings": small(algo), "callback": stop}
    last = rollick.train(algo, "sim.py:make", **options).metrics
    assert checkpoints.latest(tmp_path / "run").learner["steps"] == last["steps"] > 0
