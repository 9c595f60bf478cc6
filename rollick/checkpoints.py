"""A run folder's checkpoints: what one holds, which are kept, and which is opened."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from policies.design import Design
from policies.errors import UsageError
from policies.spec import World
from rollick import storage
from rollick.places import CONFIG as CONFIG
from rollick.released import with_released_behaviour

VERSION = 2
REPLAY_VERSION = 1
FOLDER = "checkpoints"
BEST = "best.msgpack"
REPLAY = "replay.msgpack"
KEPT = 3

log = logging.getLogger("rollick")


@dataclass(frozen=True)
class Checkpoint:
    """`learner` is `Learner.state()`, and `tally` the driver's counters.

    `code` has the source of the user's encoder and network, and `fingerprint` stands for an
    environment that `settings` cannot name. Version 1 has neither.
    """

    settings: dict[str, Any]
    world: World
    design: Design
    learner: dict[str, Any]
    tally: dict[str, Any]
    code: dict[str, Any] = field(default_factory=dict)
    fingerprint: str = ""


def listed(run: Path) -> list[Path]:
    """Newest first. Files with other names, such as a user's copies, are not ours."""
    found = (run / FOLDER).glob("step-*.msgpack")
    return sorted((one for one in found if re.fullmatch(r"step-\d{16}", one.stem)), reverse=True)


def has_any(run: Path) -> bool:
    return bool(listed(run)) or (run / FOLDER / BEST).exists()


def save(run: Path, checkpoint: Checkpoint, best: bool) -> None:
    path = run / FOLDER / f"step-{checkpoint.learner['steps']:016d}.msgpack"
    path.parent.mkdir(exist_ok=True)
    described = {"world": checkpoint.world.to_data(), "design": checkpoint.design.to_data()}
    # A replay is large and only `resume` needs it, so there is one, in a file of its own.
    if replay := checkpoint.learner["algorithm"].pop("replay", None):
        storage.save(path.with_name(REPLAY), "replay", REPLAY_VERSION, replay)
    for target in (path, *[path.with_name(BEST)] * best):
        storage.save(target, "checkpoint", VERSION, vars(checkpoint) | described)
    # A higher step than this can only be a damaged file that `resume` passed over.
    for old in [one for one in listed(run) if one <= path][KEPT:]:
        old.unlink()
    for unfinished in path.parent.glob("*.partial"):
        unfinished.unlink()


def read(path: Path) -> Checkpoint:
    data = storage.load(path, "checkpoint", VERSION)
    try:
        data["world"], data["design"] = World.from_data(data["world"]), Design(**data["design"])
        data["settings"] = with_released_behaviour(_with_lists(data["settings"]))
        return Checkpoint(**data)
    except (TypeError, LookupError, AttributeError):
        raise storage.Damaged(f"{path} is damaged: parts of a checkpoint are missing.") from None


def _with_lists(value: Any) -> Any:
    """Storage gives tuples where the settings had lists."""
    if isinstance(value, dict):
        return {key: _with_lists(inner) for key, inner in value.items()}
    return [_with_lists(inner) for inner in value] if isinstance(value, tuple) else value


def best(run: Path) -> Checkpoint:
    if not (run / FOLDER / BEST).exists():
        raise UsageError(f"{run} stopped before its first evaluation, so it has no best policy.")
    return read(run / FOLDER / BEST)


def add_replay(run: Path, checkpoint: Checkpoint) -> None:
    """Puts the run's saved replay, if there is a whole one, into the learner's state."""
    if (path := run / FOLDER / REPLAY).exists():
        try:
            checkpoint.learner["algorithm"]["replay"] = storage.load(path, "replay", REPLAY_VERSION)
        except storage.Damaged as error:
            log.warning("%s", error)


def latest(run: Path) -> Checkpoint:
    """The newest whole checkpoint of a run folder, or the checkpoint file given."""
    if run.is_file():
        return read(run)
    if not run.is_dir():
        raise UsageError(f"There is no folder {run}. Give the one that `rollick train` named.")
    damaged = []
    best_path = run / FOLDER / BEST
    for path in listed(run) + ([best_path] if best_path.exists() else []):
        try:
            checkpoint = read(path)
        except storage.Damaged as error:
            damaged.append(error)
            continue
        for partial in (run / FOLDER).glob("*.partial"):
            log.warning("%s is from a save that did not finish. Using %s.", partial, path.name)
        for skipped in damaged:
            log.warning("%s Using %s.", skipped, path.name)
        if path == best_path and not damaged:
            log.warning("%s is the only checkpoint left in %s, so it is used.", BEST, run)
        return checkpoint
    if damaged:
        raise UsageError(f"{damaged[0]} No earlier one is whole: restore a copy, or train again.")
    raise UsageError(f"{run} holds no checkpoint. Give the folder that `rollick train` named.")
