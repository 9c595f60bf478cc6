import shutil
import tempfile

import pytest

from tests.cluster.runs import ray_command


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A home and a Ray folder of this test's own. Whatever Ray it starts there is stopped."""
    short = tempfile.mkdtemp()
    monkeypatch.setenv("RAY_TMPDIR", short)
    monkeypatch.setenv("HOME", str(tmp_path))
    yield tmp_path
    ray_command("stop", "--force", check=False)  # it sees only the tests' process namespace
    shutil.rmtree(short, ignore_errors=True)
