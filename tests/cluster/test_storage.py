"""A job whose run is in an object store."""

import json
import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.cluster.runs import SIMULATOR_FILE, as_arguments, assert_sound, ray_command, settings
from tests.helpers import metrics, wait_for

pytestmark = pytest.mark.cluster
EVERY_S, AWAY_S = 5, 10
# The command gives up on a request sooner, and cuts a lease short once it has said that it waits.
HURRIED = """
import rollick.cli
from rollick.store import lease, object_store
def shorten(record):
    if "its lease ends" in record.getMessage():
        lease.LASTS_S = 10
    return True
lease.log.addFilter(shorten)
object_store.RETRY_FOR_S = 2
rollick.cli.main()
"""


class Head:
    """A machine with a disk of its own, which has its home, Ray's files and temporary files."""

    def __init__(self):
        self.disk = tempfile.mkdtemp()
        self.variables = dict.fromkeys(("HOME", "RAY_TMPDIR", "TMPDIR"), self.disk)
        self.ray("get-auth-token", "--generate")
        self.ray("start", "--head", "--num-cpus=1")

    def ray(self, *arguments, **options):
        return ray_command(*arguments, env=self.variables, **options)

    def log(self):
        files = Path(self.disk).glob("ray/session_latest/logs/job-driver-job.log")
        text = "".join(file.read_text() for file in files)
        assert "Error: " not in text and "Traceback" not in text, text
        return text

    def destroy(self):
        doomed = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("HOME") == self.disk and process.pid != os.getpid():
                    process.suspend()  # so that none sees another end, and saves
                    doomed.append(process)
        for process in doomed:
            with suppress(psutil.NoSuchProcess):  # some end with their parent
                process.kill()
        psutil.wait_procs(doomed, 30)
        shutil.rmtree(self.disk, ignore_errors=True)


def test_the_same_command_goes_on_after_the_head_and_its_disk_are_destroyed(machine, s3):
    (app := machine / "app").mkdir()
    shutil.copy(SIMULATOR_FILE, app)
    (app / "stop.py").write_text(
        f"import os\ndef asked(line): return os.path.exists({str(machine / 'stop')!r})"
    )
    given = settings("ppo", machine, 0.005, checkpoint_every_s=EVERY_S)
    (app / "hurried.py").write_text(HURRIED)
    train = "python", "hurried.py", "train", "ppo", "simulator.py:Simulator", "--workers", 1
    submit = "job", "submit", "--working-dir", ".", "--no-wait", "--submission-id", "job", "--"
    command = *submit, *train, "--resume", "--out", s3.url("night"), *as_arguments(given)
    command += "--set", "callback=stop.py:asked"

    def stored_steps():
        return max((int(name[:16]) for name in s3.names("night/checkpoints/step-")), default=0)

    head = Head()
    try:
        head.ray(*command, cwd=app)
        before = wait_for(lambda: head.log() and stored_steps(), 240)
        s3.stop()
        wait_for(lambda: "the uploads will catch up" in head.log())
        time.sleep(AWAY_S)  # for more of them to fail
        s3.start()
        wait_for(lambda: "up to date again" in head.log())
        assert head.log().count("the uploads will catch up") == 1
        caught_up = stored_steps()
        assert caught_up > before
        wait_for(lambda: stored_steps() > caught_up)
        time.sleep(EVERY_S / 2)
        (copy,) = (one.parent for one in Path(head.disk).glob("rollick-*/night/metrics.jsonl"))
        reached = metrics(copy)
    finally:
        head.destroy()
    died, saved = time.monotonic(), stored_steps()
    holder = json.loads(s3.read("night/.lease"))["token"]
    at_save = next(line for line in reached if line["steps"] >= saved)
    assert reached[-1]["time_s"] - at_save["time_s"] <= EVERY_S + 1

    head = Head()
    try:
        head.ray(*command, cwd=app)
        left = wait_for(lambda: re.search(r"If that is dead, its lease ends in (\d+)", head.log()))
        assert 60 < time.monotonic() - died + int(left[1]) < 120
        wait_for(lambda: json.loads(s3.read("night/.lease"))["token"] != holder)
        wait_for(lambda: stored_steps() > saved)
        (machine / "stop").touch()
        wait_for(lambda: f"Run folder: {s3.url('night')}" in head.log())
    finally:
        head.destroy()
    run = s3.download("night", machine / "night")
    kept = [line for line in reached if line["time_s"] <= at_save["time_s"]]
    assert metrics(run)[: len(kept)] == kept and not (run / ".lease").exists()
    assert_sound(run, saved)
