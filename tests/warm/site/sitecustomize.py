"""Python runs this as it starts. It leaves the process's work to the server in `serve.py`."""

import os
import sys

# Each kind of program, by how the name of its script or module ends.
KINDS = {
    "rollick": ("rollick",),
    "worker": ("/workers/setup_worker.py", "/workers/default_worker.py", "/system/fork_server.py"),
    "ray": (
        "/bin/ray",
        "/dashboard/agent.py",
        "/dashboard/dashboard.py",
        "/runtime_env/agent/main.py",
        "/_private/log_monitor.py",
        "ray.util.client.server",
    ),
}


def kind_of(arguments):
    name, *rest = [word for word in arguments if word != "-m"] or [""]
    if name.endswith("/bin/ray") and rest[:1] == ["start"]:
        return "ray start"
    return next((kind for kind, endings in KINDS.items() if name.endswith(endings)), None)


def hand_over(address, arguments):
    import pickle
    import signal
    import socket

    with socket.socket(socket.AF_UNIX) as server, server.makefile("rwb") as stream:
        server.connect(address)
        namespaces = [os.open(f"/proc/self/ns/{x}", 0) for x in ("net", "uts", "pid", "mnt")]
        socket.send_fds(server, [b"."], [0, 1, 2, *namespaces])
        place = os.getcwd(), dict(os.environ), sys.path, os.sched_getaffinity(0)
        pickle.dump((arguments, *place), stream)
        stream.flush()
        status = int(stream.read() or 1)
    if status < 0:
        signal.raise_signal(-status)
    os._exit(status)


exec(os.environ.get("TEST_WARM_FIRST", ""), {})
address = os.environ.get("TEST_WARM_SERVER", "")
arguments = sys.orig_argv[2:] if sys.orig_argv[1:2] == ["-u"] else sys.orig_argv[1:]
cold = None, *os.environ.get("TEST_WARM_COLD", "").split(",")
if kind_of(arguments) not in cold and os.path.exists(address):
    hand_over(address, arguments)
