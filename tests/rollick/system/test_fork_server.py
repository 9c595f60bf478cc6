"""A script that is run through the fork server sees what it would in a Python of its own."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from rollick.system.fork_server import CLIENT, ForkServer
from tests.helpers import assert_all_end, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

SCRIPT = """
import json, os, signal, sys
was_imported = "slow" in sys.modules
import slow
own = [sys.argv, sys.path, os.getcwd(), dict(os.environ), input(), __name__]
own += [signal.getsignal(signal.SIGCHLD), *signal.pthread_sigmask(signal.SIG_BLOCK, [])]
print(json.dumps({"forked": was_imported, "read": slow.READ, "own": own, "draw": slow.draw()}))
"""
SLOW = """
import os, numpy.random
READ, draw = os.environ.get("READ_ON_IMPORT"), numpy.random.random
"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "slow.py").write_text(SLOW)
    monkeypatch.syspath_prepend(tmp_path)
    server = ForkServer(["slow"], {"FOR_IMPORTS": "1"}, {"READ_ON_IMPORT": "default"})
    yield server
    server.stop()


def run(script, **variables):
    options = {"env": os.environ | variables, "cwd": "/", "input": b"typed\n"}
    return json.loads(subprocess.check_output([sys.executable, script, "a b"], **options))


def run_client(server, tmp_path):
    return run(CLIENT, **server.client_variables(str(tmp_path / "script.py")))


def forked(server, tmp_path):
    """A client that comes before the server listens starts plainly."""
    return wait_for(lambda: (found := run_client(server, tmp_path))["forked"] and found)


def test_a_fork_has_the_imports_and_all_else_from_its_client(server, tmp_path):
    server.start()
    one, other = (forked(server, tmp_path) for _ in range(2))
    assert one["own"] == run(tmp_path / "script.py")["own"]
    assert one["read"] == "default" and one["draw"] != other["draw"]


def test_it_imports_again_only_if_a_variable_has_changed(server, tmp_path, monkeypatch):
    server.start()
    before = server.client_variables("")
    server.start()
    assert server.client_variables("") == before
    monkeypatch.setenv("READ_ON_IMPORT", "mine")
    server.start()
    assert forked(server, tmp_path)["read"] == "mine"


def test_without_a_server_the_client_runs_the_script_itself(server, tmp_path):
    server.start()
    server.stop()
    found = run_client(server, tmp_path)
    assert not found["forked"] and found["own"] == run(tmp_path / "script.py")["own"]


def test_the_server_ends_with_a_program_that_is_killed():
    code = (
        "import rollick.system.fork_server as f; (s := f.ForkServer([], {}, {})).start(); input()"
    )
    with psutil.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as program:
        children = wait_for(program.children)
        program.kill()
    assert_all_end(children)


WAITING = """
import os, sys
from rollick.system.fork_client import outlive_parent
if sys.argv[1] == "True":
    outlive_parent()
print(os.getpid(), "slow" in sys.modules, flush=True)
if sys.argv[2] == str("slow" in sys.modules):
    print(input())
"""
# It starts a client for each line that it reads.
STARTING = """
import os, subprocess, sys
from rollick.system.fork_server import CLIENT, ForkServer
script, stdin, outlives, forks = sys.argv[1:]
sys.path.append(os.path.dirname(script))
server = ForkServer(["slow"], {}, {})
if forks == "True":
    server.start()
for _ in sys.stdin:
    variables = os.environ | server.client_variables(script)
    subprocess.Popen([sys.executable, CLIENT, outlives, forks], env=variables, stdin=int(stdin))
"""


@pytest.mark.parametrize("forks", [True, False])
@pytest.mark.parametrize("outlives", [True, False])
def test_a_script_ends_with_a_killed_program_until_it_says_otherwise(forks, outlives, tmp_path):
    (tmp_path / "slow.py").touch()
    (script := tmp_path / "script.py").write_text(WAITING)
    read, write = os.pipe()
    command = [sys.executable, "-c", STARTING, *map(str, [script, read, outlives, forks])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [read]}
    with psutil.Popen(command, text=True, **pipes) as program, open(read), open(write, "w") as out:

        def start():
            print(file=program.stdin, flush=True)
            pid, was_forked = program.stdout.readline().split()
            return was_forked == str(forks) and int(pid)

        pid = wait_for(start)
        others = [child for child in program.children() if child.pid != pid]
        program.kill()
        program.wait()
        assert_all_end(others)
        print("still here", file=out, flush=True)
        assert program.stdout.read() == ("still here\n" if outlives else "")
