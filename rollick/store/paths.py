"""What a path means. A Ray job runs in a throwaway copy of the user's folder."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

JOB_RUNS = "~/rollick-runs"
CONFIG = "config.yaml"
CONFIG_BESIDE_USERS = "config.run.yaml"
METRICS = "metrics.jsonl"
SUPERSEDED = "metrics.superseded.jsonl"
ENDING = "ending.txt"
HEADER_START = "# Rollick run folder, format"


@dataclass(frozen=True)
class Place:
    """Where a run is written. `check()` raises if this process may no longer write there."""

    path: Path
    url: str | None = None
    check: Callable[[], None] = lambda: None

    @property
    def out(self) -> Path | str:
        return self.url or self.path


def in_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def runs() -> Path:
    """Where run folders go by default."""
    return Path(JOB_RUNS if in_job() else "runs").expanduser()


def output(path: str | os.PathLike[str]) -> Path:
    """Where something is written so that it outlives a job."""
    return ((runs() if in_job() else Path()) / Path(path).expanduser()).resolve()


def existing(path: str | os.PathLike[str]) -> Path:
    """Something that an earlier job wrote, or else that the user's folder holds."""
    return output(path) if output(path).exists() else Path(path).expanduser().resolve()


def config_path(run: Path) -> Path:
    """Where a run keeps its settings. That is never a `config.yaml` that the user put there."""
    config, beside = run / CONFIG, run / CONFIG_BESIDE_USERS
    if beside.exists():
        return beside
    if not config.is_file() or (run / "checkpoints").exists() or (run / METRICS).exists():
        return config
    first, _, rest = config.read_bytes().partition(b"\n")
    has_comments = re.search(rb"(^|\s)#", rest)
    return config if first.startswith(HEADER_START.encode()) and not has_comments else beside


def lasting(path: Path) -> str:
    """The form to store of an absolute path. The next job has another copy of the folder."""
    inside = in_job() and path.is_relative_to(Path.cwd())
    return str(path.relative_to(Path.cwd()) if inside else path)
