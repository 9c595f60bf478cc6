"""Starts Ray's programs and the `rollick` command without importing torch and Ray each time.

Those imports take most of a short process's time. Under `variables()`, such a process hands its
arguments, environment, streams and namespaces to a fork of a server that has done them, and waits
for its end. Rollick itself is imported anew in each fork. It also keeps Ray's agents, on a busy
machine, far from the 15 seconds that a starting node gives them.

The fork is outside its starter's process tree, and gets none of its signals. So tests of signals,
orphans, connections, and of what is imported when, start their processes plainly. So do those that
set a variable that a library reads on import, as Ray does CUDA_VISIBLE_DEVICES.
"""

import atexit
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

HERE = Path(__file__).parent
# A forked agent is not the raylet's child, and would take that for the raylet's death.
BY_PIPE = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}


@cache
def _address():
    folder = tempfile.mkdtemp(dir="/tmp")  # a socket's path has a limit
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with socket.create_server(f"{folder}/server", family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-P", HERE / "serve.py", str(listener.fileno())],
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            cwd=folder,
            env=os.environ | BY_PIPE,
        )
    atexit.register(server.communicate)  # it ends once its input is closed
    return Path(folder, "server")


def variables(cold=(), first=""):
    """The kinds of program in `cold` start plainly: "rollick", "worker", "ray start", or "ray" for
    Ray's other commands and its daemons. `first` is code that every new Python runs.
    """
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE / "site")]))
    ours = {"SERVER": str(_address()), "COLD": ",".join(cold), "FIRST": first}
    return {f"TEST_WARM_{key}": x for key, x in ours.items()} | BY_PIPE | {"PYTHONPATH": path}


def starts():
    return mock.patch.dict(os.environ, variables())


@contextmanager
def paused():
    """Meanwhile processes start plainly, even those of a Ray that is running."""
    away = _address().rename(_address().with_name("away"))
    try:
        yield
    finally:
        away.rename(_address())
