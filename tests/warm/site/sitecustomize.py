"""Python runs this as it starts. It leaves the process's work to the server in `serve.py`."""

import os
import sys


def hand_over(address, arguments):
    import pickle
    import signal
    import socket

    with socket.socket(socket.AF_UNIX) as server, server.makefile("rwb") as stream:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        place = os.getcwd(), dict(os.environ), sys.path, os.sched_getaffinity(0)
        pickle.dump((arguments, *place), stream)
        stream.flush()
        status = int(stream.read() or 1)
    if status < 0:
        signal.raise_signal(-status)
    os._exit(status)


address, arguments = os.environ.get("TEST_WARM_SERVER", ""), sys.orig_argv[1:]
SCRIPTS = "/bin/rollick", "/workers/setup_worker.py", "/workers/default_worker.py"
is_known = arguments[:2] == ["-m", "rollick"] or "".join(arguments[:1]).endswith(SCRIPTS)
if is_known and os.path.exists(address):
    hand_over(address, arguments)
