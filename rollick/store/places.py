"""Gives a command a local path for a run or a file, which the user may have named by a URL.

A URL gets a temporary copy. Errors and the log name the URL, not the copy.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from policies.errors import RunError, UsageError
from rollick.store import checkpoints, msgpack_files, pieces
from rollick.store.object_store import Absent, Busy, StoredFolder, StoreError, Url, parse_url
from rollick.system import paths
from rollick.system.paths import Place

PathLike = str | os.PathLike[str]

MOST_LISTINGS = 5
DOWNLOADS_AT_ONCE = 8

log = logging.getLogger("rollick")


def persistent_path(place: PathLike) -> str:
    """The form to store of something that exists."""
    return str(parse_url(place) or paths.persistent_path(paths.existing(place)))


@contextmanager
def file_to_read(place: PathLike) -> Iterator[Path]:
    if not (url := parse_url(place)):
        yield paths.existing(place)
        return
    with _copy(url) as path:
        if not _fetch_file(url, path):
            raise UsageError(f"There is no file {url}. Check its name.")
        yield path


@contextmanager
def run_to_read(place: PathLike) -> Iterator[Path]:
    """A run's settings and policies, or one checkpoint file."""
    if not (url := parse_url(place)):
        yield paths.existing(place)
        return
    with _copy(url) as path:
        if not (url.suffix == ".msgpack" and _fetch_file(url, path)):
            folder = StoredFolder(url)
            _fetch(folder, path, lambda: list(filter(_plays, _run_files(folder))))
        yield path


@contextmanager
def metrics_to_read(place: PathLike) -> Iterator[Path]:
    """The settings and metrics of a run, or of all the runs below a folder."""
    if not (url := parse_url(place)):
        yield paths.existing(place)
        return

    def is_wanted(file: str) -> bool:
        name = PurePosixPath(file).name
        return name in (paths.CONFIG, paths.CONFIG_BESIDE_USERS) or pieces.is_of_metrics(name)

    with _copy(url) as path:
        folder = StoredFolder(url)
        _fetch(folder, path, lambda: list(filter(is_wanted, folder.names(recursive=True))))
        yield path


@contextmanager
def run_to_write(place: PathLike, exists: bool | None) -> Iterator[Place]:
    """`exists` says whether the run must be there, must be new, or (None) may be either.

    For a URL it holds the lease, fetches the run and uploads what changes.
    """
    if not (url := parse_url(place)):
        yield Place(paths.existing(place) if exists else paths.output(place))
        return
    from rollick.store.folder import already_there
    from rollick.store.lease import Lease
    from rollick.store.uploads import Uploader, retrying

    folder = retrying(lambda: StoredFolder(url), after=Busy)
    found = retrying(lambda: _run_files(folder), after=Busy)
    if exists and not found:
        raise UsageError(f"There is no run folder {url}. Give the one that `rollick train` named.")
    if exists is False and set(found) - {paths.CONFIG}:  # which may be the user's own
        raise already_there(url)
    lease = retrying(lambda: Lease(folder), after=Busy)
    try:
        with _copy(url) as path:
            retrying(lambda: _fetch(folder, path, lambda: _run_files(folder)), after=Busy)
            uploader = Uploader(path, folder, lease)
            try:
                yield Place(path, str(url), lease.check)
            finally:
                with _kept_on_failure(path):
                    uploader.finish()
    finally:
        lease.release()


@contextmanager
def new_file(place: PathLike) -> Iterator[Path]:
    """A file that must not exist yet. A URL gets whatever was written, also after an error."""
    target = parse_url(place) or paths.output(place)
    refuse_existing(target)
    if isinstance(target, Path):
        yield target
        return
    from rollick.store.uploads import retrying

    def upload() -> None:
        with path.open("rb") as file:
            folder.upload(target.name, file)

    folder = StoredFolder(target.parent)
    with _copy(target) as path:
        try:
            yield path
        finally:
            if path.exists():
                with _kept_on_failure(path):
                    retrying(upload)


def refuse_existing(target: Path | Url) -> None:
    if isinstance(target, Path):
        taken = target.exists()
    else:
        taken = target.name in StoredFolder(target.parent).names()
    if taken:
        raise UsageError(f"{target} exists already. Choose another name, or delete it first.")
    refuse_unwritable(target)


def refuse_unwritable(target: Path | Url) -> None:
    """Call before the work whose result goes to `target`."""
    if isinstance(target, Path):
        return msgpack_files.refuse_unwritable(target)
    if not target.name:
        raise UsageError(f"{target} is a bucket. Name a file in it.")
    folder, trial = StoredFolder(target.parent), f"{target.name}.partial"
    folder.write(trial, b"")
    folder.delete(trial)


def write(target: Path | Url, content: bytes) -> None:
    """Whatever happens, `target` is afterwards either whole and new, or as it was."""
    if isinstance(target, Path):
        msgpack_files.write_atomically(target, content)
    else:
        StoredFolder(target.parent).write(target.name, content)


def _run_files(folder: StoredFolder) -> list[str]:
    """What a run needs to go on. Nothing else in the folder is fetched, changed or deleted."""
    own = paths.CONFIG, paths.CONFIG_BESIDE_USERS, paths.SUPERSEDED, paths.ENDING
    saved = filter(checkpoints.is_own, folder.names(checkpoints.FOLDER))
    return [*(name for name in folder.names() if name in own or pieces.is_of_metrics(name)), *saved]


def _plays(name: str) -> bool:
    return name.endswith((".yaml", ".msgpack")) and not name.endswith(checkpoints.REPLAY)


def _fetch_file(url: Url, path: Path) -> bool:
    with suppress(Absent):
        StoredFolder(url.parent).download(url.name, path)
    return path.exists()


def _fetch(folder: StoredFolder, path: Path, names: Callable[[], list[str]]) -> None:
    """A run that is still training may delete a checkpoint or a piece after it has been listed."""
    path.mkdir(exist_ok=True)
    for _ in range(MOST_LISTINGS):
        for outdated in [*path.rglob("*.partial"), *path.rglob(f"{paths.METRICS}*")]:
            outdated.unlink(missing_ok=True)
        missing = [name for name in sorted(names(), reverse=True) if not (path / name).exists()]
        with suppress(Absent), ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(folder.download, missing, [path / name for name in missing]))
            return


@contextmanager
def _copy(url: Url) -> Iterator[Path]:
    """A path that is still free, in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="rollick-") as temporary:
        path = Path(temporary).resolve() / (url.name or "run")

        def rename(record: logging.LogRecord) -> bool:
            if str(path) in (message := record.getMessage()):
                record.msg, record.args = message.replace(str(path), str(url)), ()
            return True

        log.addFilter(rename)
        try:
            yield path
        except (UsageError, RunError) as error:
            error.args = (str(error).replace(str(path), str(url)),)
            raise
        finally:
            log.removeFilter(rename)


@contextmanager
def _kept_on_failure(path: Path) -> Iterator[None]:
    """Moves a copy that could not be uploaded to where it lasts."""
    try:
        yield
    except (StoreError, KeyboardInterrupt) as error:
        paths.runs().mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix="not-uploaded-", dir=paths.runs())
        kept = f"All of it is kept in {Path(shutil.move(path, folder)).resolve()}."
        if isinstance(error, StoreError):
            raise RunError(f"{error}. {kept}") from None
        log.warning("The upload was interrupted. %s", kept)
        raise
