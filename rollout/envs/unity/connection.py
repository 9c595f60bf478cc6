"""One connection to a build or to the Editor, from the handshake to its end."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from policies.errors import RunError, UsageError
from rollout.envs.base import SimulatorLost
from rollout.envs.unity.build import Build
from rollout.envs.unity.messages import FIELDS, UnityMessage
from rollout.envs.unity.server import OK, Server

COMMUNICATION_VERSION = "1.5.0"
# The release of mlagents-envs whose part we play.
PACKAGE_VERSION = "1.1.0"
POLL_S, QUITTING_S = 0.1, 5.0

log = logging.getLogger("rollick")


class Connection:
    """Without an `executable` it waits for the Editor. `version` is that of Unity's protocol."""

    def __init__(
        self, executable: Path | None, arguments: Sequence[str], port: int, timeout_s: float
    ) -> None:
        self._server, self._timeout_s = Server(port), timeout_s
        self._build: Build | None = None
        self._is_answering = False
        self.version: tuple[int, ...] = ()
        if executable is None:
            log.warning("Press Play in the Unity Editor. Listening on port %d.", self._server.port)
            return
        try:
            self._build = Build(executable, ["--mlagents-port", str(self._server.port), *arguments])
        except BaseException:
            self._server.close()
            raise

    def shake_hands(self, seed: int, num_areas: int) -> None:
        version = self._receive().rl_initialization_output.communication_version
        if not version.startswith("1."):
            raise UsageError(
                f"Unity speaks version {version!r} of ML-Agents' protocol, and Rollick "
                f"{COMMUNICATION_VERSION}. Use com.unity.ml-agents 1.0 or later."
            )
        ours = {
            "seed": seed % 2**31,
            "communication_version": COMMUNICATION_VERSION,
            "package_version": PACKAGE_VERSION,
            "capabilities": dict.fromkeys(FIELDS["Capabilities"], True),
            "num_areas": num_areas,
        }
        self.exchange(UnityMessage(unity_input={"rl_initialization_input": ours}))
        self.version = tuple(map(int, version.split(".")[:2]))

    def exchange(self, message: Any) -> Any:
        """Answers Unity's last call, and returns the UnityOutput of its next."""
        self._server.answer(message)
        return self._receive()

    def _receive(self) -> Any:
        self._is_answering, waited_s = False, 0.0
        # Adding up the polls leaves out any time for which the machine or this job was suspended.
        while (message := self._server.receive(POLL_S)) is None:
            if self._build and self._build.status is not None:
                raise self._failure(f"ended with status {self._build.status}")
            if (waited_s := waited_s + POLL_S) >= self._timeout_s:
                raise self._failure(
                    f"was silent for {self._timeout_s:g} s, which is `env_args.timeout_s`. Some "
                    "agent's Behavior Type must be Default, and without a screen a build needs "
                    "`env_args.no_graphics`"
                )
        if message.header.status != OK:
            raise self._failure("has quit" if self._build else "has left Play mode")
        self._is_answering = True
        return message.unity_output

    def _failure(self, what: str) -> Exception:
        if self._build is None:
            return RunError(f"The Unity Editor {what}.")
        output = self._build.last_output()
        return SimulatorLost(f"The build {what}." + f" Its last output:\n{output}" * bool(output))

    def close(self) -> None:
        try:
            self._server.close()
        finally:
            if self._build:
                self._build.end(QUITTING_S if self._is_answering else 0)
