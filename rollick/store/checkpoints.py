"""A run folder's checkpoints: what one holds, which are kept, and which is opened."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from policies.config import ModelConfig
from policies.errors import UsageError
from policies.spec import EnvSpec
from rollick.store import migrations, msgpack_files

VERSION = 4
REPLAY_VERSION = 2
FOLDER = "checkpoints"
BEST = "best.msgpack"
REPLAY = "replay.msgpack"
KEPT = 3
# The fingerprint of a run that has no environment.
WITHOUT_ENV = "none"

log = logging.getLogger("rollick")


@dataclass(frozen=True)
class Checkpoint:
    """`learner` is `Learner.state()`, and `counters` are the driver's.

    `code` has the source of the user's modules, and `fingerprint` stands for an environment that
    `settings` cannot name. `greedy` says whether the policy is played by its likeliest actions or
    by sampling.
    """

    settings: dict[str, Any]
    env_spec: EnvSpec
    model_config: ModelConfig
    learner: dict[str, Any]
    counters: dict[str, Any]
    code: dict[str, Any]
    fingerprint: str
    greedy: bool = True
    # Not stored: where `settings` are those under which it plays, the ones that it was saved with.
    trained_with: dict[str, Any] = field(default_factory=dict, compare=False)


def listed(run: Path) -> list[Path]:
    """The run's checkpoints, newest first. Files with other names, such as copies, are left out."""
    found = (run / FOLDER).glob("step-*.msgpack")
    return sorted((one for one in found if is_numbered(f"{FOLDER}/{one.name}")), reverse=True)


def is_numbered(name: str) -> bool:
    """Whether this path within a run folder is the checkpoint of a step."""
    return bool(re.fullmatch(rf"{FOLDER}/step-\d{{16}}\.msgpack", name))


def is_own(name: str) -> bool:
    return is_numbered(name) or name in (f"{FOLDER}/{BEST}", f"{FOLDER}/{REPLAY}")


def has_any(run: Path) -> bool:
    return bool(listed(run)) or (run / FOLDER / BEST).exists()


def save(run: Path, checkpoint: Checkpoint, best: bool) -> None:
    path = run / FOLDER / f"step-{checkpoint.learner['steps']:016d}.msgpack"
    path.parent.mkdir(exist_ok=True)
    # A replay is large and only `resume` needs it, so there is one, in a file of its own.
    if replay := checkpoint.learner["algorithm"].pop("replay", None):
        save_replay(run, replay)
    # The best comes first, so that no checkpoint names a best score whose policy is missing.
    for target in (path.with_name(BEST), path) if best else (path,):
        msgpack_files.save(target, "checkpoint", VERSION, _to_data(checkpoint))
    # A higher step than this can only be a damaged file that `resume` passed over.
    for old in [one for one in listed(run) if one <= path][KEPT:]:
        old.unlink()
    for unfinished in path.parent.glob("*.partial"):
        unfinished.unlink()


def save_best(run: Path, checkpoint: Checkpoint) -> None:
    msgpack_files.save(run / FOLDER / BEST, "checkpoint", VERSION, _to_data(checkpoint))


def save_replay(run: Path, replay: dict[str, Any]) -> None:
    msgpack_files.save(run / FOLDER / REPLAY, "replay", REPLAY_VERSION, replay)


def discard_replay(run: Path) -> None:
    (run / FOLDER / REPLAY).unlink(missing_ok=True)


def _to_data(checkpoint: Checkpoint) -> dict[str, Any]:
    """The file format has other names for three of the fields."""
    data = dict(vars(checkpoint))
    del data["trained_with"]
    data["world"] = data.pop("env_spec").to_data()
    data["design"] = data.pop("model_config").to_data()
    data["tally"] = data.pop("counters")
    return data


def read(path: Path) -> Checkpoint:
    version, data = msgpack_files.load_with_version(path, "checkpoint", VERSION)
    try:
        data["env_spec"] = EnvSpec.from_data(data.pop("world"))
        data["model_config"] = ModelConfig.from_data(data.pop("design"))
        data["counters"] = data.pop("tally")
        data["settings"] = with_lists(data["settings"])
        return Checkpoint(**migrations.checkpoint(data, version))
    except (TypeError, LookupError, AttributeError):
        raise msgpack_files.Damaged(
            f"{path} is damaged: parts of a checkpoint are missing."
        ) from None


def with_lists(value: Any) -> Any:
    """Storage gives tuples where the settings had lists."""
    if isinstance(value, dict):
        return {key: with_lists(inner) for key, inner in value.items()}
    return [with_lists(inner) for inner in value] if isinstance(value, tuple) else value


def best(run: Path) -> Checkpoint:
    if not (run / FOLDER / BEST).exists():
        raise UsageError(f"{run} stopped before its first evaluation, so it has no best policy.")
    return read(run / FOLDER / BEST)


def add_replay(run: Path, checkpoint: Checkpoint) -> None:
    """Puts the run's saved replay, if there is a whole one, into the learner's state."""
    if (path := run / FOLDER / REPLAY).exists():
        try:
            checkpoint.learner["algorithm"]["replay"] = msgpack_files.load(
                path, "replay", REPLAY_VERSION
            )
        except msgpack_files.Damaged as error:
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
        except msgpack_files.Damaged as error:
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
