"""`rollick sweep` in local mode."""

import json
import signal
import subprocess

import psutil
import pytest

import rollick
from rollick.config.files import read_settings
from rollick.store import checkpoints
from rollick.sweep import manifest
from rollick.sweep.folder import Record, SweepFolder
from rollick.sweep.schema import read_sweep
from rollick.sweep.trials import plan_sweep
from tests.helpers import ROLLICK, assert_all_end, cli, metrics, wait_for
from tests.sweeps import outcomes, prepare


@pytest.mark.cluster
def test_a_search_is_stopped_continues_and_outlives_a_failed_trial(tmp_path):
    command = prepare(
        tmp_path,
        """
steps: 1000
env_args.reads: true
callback: sim.py:trouble
sweep:
  grid: {lr: [0.0015, 0.002, 0.001, 0.009]}
  metric: lr
  early_stopping: {after_steps: 400}
  concurrent: 1
""",
    )
    (tmp_path / "pay.txt").write_text("1")
    (tmp_path / "slow").touch()
    out, slow = tmp_path / "out", tmp_path / "out/trial-001"
    process = subprocess.Popen([*ROLLICK, *command, "--out", "out"], cwd=tmp_path)
    try:
        wait_for(lambda: (slow / "metrics.jsonl").exists() or process.poll(), 300)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 130
    finally:
        process.kill()
    assert_all_end(children)
    saved = checkpoints.latest(slow).learner["steps"]
    assert 0 < saved == metrics(slow)[-1]["steps"] < 1000
    before, finished = metrics(slow), (out / "trial-000/trial.json").stat().st_mtime_ns

    (tmp_path / "slow").unlink()
    done = cli(*command, "--out", "out", cwd=tmp_path, timeout=600)
    assert done.returncode == 0, done.stderr
    assert (out / "trial-000/trial.json").stat().st_mtime_ns == finished
    assert metrics(slow)[: len(before)] == before
    found = [(one["name"], one["status"], one["steps"] >= 1000) for one in outcomes(out)]
    assert [*found[:2], *sorted(found[2:])] == [
        ("trial-001", "done", True),
        ("trial-000", "done", True),
        ("trial-002", "stopped", False),
        ("trial-003", "failed", False),
    ]
    assert done.stdout.startswith((out / "results.txt").read_text())
    assert "the callback broke" in done.stdout
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")
    best = read_settings(out / "best.yaml")
    best["env_args"]["reads"] = False
    assert rollick.train(settings=best, steps=50, out=tmp_path / "a").metrics["lr"] == 0.002


@pytest.mark.usefixtures("warm_starts")
def test_a_population_replaces_its_worst_member(tmp_path):
    command = prepare(
        tmp_path,
        """
steps: 1000
sweep:
  grid: {lr: [0.001, 0.1]}
  random: {lr: {uniform: [0.001, 0.1]}}
  metric: lr
  population: {size: 2, every_steps: 200, resample: 0}
""",
    )
    # With one core the members take turns, so neither can finish before the other has begun.
    one_core = ["taskset", "-c", str(psutil.Process().cpu_affinity()[0])]
    subprocess.run([*one_core, *ROLLICK, *command, "--out", "out"], cwd=tmp_path, check=True)
    out = tmp_path / "out"
    for member in outcomes(out):
        assert member["status"] == "done" and member["steps"] >= 1000
        history = json.loads((out / member["name"] / "trial.json").read_text())["history"]
        assert history[0] == {"steps": 0, "trial": "trial-001", "values": {"lr": 0.1}}
        lines, lr = metrics(out / member["name"]), member["values"]["lr"]
        assert lines[0]["lr"] == 0.1 and 0.001 < lr <= 0.1
        assert [line["steps"] for line in lines] == sorted(line["steps"] for line in lines)
        assert checkpoints.latest(out / member["name"]).settings["lr"] == lr
    assert "from step 0, in trial-001: lr=0.1" in (out / "best.yaml").read_text()
    best = outcomes(out)[0]["values"]["lr"]
    assert read_settings(out / "best.yaml")["lr"] == best


@pytest.mark.cluster
def test_a_stopped_seed_goes_on_once_another_has_finished(tmp_path):
    (file := tmp_path / "sweep.yaml").write_text(
        "algo: ppo\nenv: CartPole-v1\nsteps: 100\nenvs_per_worker: 2\n"
        "sweep: {seeds: [0, 1], early_stopping: true, concurrent: 1}"
    )
    folder = SweepFolder(str(tmp_path / "out"))
    manifest.claim(folder, plan_sweep(*read_sweep(file, {})), "")
    folder.write_record("trial-001", Record({}, "stopped"))
    done = cli("sweep", file, "--out", folder.out, timeout=600)
    assert done.returncode == 0, done.stderr
    assert [one["status"] for one in outcomes(tmp_path / "out")] == ["done", "done"]
