"""Sweeps keep to loopback in local mode, and bring their trials home from other nodes."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.runs import ray_command
from tests.cluster.test_local_mode import addresses
from tests.helpers import ROLLICK, cli, metrics
from tests.sweeps import outcomes, prepare

pytestmark = pytest.mark.cluster


def test_a_sweep_with_workers_uses_no_address_but_loopback(tmp_path):
    command = prepare(tmp_path, "steps: 200\nworkers: 1\nsweep: {seeds: [0]}")
    used = addresses(tmp_path, *ROLLICK, *command, "--out", "out")
    assert used and used <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert metrics(tmp_path / "out/trial-000")[-1]["workers"] == 1


def test_a_node_without_the_drivers_disk_needs_an_object_store(machine, s3):
    app = machine / "app"
    command = prepare(
        app,
        """
steps: 600
env_args.reads: true
env_args.pay: 3
env_files: [pay.txt]
sweep:
  seeds: [0, 1]
  grid: {lr: [0.003, 0.001]}
  metric: lr
  early_stopping: {after_steps: 200}
""",
    )
    (app / "pay.txt").write_text("10")
    small = "--object-store-memory=100000000"
    ray_command("start", "--head", "--num-cpus=0", "--include-dashboard=false", small)
    start = [Path(sys.executable).with_name("ray"), "start", "--address=127.0.0.1:6379", small]
    hidden = f'mount -t tmpfs tmpfs {shlex.quote(str(app))} && exec "$@" --num-cpus=1'
    node = ["unshare", "--mount", "bash", "-c", hidden, "-", *start]
    subprocess.run(node, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    options = {"cwd": app, "env": {"RAY_ADDRESS": "127.0.0.1:6379"}, "timeout": 600}

    refused = cli(*command, "--out", "out", **options)
    assert refused.returncode == 2 and "does not see the folder" in refused.stderr, refused.stderr
    assert os.listdir(app / "out") == ["sweep.json"]

    done = cli(*command, "--out", s3.url("sweep"), **options)
    assert done.returncode == 0, done.stderr
    s3.download("sweep", out := machine / "fetched")
    found = [(one["status"], one["score"]) for one in outcomes(out)]
    assert found == [("done", 0.003)] * 2 + [("stopped", 0.001)] * 2, done.stderr
    assert metrics(out / "trial-000")[-1]["return_mean"] == 30
    assert (out / "curves.png").exists()
    assert f"env: {app}/sim.py:Paid" in (out / "trial-000/config.yaml").read_text()


def test_a_trial_whose_process_dies_does_not_end_the_sweep(tmp_path):
    command = prepare(tmp_path, "steps: 100\nsweep: {grid: {env_args.pay: [-2, 1]}}")
    done = cli(*command, "--out", "out", cwd=tmp_path, timeout=600)
    assert done.returncode == 0, done.stderr
    assert [one["status"] for one in outcomes(tmp_path / "out")] == ["failed", "done"]
    assert re.search("trial-000 failed: (The actor|its process) died", done.stdout), done.stdout
