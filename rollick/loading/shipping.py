"""Carries the user's code, and the data files of `env_files`, to nodes that lack them."""

import errno
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from policies.errors import UsageError
from rollick.loading import user_code
from rollick.store import paths

MOST_CODE_BYTES = 20_000_000
MOST_DATA_BYTES = 200_000_000
MOST_DATA_FILES = 20_000


class Bundle(NamedTuple):
    """`code` has the Python files by the folder that they are imported from. All paths are
    absolute. `programs` are the data that can be executed, and `folder` is the current one.
    """

    code: dict[Path, dict[Path, bytes]]
    data: dict[Path, bytes]
    programs: set[Path]
    folder: Path
    import_path: list[str]


def data_files(given: Sequence[str]) -> tuple[list[str], list[Path]]:
    """The entries to store for `env_files`, and the files that they stand for."""
    places, size = [Path(os.path.abspath(Path(one).expanduser())) for one in given], 0
    files: dict[Path, None] = {}
    for place in places:
        if not place.exists():
            raise UsageError(f"`env_files`: there is no file or folder {place}. Check its name.")
        for file in _files_in(place):
            files[file] = None
            size += file.stat().st_size
            if size > MOST_DATA_BYTES or len(files) > MOST_DATA_FILES:
                raise UsageError(
                    f"`env_files` holds over {MOST_DATA_BYTES / 1e6:g} MB or {MOST_DATA_FILES:,} "
                    "files. Put larger data on every node, or on a shared disk."
                )
    return list(map(paths.lasting, places)), list(files)


def _files_in(place: Path) -> Iterator[Path]:
    if place.is_file():
        yield place
    for folder, folders, names in os.walk(place, followlinks=True):
        folders[:] = [name for name in folders if name not in (".git", "__pycache__")]
        yield from (file for name in names if (file := Path(folder, name)).is_file())


def bundle(env_files: Sequence[str]) -> Bundle:
    data = {file: file.read_bytes() for file in data_files(env_files)[1]}
    programs = {file for file in data if os.access(file, os.X_OK)}
    return Bundle(_code(), data, programs, Path.cwd(), [os.path.abspath(path) for path in sys.path])


def _code() -> dict[Path, dict[Path, bytes]]:
    """The user's modules that are imported, then up to a limit the Python files beside them."""
    imported: dict[Path, Path] = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if (
            file
            and Path(file).is_absolute()
            and file.endswith(".py")
            and user_code.is_users(module)
        ):
            path = Path(file)
            depth = name.count(".") + (path.name == "__init__.py")
            if path.is_file() and depth < len(path.parents):
                imported[path] = path.parents[depth]
    beside = {other: root for path, root in imported.items() for other in path.parent.glob("*.py")}
    files: dict[Path, dict[Path, bytes]] = {}
    room = MOST_CODE_BYTES
    for path, root in (imported | beside).items():
        if path.is_file() and (room := room - path.stat().st_size) >= 0:
            files.setdefault(root, {})[path] = path.read_bytes()
    return files


def unbundle(bundle: Bundle, cache: Path) -> None:
    """Makes the code importable, from a copy in `cache` where this machine lacks it.

    If it lacks any of the data, or has other content, all is copied, in the driver's layout. So a
    path that is relative to the code or to the current folder still leads to its file.
    """
    same_data = all(file.is_file() and file.read_bytes() == b for file, b in bundle.data.items())
    copied = {} if same_data else dict(bundle.data)
    moved = [
        root for root, own in bundle.code.items() if not (same_data and all(map(Path.is_file, own)))
    ]
    for root in moved:
        copied |= bundle.code[root]
    top = _copy(copied, bundle.programs, cache) if copied else Path("/")
    for root, own in bundle.code.items():
        user_code.make_importable(own, root, _below(top, root) if root in moved else root)
    sys.path += [path for path in bundle.import_path if path not in sys.path]
    if bundle.data:
        folder = bundle.folder if same_data else _below(top, bundle.folder)
        if not same_data:
            folder.mkdir(parents=True, exist_ok=True)
        if folder.is_dir():
            os.chdir(folder)


def _below(top: Path, path: Path) -> Path:
    return top / path.relative_to(path.anchor)


def _copy(files: dict[Path, bytes], programs: set[Path], cache: Path) -> Path:
    """A node's actors share one copy, which is named after its content."""
    digest = hashlib.sha256()
    for path, content in sorted(files.items()):
        digest.update(b"%b\0%d\0" % (bytes(path), len(content)))
        digest.update(content)
    top = cache / f"rollick-files-{digest.hexdigest()[:32]}"
    if not top.exists():
        partial = Path(tempfile.mkdtemp(dir=cache))
        try:
            for path, content in files.items():
                _below(partial, path).parent.mkdir(parents=True, exist_ok=True)
                _below(partial, path).write_bytes(content)
                if path in programs:
                    _below(partial, path).chmod(0o755)
            partial.rename(top)
        except OSError as error:
            shutil.rmtree(partial)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # another actor was quicker
                raise
    return top
