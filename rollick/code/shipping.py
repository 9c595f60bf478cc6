"""Carries the user's code, and the data files of `env_files`, to nodes without the same."""

import errno
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from policies.errors import UsageError
from rollick.code import stored_code, user_code
from rollick.system import paths

MOST_CODE_BYTES = 20_000_000
MOST_DATA_BYTES = 200_000_000
MOST_DATA_FILES = 20_000


class Bundle(NamedTuple):
    """`code` has the Python files by the folder that they are imported from, and `modules` the
    file of each name. All paths are absolute. `programs` are the data that can be executed, and
    `folder` is the current one.
    """

    code: dict[Path, dict[Path, bytes]]
    modules: dict[str, Path]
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
    return list(map(paths.persistent_path, places)), list(files)


def _files_in(place: Path) -> Iterator[Path]:
    if place.is_file():
        yield place
    for folder, folders, names in os.walk(place, followlinks=True):
        folders[:] = [name for name in folders if name not in (".git", "__pycache__")]
        yield from (file for name in names if (file := Path(folder, name)).is_file())


def bundle(env_files: Sequence[str]) -> Bundle:
    data = {file: file.read_bytes() for file in data_files(env_files)[1]}
    programs = {file for file in data if os.access(file, os.X_OK)}
    import_path = [os.path.abspath(path) for path in sys.path]
    return Bundle(*_code(), data, programs, Path.cwd(), import_path)


def _code() -> tuple[dict[Path, dict[Path, bytes]], dict[str, Path]]:
    """The user's modules and what they import, then up to a limit the Python files beside them."""
    loaded = [
        name
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and user_code.is_users(module)
    ]
    imported = stored_code.with_imported(loaded)
    modules = {name: Path(os.path.abspath(path)) for name, (path, _) in imported.items()}
    texts = {modules[name]: text for name, (_, text) in imported.items()}
    roots = {
        path: path.parents[min(name.count(".") + (path.stem == "__init__"), len(path.parents) - 1)]
        for name, path in modules.items()
    }
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    is_script = script.endswith(".py") and not script.endswith("__main__.py")
    if is_script and user_code.is_users_file("__main__", script):
        roots.setdefault(path := Path(os.path.abspath(script)), path.parent)
    for folder, root in {path.parent: root for path, root in roots.items()}.items():
        for path in _sources_in(folder):
            roots.setdefault(path, root)
            name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
            if "." not in path.stem and stored_code.files_at(name)[-1:] == [path.resolve()]:
                modules.setdefault(name, path)
    code: dict[Path, dict[Path, bytes]] = {}
    room = MOST_CODE_BYTES
    for path, root in roots.items():
        if path in texts or (path.is_file() and path.stat().st_size <= room):
            text = texts[path] if path in texts else path.read_bytes()
            code.setdefault(root, {})[path], room = text, room - len(text)
    sent = {path for files in code.values() for path in files}
    modules |= {user_code.name_for(path): path for path in sent}
    return code, {name: path for name, path in modules.items() if path in sent}


def _sources_in(folder: Path) -> Iterator[Path]:
    """Also those of the packages in it, which may be imported by a name that is computed."""
    yield from folder.glob("*.py")
    for start in folder.glob("*/__init__.py"):
        if not start.parent.is_symlink() and start.parent.resolve() not in user_code.OUR_FOLDERS:
            yield from _sources_in(start.parent)


def unbundle(bundle: Bundle, cache: Path) -> None:
    """Makes the driver's code the one that is imported, from a copy in `cache` where this machine
    lacks it or has other content.

    If the same goes for any of the data, all is copied, in the driver's layout. So a path that is
    relative to the code or to the current folder still leads to its file.
    """
    same_data = _is_here(bundle.data)
    copied = {} if same_data else dict(bundle.data)
    moved = [root for root, own in bundle.code.items() if not (same_data and _is_here(own))]
    for root in moved:
        copied |= bundle.code[root]
    top = _copy(copied, bundle.programs, moved, cache) if copied else Path("/")
    user_code.make_importable(
        {name: _below(top, at) if at in copied else at for name, at in bundle.modules.items()}
    )
    sys.path += [str(_below(top, root)) for root in moved]
    sys.path += [path for path in bundle.import_path if path not in sys.path]
    sys.path += [str(root) for root in bundle.code if str(root) not in sys.path]
    if bundle.data:
        folder = bundle.folder if same_data else _below(top, bundle.folder)
        if not same_data:
            folder.mkdir(parents=True, exist_ok=True)
        if folder.is_dir():
            os.chdir(folder)


def _is_here(files: dict[Path, bytes]) -> bool:
    try:
        return all(path.read_bytes() == content for path, content in files.items())
    except OSError:
        return False


def _below(top: Path, path: Path) -> Path:
    return top / path.relative_to(path.anchor)


def _copy(files: dict[Path, bytes], programs: set[Path], roots: list[Path], cache: Path) -> Path:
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
            _link_the_rest(partial, files, roots)
            partial.rename(top)
        except OSError as error:
            shutil.rmtree(partial)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # another actor was quicker
                raise
    return top


def _link_the_rest(top: Path, files: Iterable[Path], roots: list[Path]) -> None:
    """What this node has beside the code, such as data or a compiled module, stays beside it."""
    folders = {folder for file in files for folder in file.parents}
    for folder in (one for one in folders if any(map(one.is_relative_to, roots))):
        for entry in folder.glob("*"):
            if entry.suffix != ".py" and entry.name != "__pycache__":
                with suppress(OSError):  # the copy has it
                    _below(top, entry).symlink_to(entry)
