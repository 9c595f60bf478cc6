import os

import psutil
import pytest

from tests.helpers import wait_for
from tests.unity.builds import Game


@pytest.fixture
def packages():
    return os.environ.get("UNITY_PACKAGES") or pytest.skip("runs in `make test-unity`")


@pytest.fixture
def game(tmp_path, packages):
    """No test may leave a build running."""
    yield (made := Game(tmp_path, packages))
    wait_for(lambda: not any(map(is_running, made.reported("pid"))), 30)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
