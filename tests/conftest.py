import compileall
import gc
import os
import shutil
import signal
import tempfile

import pytest
import torch

from policies.backends import compiled
from tests import warm

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it


@pytest.fixture(autouse=True, scope="session")
def private(tmp_path_factory):
    """No test meets the user's files, or a Ray that is running on this machine."""
    short = tempfile.mkdtemp()  # Ray's socket paths have a limit
    os.environ.update(RAY_TMPDIR=short, HOME=str(tmp_path_factory.mktemp("home")))
    os.environ.pop("RAY_ADDRESS", None)
    yield
    shutil.rmtree(short, ignore_errors=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def warm_starts():
    """The actors and commands that this test starts find torch and Ray imported."""
    with warm.starts():
        yield


@pytest.fixture(scope="class")
def local_ray():
    """A Ray in local mode for the tests of one class. Its actors start warm."""
    from rollick.runtime.cluster import connected

    with warm.starts(), connected("local", 3):
        yield


@pytest.fixture
def s3(monkeypatch):
    from tests.s3 import serving

    with serving(monkeypatch) as server:
        yield server


def pytest_configure(config):
    """Under PYTHONDONTWRITEBYTECODE, as in many containers, each process would compile Rollick."""
    if not hasattr(config, "workerinput"):
        for package in ("policies", "rollout", "learner", "rollick"):
            compileall.compile_dir(config.rootpath / package, quiet=2)


def pytest_collection_finish():
    gc.freeze()  # or each full collection goes through every library that the tests import


def pytest_addoption(parser):
    stand_in = "with cpu, the tests marked gpu that can are run on the CPU"
    parser.addoption("--gpu", default="cuda", choices=["cuda", "cpu"], help=stand_in)


@pytest.fixture
def gpu(request):
    """The device of a test marked `gpu`."""
    return request.config.getoption("gpu")


@pytest.fixture
def cuda(gpu):
    """The same, for a test that the CPU cannot stand in for."""
    return gpu if gpu == "cuda" else pytest.skip("needs a CUDA device")


@pytest.fixture
def device(request, gpu):
    return gpu if request.param == "gpu" else "cpu"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster") and not os.environ.get("ROLLICK_TEST_ISOLATED"):
        pytest.skip("`make test-cluster` runs this, in a network namespace")
    needs_cuda = item.get_closest_marker("gpu") and item.config.getoption("gpu") == "cuda"
    if needs_cuda and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["avx512", "avx2", "portable"])
def instructions(request):
    """Each instruction set of the kernels that this CPU has."""
    assert compiled.obstacle() is None
    if not compiled.kernels.use(request.param):
        pytest.skip(f"this CPU lacks {request.param}")
    yield
    compiled.kernels.use()
