"""What a path means. A Ray job runs in a throwaway copy of the user's folder."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import yaml

from policies.errors import UsageError

JOB_RUNS = "~/rollick-runs"
CONFIG = "config.yaml"
CONFIG_BESIDE_USERS = "config.run.yaml"
METRICS = "metrics.jsonl"
SUPERSEDED = "metrics.superseded.jsonl"
ENDING = "ending.txt"
# `ray up` leaves its cluster file here on the head.
LAUNCHED_WITH = "~/ray_bootstrap_config.yaml"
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


def refuse_temporary_machine() -> None:
    """For a run with no `out`, on a machine whose disk is deleted with its cluster."""
    launched = Path(LAUNCHED_WITH).expanduser()
    if "RAY_CLUSTER_NAME" in os.environ and "KUBERNETES_SERVICE_HOST" in os.environ:
        loss = "This is a pod of KubeRay, whose disk is deleted with it"
    elif launched.exists() and yaml.safe_load(launched.read_bytes())["provider"]["type"] != "local":
        loss = "This is the head of a cloud cluster, whose disk `ray down` deletes"
    else:
        return
    raise UsageError(
        f"{loss}, and the run has no `out`. Set `out` to a place that lasts, such as "
        "s3://my-bucket/night."
    )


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


def persistent_path(path: Path) -> str:
    """The form to store of an absolute path. The next job has another copy of the folder."""
    inside = in_job() and path.is_relative_to(Path.cwd())
    return str(path.relative_to(Path.cwd()) if inside else path)
