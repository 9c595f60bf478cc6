"""Opens a stored run, in the same way for every command."""

import os
from pathlib import Path
from typing import Any

from rollick import checkpoints
from rollick.checkpoints import Checkpoint
from rollick.settings_file import config_path, read_settings


def open_run(run: str | os.PathLike[str], best: bool = False) -> Checkpoint:
    return checkpoints.choose(run, best)


def settings_of(run: Path) -> dict[str, Any]:
    return read_settings(config_path(run))
