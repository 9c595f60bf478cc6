"""Local mode listens on loopback only, and connects to nothing else."""

import re
import subprocess
import sys

import pytest

from tests.helpers import ROLLICK

pytestmark = pytest.mark.cluster

# With loopback alone any Ray would bind it, so the namespace gets a route that leads nowhere.
ROUTED = """
set -e
ip link set lo up
ip link add v0 type veth peer name v1 && ip link set v0 up && ip link set v1 up
ip addr add 192.0.2.1/24 dev v0 && ip route add default dev v0
exec strace -f --seccomp-bpf -qq -e trace=bind,connect,sendto -o net.trace "$@"
"""


def addresses(folder, *command):
    subprocess.run(
        ["unshare", "--net", "bash", "-c", ROUTED, "-", *command], cwd=folder, check=True
    )
    lines = (folder / "net.trace").read_text().splitlines()
    pattern = r'inet_addr\("(.*?)"|inet_pton\(AF_INET6, "(.*?)"'
    return {"".join(found) for line in lines for found in re.findall(pattern, line)}


def test_training_uses_no_address_but_loopback(tmp_path):
    given = "--steps", "5000", "--set", "learners=2"
    used = addresses(tmp_path, *ROLLICK, "train", "ppo", "CartPole-v1", *given)
    assert used and used <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_the_trace_would_show_another_address(tmp_path):
    program = "import socket; socket.socket().bind(('192.0.2.1', 0))"
    assert addresses(tmp_path, sys.executable, "-c", program) == {"192.0.2.1"}
