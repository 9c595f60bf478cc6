"""Finds the scene that `unity:PATH` or `unity:editor` names."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from policies.errors import UsageError
from rollick.system import paths
from rollout.envs.draws import has_draws
from rollout.envs.unity.scene import UnityScene

PREFIX, EDITOR = "unity:", "unity:editor"


def look_up_scene(name: str) -> tuple[str, "partial[UnityScene]"]:
    """The reference to store, and what makes the scene.

    A node that was sent `env_files` works in its copy of our folder, so the path from there comes
    first.
    """
    if name == EDITOR:
        return name, partial(UnityScene, ())
    if not (given := name.removeprefix(PREFIX)):
        raise UsageError(f"Name the build, as unity:build/game, or use {EDITOR}.")
    path = Path(os.path.abspath(os.path.expanduser(given)))
    is_on_our_drive = path.drive == Path.cwd().drive
    places = (Path(os.path.relpath(path)), path) if is_on_our_drive else (path,)
    return PREFIX + paths.persistent_path(path), partial(UnityScene, places)


def check_scene(make: Any, args: Mapping[str, Any], wrappers: Sequence[Any]) -> None:
    """Nothing is started for this."""
    if wrappers:
        raise UsageError("A Unity scene takes no `wrappers`. Change the scene, or leave them out.")
    if has_draws(args):
        raise UsageError(
            "A Unity scene has no episodes as a whole, for which to draw `env_args`. Give a "
            "sampler in `env_args.parameters`."
        )
    make(**{"worker_index": 0, **args})
