import shutil
import tempfile
from pathlib import Path

import pytest

from rollick.runtime import actors, host
from tests.cluster.hosts import Hosts
from tests.cluster.runs import ray_command


@pytest.fixture
def machine(tmp_path, monkeypatch, warm_starts):
    """A home and a Ray folder of this test's own. Whatever Ray it starts there is stopped.

    Ray reads its token once in a process, so all homes have the same.
    """
    ray_command("get-auth-token", "--generate")
    shutil.copytree(Path.home() / ".ray", tmp_path / ".ray")
    short = tempfile.mkdtemp()
    monkeypatch.setenv("RAY_TMPDIR", short)
    monkeypatch.setenv("HOME", str(tmp_path))
    yield tmp_path
    ray_command("stop", "--force", check=False)  # it sees only the tests' process namespace
    shutil.rmtree(short, ignore_errors=True)


@pytest.fixture
def hosts(machine, monkeypatch):
    """A network for test hosts. `machine` is then the user's laptop."""
    if Path("/proc/self/uid_map").read_text().split() != ["0", "0", "4294967295"]:
        pytest.skip("test hosts need root")
    shutil.rmtree(machine / ".ray")  # `ray up` must make a token itself
    hosts = Hosts()
    monkeypatch.setenv("TMPDIR", str(machine))  # where `ray up` caches what it has read
    yield hosts
    hosts.close()


@pytest.fixture(autouse=True)
def gpus_on_paper(monkeypatch):
    """A node's GPUs here only attract the learners of this process's runs, which use the CPU."""

    class Learner(host.Learner):
        def _prepare(self):
            pass

    monkeypatch.setattr(actors, "Learner", Learner)
