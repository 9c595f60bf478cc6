"""Builds for tests and benchmarks: executables that start the stand-in."""

import json
import shlex
import sys
from pathlib import Path

STAND_IN = Path(__file__).with_name("stand_in.py")


def write_build(folder, packages):
    """`packages` has mlagents-envs and its protobuf."""
    executable = Path(folder, "game.x86_64")
    command = shlex.join(["env", f"PYTHONPATH={packages}", sys.executable, str(STAND_IN)])
    executable.parent.mkdir(parents=True, exist_ok=True)
    executable.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    executable.chmod(0o755)
    return executable


class Game:
    """A build, with what its processes have reported."""

    def __init__(self, folder, packages):
        self.executable, self._report = write_build(folder / "build", packages), folder / "report"
        self.env = f"unity:{folder}/build/game"

    def arguments(self, scene, *more):
        return ["--scene", scene, "--report", str(self._report), *map(str, more)]

    def settings(self, scene, *arguments, **env_args):
        own = {"arguments": self.arguments(scene, *arguments), "probe_steps": 12, **env_args}
        return {f"env_args.{name}": value for name, value in own.items()}

    def reported(self, key):
        lines = self._report.read_text().split("\n")[:-1] if self._report.exists() else []
        return [facts[key] for facts in map(json.loads, lines) if key in facts]
