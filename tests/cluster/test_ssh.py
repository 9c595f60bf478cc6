"""`ray up`, `ray submit` and `ray down` with the SSH file, against sshd on loopback addresses."""

import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest
import yaml

from tests.cluster.runs import SIMULATOR_FILE, assert_sound, ray_command, seeded
from tests.helpers import ROOT, wait_for

pytestmark = pytest.mark.cluster
HEAD, SECOND = "127.0.0.2", "127.0.0.3"


@pytest.fixture
def machines(machine):
    """Each has a home, and processes of its own. Only the head can see the folder `app`."""
    if os.geteuid():
        pytest.skip("sshd needs root")
    for name in ("key", "hostkey"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", machine / name], check=True)
    for folder in (machine / "bin", machine / "app", Path("/run/sshd")):
        folder.mkdir(exist_ok=True)
    # The head logs in to the others with a key under `~`, and ssh ignores $HOME.
    (machine / "bin/ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh -i {machine}/key "$@"\n')
    (machine / "bin/ssh").chmod(0o755)
    servers, shorts = [], []
    for address in (HEAD, SECOND):
        home = machine / address
        home.mkdir()
        shorts.append(tempfile.mkdtemp())
        path = f"{machine}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
        cpus = f"RAY_OVERRIDE_RESOURCES='{{\"CPU\": {int(address == SECOND)}}}'"
        exports = f"PATH={path} TEST_NODE={address} RAY_TMPDIR={shorts[-1]} {cpus}"
        (home / ".bashrc").write_text(f"export {exports}\n")
        options = {
            "ListenAddress": address,
            "AuthorizedKeysFile": machine / "key.pub",
            "StrictModes": "no",
            "PidFile": "none",
            "PasswordAuthentication": "no",
            "SetEnv": f"HOME={home} RAY_USAGE_STATS_ENABLED=0",
            "ForceCommand": 'cd && eval "$SSH_ORIGINAL_COMMAND"',
        }
        sshd = ["/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", machine / "hostkey"]
        sshd += [f"-o{key}={value}" for key, value in options.items()]
        hide = f"mount -t tmpfs tmpfs {machine}/app && " * (address == SECOND)
        apart = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        servers.append(subprocess.Popen([*apart, "sh", "-c", hide + 'exec "$@"', "-", *sshd]))
    yield machine
    for server, short in zip(servers, shorts, strict=True):
        server.kill()
        shutil.rmtree(short, ignore_errors=True)


def test_up_submit_and_down(machines):
    config = yaml.safe_load((ROOT / "examples/ssh_cluster.yaml").read_text())
    config["cluster_name"] = uuid.uuid4().hex  # it names the SSH control socket
    config["provider"] |= {"head_ip": HEAD, "worker_ips": [SECOND]}
    config["auth"] = {"ssh_user": "root", "ssh_private_key": str(machines / "key")}
    config["setup_commands"] = []  # there is no network here, so they use the tests' installation
    file = machines / "cluster.yaml"
    file.write_text(yaml.safe_dump(config))
    shutil.copy(SIMULATOR_FILE, machines / "app")

    old_autoscaler = {"RAY_UP_enable_autoscaler_v2": "0"}
    ray_command("up", "-y", "--no-config-cache", file, cwd=ROOT, env=old_autoscaler)
    given = [f"env={machines}/app/simulator.py:Simulator", f"env_args.folder={machines}"]
    given += ["algo=ppo", "workers=1", "steps=2e4", "out=run"]
    said = ray_command("submit", file, "examples/submit.py", "--", *given, cwd=ROOT, timeout=300)
    assert f"Run folder: {machines / HEAD}/run" in said
    assert {one.node for one in seeded(machines)} == {SECOND}
    assert_sound(machines / HEAD / "run", 20_000)
    for address in (HEAD, SECOND):
        shipped = machines / address / "checkout"
        assert (shipped / "constraints.txt").exists() and not (shipped / ".venv").exists()

    def heads():
        return [p for p in psutil.process_iter(["name"]) if p.info["name"] == "gcs_server"]

    assert heads()
    ray_command("down", "-y", file, cwd=ROOT)
    wait_for(lambda: all(head.status() == psutil.STATUS_ZOMBIE for head in heads()))
