"""`ray job submit`, on a cluster of two nodes."""

import shutil

import pytest

from rollick.store import checkpoints
from tests import warm
from tests.cluster.runs import (
    SIMULATOR_FILE,
    as_arguments,
    assert_sound,
    ray_command,
    seeded,
    settings,
)
from tests.helpers import metrics, wait_for

pytestmark = pytest.mark.cluster


def test_a_job_trains_is_stopped_and_resumes_in_a_folder_that_outlives_it(machine):
    app, run = machine / "my app", machine / "rollick-runs/night"
    app.mkdir()
    shutil.copy(SIMULATOR_FILE, app)
    variables = warm.variables(cold=["rollick"])  # `ray job stop` sends it a signal
    for name, option in ("head", "--head"), ("second", "--address=127.0.0.1:6379"):
        ray_command("start", option, "--num-cpus=1", env=variables | {"TEST_NODE": name})
    submit = "job", "submit", "--working-dir", "."
    train = "rollick", "train", "ppo", "simulator.py:Simulator", "--workers", 2, "--out", "night"
    given = as_arguments(settings("ppo", machine))
    ray_command(*submit, "--no-wait", "--submission-id", "first", "--", *train, *given, cwd=app)

    def has_reported():
        status = ray_command("job", "status", "first")
        assert "failed" not in status, ray_command("job", "logs", "first")
        return (run / "metrics.jsonl").exists() and metrics(run)

    wait_for(has_reported, 240, every=2)
    ray_command("job", "stop", "first")
    stopped = metrics(run)[-1]["steps"]
    assert checkpoints.latest(run).learner["steps"] == stopped > 0
    assert f"in {run}." in ray_command("job", "logs", "first")

    (app / "notes.txt").write_text("so that the next job gets another copy of the folder")
    resume = "rollick", "resume", "night", "--steps", stopped + 3000
    log = ray_command(*submit, "--", *resume, cwd=app)
    ours = log[log.index("Training ppo") : log.index(f"Run folder: {run}")]
    assert "steps/s" in ours and "\r" not in ours and "\x1b[?25l" not in ours
    assert {one.node for one in seeded(machine)} == {"head", "second"}
    assert_sound(run, stopped + 3000)
