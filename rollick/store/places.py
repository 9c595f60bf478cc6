"""Runs, files and folders, which the user may have named by a path or by a URL.

`Folder` reads and writes single files in either. Where a command needs a local path, a URL gets a
temporary copy. Errors and the log then name the URL, not the copy.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

from policies.errors import RunError, UsageError
from rollick.store import checkpoints, msgpack_files, pieces
from rollick.store.folder import already_there, locked
from rollick.store.lease import Lease
from rollick.store.object_store import Absent, Busy, StoredFolder, StoreError, Url, parse_url
from rollick.store.uploads import Uploader, retrying
from rollick.system import paths
from rollick.system.paths import Place

PathLike = str | os.PathLike[str]

MOST_LISTINGS = 5
DOWNLOADS_AT_ONCE = 8

log = logging.getLogger("rollick")


class Folder:
    """A folder on a disk or in an object store. Names are relative to it."""

    def __init__(self, place: Path | Url) -> None:
        self.out, self.url = str(place), place if isinstance(place, Url) else None

    @cached_property
    def _store(self) -> StoredFolder | None:
        return StoredFolder(self.url) if self.url else None

    def place(self, name: str) -> str:
        return f"{self.out}/{name}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes from writing here."""
        if not self._store:
            if Path(self.out).is_file():
                raise UsageError(f"{self.out} is a file. --out must be a folder.")
            with locked(Path(self.out)):
                yield
            return
        lease = Lease(self._store)
        try:
            yield
        finally:
            lease.release()

    def names(self, folder: str) -> list[str]:
        """The files in `folder`, with `folder` before each."""
        if self._store:
            return self._store.names(folder)
        return [f"{folder}/{one.name}" for one in Path(self.out, folder).glob("*") if one.is_file()]

    def has(self, name: str) -> bool:
        """For a name in this folder itself, and not in one below it."""
        return name in self._store.names() if self._store else Path(self.out, name).exists()

    def read(self, name: str) -> bytes | None:
        with suppress(Absent, FileNotFoundError):
            return self._store.read(name)[0] if self._store else Path(self.out, name).read_bytes()
        return None

    def write(self, name: str, content: bytes) -> None:
        """Whatever happens, the file is afterwards either whole and new, or as it was."""
        if self._store:
            self._store.write(name, content)
        else:
            Path(self.out, name).parent.mkdir(parents=True, exist_ok=True)
            msgpack_files.write_atomically(Path(self.out, name), content)

    def delete(self, name: str) -> None:
        if self._store:
            self._store.delete(name)
        else:
            Path(self.out, name).unlink(missing_ok=True)

    def refuse_unwritable(self, name: str) -> None:
        if not self._store:
            return msgpack_files.refuse_unwritable(Path(self.out, name))
        if not name:
            raise UsageError(f"{self.out} is a bucket. Name a file in it.")
        self._store.write(trial := f"{name}.partial", b"")
        self._store.delete(trial)


def persistent_path(place: PathLike) -> str:
    """The form to store of something that exists."""
    return str(parse_url(place) or paths.persistent_path(paths.existing(place)))


def file_to_read(place: PathLike) -> AbstractContextManager[Path]:
    def fetch(url: Url, path: Path) -> None:
        if not _fetch_file(url, path):
            raise UsageError(f"There is no file {url}. Check its name.")

    return _to_read(place, fetch)


def run_to_read(place: PathLike) -> AbstractContextManager[Path]:
    """A run's settings and policies, or one checkpoint file."""

    def fetch(url: Url, path: Path) -> None:
        if not (url.suffix == ".msgpack" and _fetch_file(url, path)):
            folder = StoredFolder(url)
            _fetch(folder, path, lambda: list(filter(_plays, _run_files(folder))))

    return _to_read(place, fetch)


def metrics_to_read(place: PathLike) -> AbstractContextManager[Path]:
    """The settings and metrics of a run, or of all the runs below a folder."""

    def fetch(url: Url, path: Path) -> None:
        folder = StoredFolder(url)
        _fetch(folder, path, lambda: list(filter(_plots, folder.names(recursive=True))))

    return _to_read(place, fetch)


@contextmanager
def _to_read(place: PathLike, fetch: Callable[[Url, Path], None]) -> Iterator[Path]:
    if not (url := parse_url(place)):
        yield paths.existing(place)
        return
    with _copy(url) as path:
        fetch(url, path)
        yield path


@contextmanager
def run_to_write(place: PathLike, exists: bool | None) -> Iterator[Place]:
    """`exists` says whether the run must be there, must be new, or (None) may be either.

    For a URL it holds the lease, fetches the run and uploads what changes.
    """
    if not (url := parse_url(place)):
        yield Place(paths.existing(place) if exists else paths.output(place))
        return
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
    if Folder(target.parent).has(target.name):
        raise UsageError(f"{target} exists already. Choose another name, or delete it first.")
    refuse_unwritable(target)
    if isinstance(target, Path):
        yield target
        return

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


def refuse_unwritable(target: Path | Url) -> None:
    """Call before the work whose result goes to `target`."""
    Folder(target.parent).refuse_unwritable(target.name)


def write(target: Path | Url, content: bytes) -> None:
    Folder(target.parent).write(target.name, content)


def _run_files(folder: StoredFolder) -> list[str]:
    """What a run needs to go on. Nothing else in the folder is fetched, changed or deleted."""
    own = paths.CONFIG, paths.CONFIG_BESIDE_USERS, paths.SUPERSEDED, paths.ENDING
    saved = filter(checkpoints.is_own, folder.names(checkpoints.FOLDER))
    return [*(name for name in folder.names() if name in own or pieces.is_of_metrics(name)), *saved]


def _plays(name: str) -> bool:
    return name.endswith((".yaml", ".msgpack")) and not name.endswith(checkpoints.REPLAY)


def _plots(file: str) -> bool:
    name = PurePosixPath(file).name
    return name in (paths.CONFIG, paths.CONFIG_BESIDE_USERS) or pieces.is_of_metrics(name)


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
