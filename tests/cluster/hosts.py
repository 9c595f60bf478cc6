"""Test hosts: machines that share only this one's kernel and its installed programs.

Each has its own address, name, processes, `/etc`, `/tmp` and home. They hang on one bridge inside
the tests' network namespace, and have no route to anywhere else.
"""

import ipaddress
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import psutil

from tests.helpers import ROOT, assert_all_end, wait_for

NETWORK = ipaddress.ip_network("192.0.2.0/24")
BRIDGE, BRIDGE_ADDRESS = "hosts", str(NETWORK[1])
HOME = "/home/ubuntu"
WHEELS = ROOT / ".wheels"

# It runs in the host's folder. A checkout or a Python that lies under /tmp or /home has to stay in
# sight when those are replaced, so the arguments name the folders to keep.
BOOT = """
set -e
hostname "$NAME"
until ip link show eth0 >/dev/null 2>&1; do sleep 0.05; done
ip link set lo up
ip address add "$ADDRESS" dev eth0
ip link set eth0 up

mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mount -t overlay overlay -o lowerdir=/etc,upperdir=etc,workdir=work /etc
for folder; do
  mkdir -p ".$folder"
  mount --bind "$folder" ".$folder"
done
mount --no-canonicalize --rbind home /home
mount --no-canonicalize --rbind tmp /tmp

# apt has no sources, and works on a copy of the list of what is installed.
cp /var/lib/dpkg/status /run/status
for folder in /etc/apt /var/lib/apt /var/cache/apt /var/lib/dpkg; do
  mount -t tmpfs tmpfs $folder
done
cp /run/status /var/lib/dpkg
mkdir -p /run/sshd /var/lib/apt/lists /etc/apt/apt.conf.d /etc/apt/preferences.d
touch /etc/apt/sources.list

cd
/usr/sbin/sshd -D -e -f /etc/ssh/test_config &
wait
"""
SSHD = """
HostKey /etc/ssh/test_key
PasswordAuthentication no
PermitRootLogin prohibit-password
StrictModes no
"""
# On a host with an installation of its own, these programs must start from that, and not warm.
INSTALLED = "rollick", "worker", "ray start"
# For `warm.variables`. As on a slow disk, one agent misses Ray's deadline after `Host.slow_down`.
SLOW_AGENT = """
import os, sys, time
if any(x.endswith("/dashboard/agent.py") for x in sys.orig_argv) and os.path.exists("/tmp/slow"):
    os.remove("/tmp/slow")
    time.sleep(20)
"""


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


def new_key(path):
    """Writes a private key, and returns the public one."""
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


def name_of(address):
    return f"host{address.rpartition('.')[2]}"


class Host:
    """Its user is `ubuntu`, who has root's number. `home` is where the test sees that user's files.

    `python3` is the one behind the tests' environment, without that environment's packages.
    """

    def __init__(self, folder, address, shared, public_key, variables):
        self.address, self.name, self.folder = address, name_of(address), folder
        self.home = folder / HOME.lstrip("/")
        python = Path(sys.executable).resolve()
        self.variables = {
            "HOME": HOME,
            "PATH": f"{HOME}/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "TEST_NODE": self.name,
            "RAY_USAGE_STATS_ENABLED": "0",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(WHEELS),
            "PIP_COMPILE": "0",  # most of torch is never imported
            "PIP_CONFIG_FILE": os.devnull,
        } | variables
        self._write_files(public_key)
        (self.home / "bin").mkdir()
        (self.home / "bin/python3").symlink_to(python)
        needed = {shared, ROOT, Path(sys.prefix), Path(sys.base_prefix)}
        if server := variables.get("TEST_WARM_SERVER"):
            needed.add(Path(server).parent)
        kept = [path for path in sorted(needed) if path.parts[1] in ("tmp", "home")]
        apart = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        given = {"NAME": self.name, "ADDRESS": f"{address}/{NETWORK.prefixlen}"}
        with open(folder / "boot.log", "w") as log:
            self._boot = subprocess.Popen(
                [*apart, "bash", "-c", BOOT, "boot", *kept],
                cwd=folder,
                env=self.variables | given,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        (self._first,) = wait_for(psutil.Process(self._boot.pid).children)
        ip("link", "add", self.name, "type", "veth", "peer", "eth0", "netns", self._first.pid)
        ip("link", "set", self.name, "master", BRIDGE, "up")
        wait_for(self._listens)

    def _write_files(self, public_key):
        users = Path("/etc/passwd").read_text()
        exports = (f"export {key}={shlex.quote(x)}\n" for key, x in self.variables.items())
        names = (f"{address} {name_of(str(address))}\n" for address in NETWORK.hosts())
        files = {
            "etc/passwd": f"ubuntu:*:0:0::{HOME}:/bin/bash\n{users}",
            "etc/sudoers": "Defaults !pam_acct_mgmt, !pam_session\nubuntu ALL=NOPASSWD: ALL\n",
            "etc/hosts": "127.0.0.1 localhost\n" + "".join(names),
            "etc/resolv.conf": "",
            "etc/profile": "".join(exports),
            "etc/ssh/test_config": SSHD,
            "home/ubuntu/.bashrc": "",
            "home/ubuntu/.ssh/authorized_keys": public_key,
        }
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        new_key(self.folder / "etc/ssh/test_key")
        for name in ("work", "tmp"):
            (self.folder / name).mkdir()
        (self.folder / "tmp").chmod(0o1777)

    def prepare(self, without=()):
        """Lends `~/rollick-venv` the tests' libraries, but for the modules in `without`.

        A cluster file's commands then find them installed, and pip installs only Rollick.
        """
        folder = self.home / "rollick-venv"
        site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        site.mkdir(parents=True)
        hiding = f"import sys; sys.modules.update(dict.fromkeys({list(without)}))"
        (site / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n{hiding}\n")
        (folder / "bin").mkdir()
        for name, module in ("pip", "pip._internal.cli.main"), ("ray", "ray.scripts.scripts"):
            program = f"from {module} import main\nraise SystemExit(main())\n"
            (folder / "bin" / name).write_text(f"#!{HOME}/{folder.name}/bin/python\n{program}")
            (folder / "bin" / name).chmod(0o755)

    def slow_down(self):
        (self.folder / "tmp/slow").touch()

    def _listens(self):
        said = (self.folder / "boot.log").read_text()
        assert self._boot.poll() is None, said
        return "Server listening" in said

    def start(self, *command, **options):
        enter = ["nsenter", f"--target={self._first.pid}", "--net", "--uts", "--pid", "--mount"]
        command = [*enter, "--wd", *map(str, command)]
        return subprocess.Popen(command, env=self.variables, stdin=subprocess.DEVNULL, **options)

    def run(self, *command, timeout=300):
        """All that it printed, through a file, since a daemon would keep a pipe open."""
        with tempfile.TemporaryFile("w+") as said:
            status = self.start(*command, stdout=said, stderr=said).wait(timeout)
            said.seek(0)
            text = said.read()
        assert status == 0, text
        return text

    def processes(self):
        found = psutil.process_iter(["name", "cmdline", "status"])
        live = (p for p in found if p.info["status"] != psutil.STATUS_ZOMBIE)
        ours = os.readlink(f"/proc/{self._first.pid}/ns/pid")
        return [p for p in live if _namespace(p) == ours]

    def programs(self):
        return {process.info["name"] for process in self.processes()}

    def log(self, name):
        """One of Ray's logs on this host."""
        return "".join(p.read_text() for p in self.folder.glob(f"tmp/ray/session_2*/logs/{name}"))

    def switch_off(self):
        """The cable goes first, so that its peers hear nothing of it."""
        if self._boot.poll() is None:
            ip("link", "delete", self.name)
            self._boot.kill()
            self._boot.wait()
            assert_all_end([self._first])


def _namespace(process):
    try:
        return os.readlink(f"/proc/{process.pid}/ns/pid")
    except OSError:
        return None


class Hosts:
    """`shared` is a folder that the test and every host see, under the same path."""

    def __init__(self):
        self._folder = Path(tempfile.mkdtemp())
        # On a disk, writing and deleting each host's torch would add minutes.
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", self._folder], check=True)
        self.shared = self._folder / "shared"
        self.shared.mkdir()
        self.all = []
        ip("link", "add", BRIDGE, "address", "02:00:00:00:00:01", "type", "bridge")
        ip("address", "add", f"{BRIDGE_ADDRESS}/{NETWORK.prefixlen}", "dev", BRIDGE)
        ip("link", "set", BRIDGE, "up")

    def boot(self, address, public_key="", **variables):
        folder = self._folder / str(len(self.all))
        self.all.append(Host(folder, address, self.shared, public_key, variables))
        return self.all[-1]

    def boot_installed(self, address, **variables):
        """A host that has the tests' own installation of Rollick on its path."""
        path = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
        return self.boot(address, PATH=path, **variables)

    def close(self):
        for host in self.all:
            host.switch_off()
            # pytest shows this if the test has failed.
            print(f"The autoscaler on {host.name}:\n{host.log('monitor.*')[-20_000:]}")
        ip("link", "delete", BRIDGE)
        subprocess.run(["umount", "--lazy", self._folder], check=True)
        self._folder.rmdir()
