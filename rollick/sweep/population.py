"""Lets one member of a population go on from the run of another."""

import re
from typing import Any

from rollick.store import checkpoints, pieces
from rollick.sweep.folder import SweepFolder
from rollick.system import paths

History = list[dict[str, Any]]

MOST_ATTEMPTS = 5


def take_over(folder: SweepFolder, donor: str, member: str, own: History) -> tuple[int, History]:
    """Gives `member` the newest checkpoint of `donor`, and the metrics that led to it.

    Returns the step at which the member then stands, and the history of its policy. If the donor
    has finished since Tune chose it, the member keeps its own run.
    """
    # The donor may be training, and may delete a checkpoint after it has been listed.
    for _ in range(MOST_ATTEMPTS):
        saved, record = _numbered(folder, donor), folder.record(donor)
        if not saved or not record or record.status != "unfinished":
            break
        if (checkpoint := folder.read(f"{donor}/{saved[-1]}")) is not None:
            _replace(folder, donor, member, saved[-1], checkpoint)
            return _step(saved[-1]), record.history
    return max(map(_step, _numbered(folder, member)), default=0), own


def _replace(folder: SweepFolder, donor: str, member: str, name: str, checkpoint: bytes) -> None:
    """After any one of its steps, the member's folder holds a run that can be resumed."""
    own = (f"{member}/{one}" for one in (paths.SUPERSEDED, paths.METRICS))
    aside = (pieces.read(folder.read, one) for one in own)
    folder.write(f"{member}/{paths.SUPERSEDED}", b"".join(aside))
    folder.write(f"{member}/{name}", checkpoint)
    for other in _numbered(folder, member):
        if other != name:
            folder.delete(f"{member}/{other}")
    folder.write(f"{member}/{paths.METRICS}", pieces.read(folder.read, f"{donor}/{paths.METRICS}"))
    for other in (f"{checkpoints.FOLDER}/{one}" for one in (checkpoints.BEST, checkpoints.REPLAY)):
        if (content := folder.read(f"{donor}/{other}")) is None:
            folder.delete(f"{member}/{other}")
        else:
            folder.write(f"{member}/{other}", content)


def _numbered(folder: SweepFolder, trial: str) -> list[str]:
    """The trial's checkpoints of a step, oldest first, by their path within its folder."""
    found = folder.names(f"{trial}/{checkpoints.FOLDER}")
    return sorted(filter(checkpoints.is_numbered, (one.partition("/")[2] for one in found)))


def _step(name: str) -> int:
    return int(re.sub(r"\D", "", name))
