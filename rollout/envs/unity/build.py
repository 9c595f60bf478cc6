"""Finds a build's executable, and runs it so that it cannot outlive this process."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from policies.errors import UsageError

SUFFIXES = ".app", ".exe", ".x86_64", ".x86"
LOG_TAIL_BYTES = 2000
# It is told a process id, and kills that process and its group once its input is closed. The
# system closes that however we end.
GUARD = """
import os, signal, sys
pid = int(sys.stdin.read() or 0)
try:
    if pid:
        os.killpg(pid, signal.SIGKILL) if hasattr(os, "killpg") else os.kill(pid, signal.SIGTERM)
except OSError:
    pass
"""


def find_executable(places: Sequence[Path], platform: str = sys.platform) -> Path:
    """The first of the `places` that has a build. Each may be named with any platform's suffix."""
    for place in places:
        stem = place.with_suffix("") if place.suffix in SUFFIXES else place
        if platform == "darwin":
            inside = Path(f"{stem}.app", "Contents", "MacOS")
            found = [inside / stem.name, *sorted(inside.glob("*"))]
        elif platform == "win32":
            programs = sorted(place.glob("*.exe"))
            found = [Path(f"{stem}.exe"), *(p for p in programs if "CrashHandler" not in p.name)]
        else:
            found = [Path(f"{stem}.x86_64"), Path(f"{stem}.x86")]
        if executable := next((one for one in (*found, place, stem) if one.is_file()), None):
            return executable.absolute()
    raise UsageError(
        f"There is no Unity build at {places[-1]} on {socket.gethostname()}. Name its executable, "
        "as unity:build/game for build/game.x86_64, game.app or game.exe. For other nodes, put it "
        "at the same path there, or send its folder along in `env_files`."
    )


class Build:
    """A running build. What it prints is kept, to explain a crash."""

    def __init__(self, executable: Path, arguments: Sequence[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # Each has its own session, so that Ctrl-C reaches only the run, which then saves.
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        # gRPC would dial even localhost through a proxy.
        direct = ",".join(filter(None, [os.environ.get("no_proxy"), "localhost", "127.0.0.1"]))
        try:
            self._process = subprocess.Popen(
                [executable, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                env=os.environ | {"no_proxy": direct},
                start_new_session=True,
            )
        except OSError as error:
            self._guard.communicate()
            self._log.close()
            raise UsageError(
                f"{executable} cannot be started: {error.strerror}. It must be a build for this "
                "platform, and executable, as after chmod +x."
            ) from None
        assert self._guard.stdin
        os.write(self._guard.stdin.fileno(), b"%d" % self._process.pid)

    @property
    def status(self) -> int | None:
        """None while it runs."""
        return self._process.poll()

    def last_output(self) -> str:
        self._log.seek(max(os.fstat(self._log.fileno()).st_size - LOG_TAIL_BYTES, 0))
        return self._log.read().decode(errors="replace").strip()

    def end(self, grace_s: float) -> None:
        """It has `grace_s` to quit by itself."""
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(grace_s)
        finally:
            if hasattr(os, "killpg"):
                with suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._guard.kill()
            self._guard.communicate()
            self._process.wait()
            self._log.close()
