"""Finds what a user names in their own files."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import pkgutil
import re
import sys
import sysconfig
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from policies.errors import UsageError, nearest
from rollick.system import paths
from rollick.system.shadowing import PACKAGES
from rollout.envs.base import FAILURES, crashed

# The packages that hold a run's stored code have names that begin so.
STORED_PREFIX = "rollick_stored_"

SUFFIXES = tuple(importlib.machinery.all_suffixes())
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
OUR_FOLDERS = [Path(__file__).resolve().parents[2] / name for name in ("rollick", *PACKAGES)]


@dataclass(frozen=True)
class InFile:
    """A callable in a user's file. It is pickled as its place, and loaded where it is called."""

    path: Path
    name: str

    def load(self) -> Any:
        return getattr(_load_file(self.path), self.name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.load()(*args, **kwargs)


def look_in(reference: str) -> tuple[str, ModuleType, Callable[..., Any] | None]:
    """For `module:name` or `file.py:name`: the reference to store, the module, and the callable
    of that name if there is one.
    """
    place, _, name = reference.rpartition(":")
    module = module_at(place, reference)
    found = getattr(module, name, None)
    if not place.endswith(".py"):
        if found is None and name.isidentifier():
            _refuse_other_module(place, name, module)
        return reference, module, found if callable(found) else None
    path = Path(place).expanduser().resolve()
    return (
        f"{paths.persistent_path(path)}:{name}",
        module,
        InFile(path, name) if callable(found) else None,
    )


def _refuse_other_module(place: str, name: str, module: ModuleType) -> None:
    """`sim:Env` may import a folder or an installed package, where a file was meant."""
    file, meant = getattr(module, "__file__", None), Path(f"{place}.py")
    if meant.is_file() and not (file and meant.samefile(file)):
        raise UsageError(f"`{place}` imports {module}, not {meant}. Write {meant}:{name}.")
    if file is None and hasattr(module, "__path__"):
        raise UsageError(f"`{place}` is a folder. Name the file in it, as {place}/FILE.py:{name}.")


def module_at(place: str, reference: str = "") -> ModuleType:
    """Imports a module by its name, or a file by its path."""
    reference = reference or place
    if place.endswith(".py"):
        path = Path(place).expanduser().resolve()
        if not (path.is_file() or name_for(path) in _files.paths):
            raise UsageError(
                f"There is no file {path}. If a run's file has moved, name its new place with "
                "--env, or in the run's config.yaml."
            )
        return guarded(reference, _load_file, path)
    as_file = f"{place}.py{reference.removeprefix(place)}"
    if not place or place.startswith(".") or re.search(r"[/\\]", place):
        example = as_file if place else "path/to/file.py:name"
        raise UsageError(f"{reference} names no module. Name a file with its suffix, as {example}.")
    try:
        return guarded(reference, importlib.import_module, place)
    except UsageError:
        if place not in sys.modules and Path(f"{place}.py").is_file() and _is_hidden(place):
            raise UsageError(
                f"Python cannot import {place!r} from here. Write {as_file}."
            ) from None
        raise


def _is_hidden(module: str) -> bool:
    return "." in module or importlib.util.find_spec(module) is None


def named(reference: str) -> Any:
    """The class, function or member of an enum that `name_of` gave `reference` for."""
    place, _, name = reference.rpartition(":")
    try:
        return functools.reduce(getattr, name.split("."), module_at(place, reference))
    except AttributeError:
        where = "the running script" if place == "__main__" else place
        raise UsageError(f"{where} has no {name}.") from None


def defines(module: ModuleType, name: str, is_home: Callable[[str], bool]) -> bool:
    """Whether the dotted `name` stays within the modules that `is_home` accepts.

    A file also has the names that it imports, so `sim.py:os.system` would reach anything.
    """
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            break
        found = getattr(found, part)
        if isinstance(found, ModuleType) or part.startswith("__"):
            return False
        is_code = isinstance(found, type) or inspect.isroutine(found)
        if is_code and not is_home(getattr(found, "__module__", None) or ""):
            return False
    return True


def find(key: str, given: Any) -> tuple[str | None, Callable[..., Any]]:
    """The callable that the setting `key` names or is, and the reference to store for it."""
    if callable(given):
        return reference_to(given), given
    if not isinstance(given, str) or ":" not in given:
        raise UsageError(f"`{key}` must be `path/to/file.py:name` or `module:name`, not {given!r}.")
    reference, module, found = look_in(given.strip())
    if found is None:
        place, _, name = given.rpartition(":")
        close = nearest(name, ["nothing", *callables_in(module)])
        raise UsageError(f"`{key}`: {place} has no callable {name!r}. The nearest is {close!r}.")
    return reference, found


def loaded(target: Any) -> Any:
    return target.load() if isinstance(target, InFile) else target


def callables_in(module: ModuleType) -> list[str]:
    return [name for name, value in vars(module).items() if callable(value)]


def guarded(name: str, importer: Callable[[Any], Any], what: Any) -> Any:
    try:
        return importer(what)
    except ModuleNotFoundError as error:
        package = (error.name or "").rpartition(".")[0]
        folders = getattr(sys.modules.get(package), "__path__", [])
        if there := [f"{package}.{one.name}" for one in pkgutil.iter_modules(folders)]:
            raise UsageError(
                f"{name} needs the module {error.name!r}, which {package} does not have. The "
                f"nearest is {nearest(str(error.name), there)!r}."
            ) from None
        raise UsageError(
            f"{name} needs the module {error.name!r}, which is not installed and not in the "
            "current folder. Install it, or name a file as path/to/file.py:callable."
        ) from None
    except FAILURES as error:
        raise crashed(name, error) from error


class _FromSource(importlib.machinery.SourceFileLoader):
    """Python takes a `.pyc` for current if the source's size and time fit, which proves little."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _Files(importlib.abc.MetaPathFinder):
    """Makes users' files importable, each under a name of its own.

    A worker needs that name to unpickle an argument whose class is in such a file. On a worker,
    `paths` also has the driver's modules, which go before any others of the same name.
    """

    def __init__(self) -> None:
        self.paths: dict[str, Path] = {}

    def add(self, name: str, path: Path) -> str:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        self.paths.setdefault(name, path)
        return name

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if (file := self.paths.get(fullname)) is None:
            return None
        is_module = fullname.rpartition(".")[2] in (file.stem, file.parent.name)
        if not is_module and str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # so that it can import the files beside it
        loader = _FromSource(fullname, str(file))
        return importlib.util.spec_from_file_location(fullname, file, loader=loader)


def name_for(path: Path) -> str:
    """The module that a file is when it is named by its path."""
    return f"{path.stem}_{zlib.crc32(bytes(path)):x}".replace(".", "_")


_files = _Files()


@functools.cache
def _load_file(path: Path) -> ModuleType:
    module = importlib.import_module(_files.add(name_for(path), path))
    vars(module).update(__rollick_file__=True, __rollick_place__=paths.persistent_path(path))
    return module


def module_of(target: Any) -> ModuleType | None:
    text = isinstance(target, str)
    return sys.modules.get(target.partition(":")[0] if text else getattr(target, "__module__", ""))


def files_of(*targets: Any) -> list[str]:
    """The files that define `targets`, without ours and the standard library's."""
    others = {"rollick", *PACKAGES, *sys.stdlib_module_names}
    modules = [module_of(target) for target in targets if not isinstance(target, str)]
    files = {m.__file__ for m in modules if m and m.__name__.partition(".")[0] not in others}
    return sorted(filter(None, files))


def name_of(target: Any) -> str | None:
    """Where a class or a function is defined, as `module:name` or `file.py:name`."""
    name = getattr(target, "__qualname__", None)
    if not isinstance(name, str) or not callable(target) or not (module := module_of(target)):
        return None
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not target:
        return None
    place = vars(module).get("__rollick_place__", module.__name__)
    return f"{place}:{name}"


def reference_to(function: Callable[..., Any]) -> str | None:
    """The importable name of `function`. None in `__main__`, whose import would train again."""
    reference = name_of(function)
    if not reference or reference.startswith("__main__:") or "." in function.__qualname__:
        return None
    return reference


def reference_to_value(value: object) -> str | None:
    """The name that `value` has at the top of a file other than the running script."""
    for name, module in list(sys.modules.items()):
        if name != "__main__" and isinstance(module, ModuleType) and is_users(module):
            for key in (key for key, found in vars(module).items() if found is value):
                return (
                    f"{vars(module).get('__rollick_place__', vars(module).get('__file__'))}:{key}"
                )
    return None


def is_users(module: ModuleType) -> bool:
    return is_users_file(module.__name__, str(vars(module).get("__file__", "")))


def is_users_file(module: str, file: str) -> bool:
    ours = module.partition(".")[0] in ("rollick", *PACKAGES) or module.startswith(STORED_PREFIX)
    return not (ours or "-packages" in file or file.startswith(STANDARD_LIBRARY))


def make_importable(modules: Mapping[str, Path]) -> None:
    """For another process, with the file that each of the driver's modules has there."""
    for name, file in modules.items():
        _files.add(name, file)
