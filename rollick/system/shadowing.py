"""Notices when a user's file would be imported in place of one of our packages."""

import functools
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

PACKAGES = ("policies", "rollout", "learner")


@functools.cache
def refuse_shadows() -> None:
    """Ray's workers look in the current folder first, even where this process does not."""
    home = Path(__file__).resolve().parents[2]
    for name in PACKAGES:
        found = PathFinder.find_spec(name, [os.getcwd(), *sys.path])
        if found and found.origin and Path(found.origin).resolve().parent != home / name:
            raise ImportError(
                f"{found.origin} hides Rollick's own `{name}` package. "
                f"Rename it, to my_{name} for example.",
                name=name,
            )
