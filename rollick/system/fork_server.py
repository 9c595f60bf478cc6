"""A process that imports slow modules ahead of time, and forks for each Python that needs them.

`fork_client.py` is started in place of such a Python. This file is also the server's script, so it
imports only the standard library until it has the program's path. It needs Linux: elsewhere,
libraries do not survive a fork.
"""

import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

CLIENT = str(Path(__file__).with_name("fork_client.py"))
# Gymnasium and Ray set these when they are imported, and no import depends on them.
UNREAD_VARIABLES = "PYGAME_HIDE_SUPPORT_PROMPT", "SDL_AUDIODRIVER", "RAY_CLIENT_MODE"


class ForkServer:
    """It imports `modules` in this process's environment, with `variables` and `defaults` added."""

    def __init__(
        self, modules: Sequence[str], variables: Mapping[str, str], defaults: Mapping[str, str]
    ) -> None:
        self._modules, self._variables, self._defaults = modules, variables, defaults
        self._process: subprocess.Popen[bytes] | None = None
        self._imported_with: dict[str, str] = {}

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def start(self) -> None:
        """Libraries read variables on import, so it starts again if one has changed since."""
        environment = {**self._defaults, **os.environ, **self._variables}
        environment = {k: x for k, x in environment.items() if k not in UNREAD_VARIABLES}
        if self._process and environment == self._imported_with:
            return
        self.stop()
        self._imported_with, self._name = environment, f"rollick-{os.urandom(16).hex()}"
        self._process = subprocess.Popen(
            [sys.executable, __file__, self._name, os.pathsep.join(sys.path), *self._modules],
            env=environment,
            stdin=subprocess.PIPE,  # which closes when this process ends, however it does
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # a client that starts plainly meets any error again
            start_new_session=True,
        )

    def client_variables(self, script: str) -> dict[str, str]:
        """With these, the script `CLIENT` stands for `script`."""
        name = self._name if self.is_running else ""
        return {"ROLLICK_FORK_SERVER": name, "ROLLICK_FORKED_SCRIPT": script}

    def stop(self) -> None:
        """Only forks that have called `outlive_parent` go on."""
        if self._process:
            with self._process as process:
                self._process = None
                process.kill()


def _serve(name: str, import_path: str, *modules: str) -> None:
    listener = socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    sys.path[:] = import_path.split(os.pathsep)
    from rollick.system.fork_client import end_with_parent

    gc.disable()  # imports make many objects and no garbage
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # or a collection in a fork would copy their pages
    gc.enable()
    with _next_client(listener) as client:
        end_with_parent()
        streams = socket.recv_fds(client, 1, 3)[1]
        with client.makefile("rb") as request:
            _become(streams, **marshal.loads(request.read()))
        client.sendall(b".")
    runpy.run_path(sys.argv[0], run_name="__main__")


def _next_client(listener: socket.socket) -> socket.socket:
    """Returns only in a fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # forks that end leave no zombie
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        peer = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
        if struct.unpack("iII", peer)[1] == os.geteuid() and not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()
    os._exit(0)


def _become(
    streams: Sequence[int],
    arguments: list[str],
    import_path: list[str],
    folder: str,
    environment: dict[str, str],
    blocked_signals: list[int],
    open_files: tuple[int, int],
    oom_score: str,
) -> None:
    """Takes on what the client's own Python would have had."""
    import resource

    os.setsid()  # Ray ends a worker's whole group
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.argv, sys.path[:] = arguments, import_path
    os.chdir(folder)
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment.items() - os.environ.items())
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked_signals)
    resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(oom_score)
    importlib.invalidate_caches()
    # Python's own generator is seeded anew by the fork.
    modules: Any = sys.modules
    if "numpy.random" in modules:
        modules["numpy.random"].seed()
    if "torch" in modules:
        modules["torch"].default_generator.seed()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
