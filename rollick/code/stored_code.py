"""The source of a run's custom encoder and network, which its checkpoints carry.

Weights mean something only with the code that they were trained with, and by the time a run is
opened its files may have changed, or be on another machine.
"""

import ast
import builtins
import functools
import hashlib
import importlib
import importlib.abc
import importlib.util
import linecache
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from policies.errors import UsageError
from rollick.code import user_code

# By module, the text that its file had when it was first read. Python keeps a module that it has
# imported, whatever then happens to the file, until a reload gives it a new spec.
_imported: dict[str, tuple[ModuleSpec, bytes]] = {}


@dataclass(frozen=True)
class Code:
    """Stored source code. `modules` has each module's path and text, by name. `places` has the
    module for each file or module that the settings name.
    """

    places: dict[str, str]
    modules: dict[str, tuple[str, bytes]]

    def named(self, reference: str) -> Any:
        """As `user_code.named`, but from the stored text."""
        place, _, name = reference.rpartition(":")
        if place not in self.places:
            return user_code.named(reference)
        return functools.reduce(getattr, name.split("."), self.module_at(place))

    def module_at(self, place: str) -> ModuleType:
        if self.places[place] not in self.modules:
            raise UsageError(f"The run lacks the source of {place}. Restore a copy of the run.")
        digest = hashlib.sha256(repr((self.places, self.modules)).encode()).hexdigest()[:12]
        package = user_code.STORED_PREFIX + digest
        if package not in sys.modules:
            sys.meta_path.insert(0, _Importer(package, self))
        full_name = f"{package}.{self.places[place]}"
        return user_code.guarded(place, importlib.import_module, full_name)

    def changed_files(self) -> list[str]:
        there = [(path, text) for path, text in self.modules.values() if Path(path).is_file()]
        return [path for path, text in there if Path(path).read_bytes() != text]

    def is_current(self) -> bool:
        """Whether importing the original files gives this very code."""
        paths = {name: Path(path).resolve() for name, (path, _) in self.modules.items()}
        # A place that leads elsewhere today must not be imported.
        in_place = all(files_at(at)[-1:] == [paths.get(name)] for at, name in self.places.items())
        if in_place and all(map(Path.is_file, paths.values())):
            with suppress(UsageError):
                return not self.changed_files() and collect(self.places) == self
        return False


@dataclass(frozen=True)
class StoredClass:
    """A class in stored code. It is pickled with that code, and imported where it is called."""

    reference: str
    code: Code

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.code.named(self.reference)(*args, **kwargs)


def collect(places: Iterable[str]) -> Code:
    """The user's modules at `places`, and those of the user's that they import at any depth."""
    names = {place: user_code.module_at(place).__name__ for place in places}
    modules = with_imported(names.values())
    return Code({place: name for place, name in names.items() if name in modules}, modules)


def with_imported(names: Iterable[str]) -> dict[str, tuple[str, bytes]]:
    """The path and text of these modules, and of what they import, as far as it is the user's."""
    modules: dict[str, tuple[str, bytes]] = {}
    waiting, visited = list(names), {"", "__main__"}
    while waiting:
        if (name := waiting.pop()) in visited:
            continue
        visited.add(name)
        spec = module_spec(name)
        path = spec.origin if spec else None
        if spec and path and path.endswith(".py") and user_code.is_users_file(name, path):
            with suppress(OSError):  # a file that was deleted after it was imported
                modules[name] = path, _text(spec, path)
                waiting += [name.rpartition(".")[0], *_imports(modules[name][1], spec.parent)]
    return modules


def module_spec(name: str) -> ModuleSpec | None:
    """Finds a module without importing it, which could run code that nobody asked for."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent = name.rpartition(".")[0]
    if not parent:
        return importlib.util.find_spec(name) if name else None
    folders = getattr(module_spec(parent), "submodule_search_locations", None)
    with suppress(KeyError):  # a namespace package inside one that is not imported
        return PathFinder.find_spec(name, list(folders)) if folders else None
    return None


def files_at(place: str) -> list[Path]:
    """The file at a path, or those of a module and its packages. Nothing is imported.

    It is empty if there is no such file, as for a module that is built into Python.
    """
    if place.endswith(".py"):
        return [path] if (path := Path(place).expanduser().resolve()).is_file() else []
    files, parts = [], place.split(".")
    for end in range(1, len(parts) + 1):
        name = ".".join(parts[:end])
        spec = module_spec(name)
        file = spec.origin if spec else getattr(sys.modules.get(name), "__file__", None)
        if file and Path(file).is_file():
            files.append(Path(file).resolve())
        elif file or not spec or end == len(parts):  # else a namespace package, which has no code
            return []
    return files


def _text(spec: ModuleSpec, path: str) -> bytes:
    if spec.name not in _imported or _imported[spec.name][0] is not spec:
        _imported[spec.name] = spec, Path(path).read_bytes()
    return _imported[spec.name][1]


@functools.cache
def _imports(text: bytes, package: str | None) -> tuple[str, ...]:
    names: list[str] = []
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):  # a relative import outside a package
                    name = "." * node.level + (node.module or "")
                    name = importlib.util.resolve_name(name, package)
                    names += [name, *(f"{name}.{alias.name}" for alias in node.names)]
    return tuple(names)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports stored modules into a package of their own.

    They then neither hide nor get modules of the same name from today's files or another run.
    """

    def __init__(self, package: str, code: Code) -> None:
        self.package, self.code = package, code
        self.tops = {name.partition(".")[0] for name in code.modules}

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != self.package:
            return None
        file = Path(self.code.modules[name][0] if name in self.code.modules else "")
        holds_others = not name or any(one.startswith(f"{name}.") for one in self.code.modules)
        if name not in self.code.modules and not holds_others:
            return None
        spec = ModuleSpec(fullname, self, is_package=holds_others)
        if file.name == "__init__.py":  # for what is not stored, such as compiled extensions
            spec.submodule_search_locations = [str(file.parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.partition(".")[2]
        if name not in self.code.modules:
            return
        path, text = self.code.modules[name]
        place = next((place for place, one in self.code.places.items() if one == name), name)
        stored_builtins = vars(builtins) | {"__import__": self._import}
        vars(module).update(__file__=path, __builtins__=stored_builtins, __rollick_place__=place)
        label = f"{path} (as stored in {self.package})"  # so that tracebacks show the stored lines
        lines = importlib.util.decode_source(text).splitlines(keepends=True)
        linecache.cache[label] = len(text), None, lines, label
        exec(compile(text, label, "exec", dont_inherit=True), vars(module))

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in self.tops:
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]
