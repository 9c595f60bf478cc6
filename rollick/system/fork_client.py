"""A script that has the server of `fork_server.py` run another in its place, and then ends.

If the server does not answer, this process runs that script itself. Either way, the script is
killed when the process above it ends, until it calls `outlive_parent`.
"""

import ctypes
import marshal
import os
import signal
import socket
import struct
import sys
from contextlib import suppress

PR_SET_PDEATHSIG = 1


def end_with_parent() -> None:
    """Call it while this process is still in its parent's session. It holds across `exec`."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getsid(os.getppid()) != os.getsid(0):  # it is an orphan already
        os._exit(1)


def outlive_parent() -> None:
    """Call it on the main thread."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, 0)


def hand_over(name: str, arguments: list[str]) -> bool:
    """Whether a fork has taken over."""
    import resource

    here = os.path.dirname(os.path.realpath(__file__))
    import_path = [os.path.dirname(arguments[0]) if x == here else x for x in sys.path]
    with socket.socket(socket.AF_UNIX) as server, open("/proc/self/oom_score_adj") as oom_score:
        server.connect(f"\0{name}")
        peer = server.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
        if struct.unpack("iII", peer)[1] != os.geteuid():  # the environment may hold secrets
            return False
        request = {
            "arguments": arguments,
            "import_path": import_path,
            "folder": os.getcwd(),
            "environment": dict(os.environ),
            "blocked_signals": list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, []))),
            "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
            "oom_score": oom_score.read(),
        }
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(marshal.dumps(request))
        server.shutdown(socket.SHUT_WR)
        return bool(server.recv(1))


def main() -> None:
    end_with_parent()
    arguments = [os.environ.pop("ROLLICK_FORKED_SCRIPT"), *sys.argv[1:]]
    server = os.environ.pop("ROLLICK_FORK_SERVER")
    with suppress(OSError):
        if server and hand_over(server, arguments):
            return
    options = sys.orig_argv[1 : -len(arguments)]
    os.execv(sys.executable, [sys.executable, *options, *arguments])


if __name__ == "__main__":
    main()
