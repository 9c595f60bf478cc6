"""Imports the large libraries, and forks for each process that `sitecustomize.py` hands over."""

import ctypes
import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import sys
import tempfile
from contextlib import suppress

LIBRARIES = (
    "torch",
    "torch.fx.experimental.symbolic_shapes",  # which torch imports in the first backward pass
    "ray",
    "gymnasium",
    "pydantic.main",
    "rich.progress",
    "tensorboard.summary",
)
# Not the agent's aggregator: it starts a thread in each fork, and `enter` then fails.
RAY_PROGRAMS = (
    "ray.scripts.scripts",
    "ray.dashboard.modules.reporter.reporter_agent",
    "ray.dashboard.modules.job.job_agent",
    "ray._private.runtime_env.agent.runtime_env_agent",
)


def accept(listener):
    """Returns only in a fork, with a client."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()
    os._exit(0)


def enter(namespaces):
    """The client may be on a test host. Only the next fork joins that host's processes."""
    own = {entry.stat().st_ino for entry in os.scandir("/proc/self/ns")}
    for namespace in namespaces:
        if os.fstat(namespace).st_ino not in own:
            assert ctypes.CDLL(None).setns(namespace, 0) == 0
        os.close(namespace)


def supervise(client):
    """Returns only in a fork. If the client ends first, so does that."""
    if not (pid := os.fork()):
        return client.close()
    if client in select.select([client, os.pidfd_open(pid)], [], [])[0]:
        os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        client.sendall(b"%d" % status)
    os._exit(0)


def become(streams, arguments, folder, environment, path, cores):
    os.setsid()  # Ray ends a worker's whole group
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.sched_setaffinity(0, cores)
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment.items() - os.environ.items())

    # What a new process would have read or drawn for itself.
    tempfile.tempdir = None
    importlib.invalidate_caches()
    importlib.reload(sys.modules["ray._private.ray_constants"])
    sys.modules["ray._raylet"].Config.initialize("")
    sys.modules["torch"].seed()
    importlib.import_module("numpy.random").seed()

    if arguments[0] == "-m":
        sys.argv, sys.path[:] = arguments[1:], [folder, *path]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[:] = arguments, [os.path.dirname(arguments[0]), *path]
        runpy.run_path(arguments[0], run_name="__main__")


gc.disable()
sys.modules["ray.serve"] = None  # it would bring in pandas, and with that a thread
for library in LIBRARIES:
    importlib.import_module(library)
with suppress(ImportError):  # they need the `cluster` extra
    for library in RAY_PROGRAMS:
        importlib.import_module(library)
del sys.modules["ray.serve"]
gc.freeze()
gc.enable()
client = accept(socket.socket(fileno=int(sys.argv[1])))
files = socket.recv_fds(client, 1, 7)[1]
with client.makefile("rb") as request:
    process = pickle.load(request)
enter(files[3:])
supervise(client)
become(files[:3], *process)
