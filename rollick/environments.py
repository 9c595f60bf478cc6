"""Finds the environment that a user names, in a form that can be sent to workers."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
import sys
import sysconfig
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, get_env_id, load_env_creator, parse_env_id

from policies.errors import UsageError, nearest
from rollout.atari import is_atari, make_atari
from rollout.ticks import crashed

Env = str | Callable[..., Any]


@dataclass(frozen=True)
class EnvSource:
    """Call it to make one environment.

    `reference` finds it again in another process, and is None for a lambda or the like.
    `registered` are the user's own Gymnasium ids, which a worker would not know otherwise.
    """

    name: str
    reference: str | None
    target: EnvSpec | Callable[..., Any]
    args: dict[str, Any]
    registered: tuple[EnvSpec, ...]

    @property
    def atari(self) -> bool:
        return isinstance(self.target, EnvSpec) and is_atari(self.target, self.args)

    def __call__(self) -> Any:
        for spec in self.registered:
            gymnasium.registry.setdefault(spec.id, spec)
        if not isinstance(self.target, EnvSpec):
            return self.target(**self.args)
        try:
            if self.atari:
                return make_atari(self.target, self.args)
            # Both wrappers check, at every step, what our own loop guarantees or checks.
            spec = dataclasses.replace(self.target, order_enforce=False)
            return gymnasium.make(spec, **({"disable_env_checker": True} | self.args))
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"{self.name} needs another package: {error}") from None


def find_env(env: Env | None, args: Mapping[str, Any]) -> EnvSource:
    target: EnvSpec | Callable[..., Any]
    if callable(env):
        reference, target = _reference(env), env
        name = reference or getattr(env, "__name__", "the environment")
    elif isinstance(env, str) and env.strip():
        name = env.strip()
        reference, target = _look_up(name)
    else:
        raise UsageError(
            "`env` must be a Gymnasium id such as CartPole-v1, `module:callable`, "
            f"`path/to/file.py:callable`, or in Python a callable that makes one. It is {env!r}."
        )
    _check_arguments(name, target, args)
    own = tuple(_portable(spec) for spec in gymnasium.registry.values() if _is_users(spec))
    return EnvSource(name, reference, target, dict(args), own)


def _look_up(name: str) -> tuple[str, EnvSpec | Callable[..., Any]]:
    place, _, last = name.rpartition(":")
    if name.endswith(".py"):
        raise UsageError(f"Say what in {name} makes the environment, as {name}:make_env.")
    if not place:
        return name, _registered(name, None)
    if place.endswith(".py"):
        path = Path(place).expanduser().resolve()
        if not path.is_file():
            raise UsageError(f"There is no file {path}. If a run's file has moved, pass --env.")
        module, name = _import(name, _load_file, path), f"{path}:{last}"
        if callable(getattr(module, last, None)):
            return name, functools.partial(_call_in_file, path, last)
    else:
        module = _import(name, importlib.import_module, place)
        if callable(found := getattr(module, last, None)):
            return name, found
    return name, _registered(last, module)


def _import(name: str, importer: Callable[[Any], Any], what: Any) -> Any:
    try:
        return importer(what)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{name} needs the module {error.name!r}, which is not installed and not in the "
            "current folder. Install it, or name a file as path/to/file.py:callable."
        ) from None
    except Exception as error:
        raise crashed(name, error) from error


@functools.cache
def _load_file(path: Path) -> ModuleType:
    """Imports a file under a name of its own, with the files beside it importable too."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    name = f"{path.stem}_{zlib.crc32(bytes(path)):x}".replace(".", "_")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    module.__rollick_file__ = True  # type: ignore[attr-defined]
    spec.loader.exec_module(module)
    return module


def _call_in_file(path: Path, name: str, /, **args: Any) -> Any:
    return getattr(_load_file(path), name)(**args)


def _registered(env_id: str, module: ModuleType | None) -> EnvSpec:
    try:
        namespace, name, _ = parse_env_id(env_id)
    except gymnasium.error.Error:
        namespace, name = None, env_id
    if namespace == "ALE" and module is None:
        _import(env_id, importlib.import_module, "ale_py")
    stem = get_env_id(namespace, name, None)
    versions = [
        s for s in gymnasium.registry.values() if (s.namespace, s.name) == (namespace, name)
    ]
    newest = max(versions, key=lambda spec: spec.version or 0, default=None)
    if spec := gymnasium.registry.get(env_id) or (newest if env_id == stem else None):
        return _portable(spec)
    own = [key for key, value in vars(module).items() if callable(value)] if module else []
    close = newest.id if newest else nearest(env_id, [*gymnasium.registry, *own])
    hint = "" if module else " An id from another package is written as package:id."
    raise UsageError(f"There is no environment {env_id!r}. The nearest is {close!r}.{hint}")


def _module_of(target: Any) -> ModuleType | None:
    name = (
        target.partition(":")[0] if isinstance(target, str) else getattr(target, "__module__", "")
    )
    return sys.modules.get(name)


def _is_users(spec: EnvSpec) -> bool:
    module = _module_of(spec.entry_point)
    if module is None or hasattr(module, "__rollick_file__"):  # a file registers again on a worker
        return False
    file = str(getattr(module, "__file__", ""))
    return "-packages" not in file and not file.startswith(sysconfig.get_path("stdlib"))


def _portable(spec: EnvSpec) -> EnvSpec:
    """A worker's `__main__` is not the user's script, so what is named there goes by value."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def _reference(function: Callable[..., Any]) -> str | None:
    """Nothing in `__main__` has one: importing that script would start its training again."""
    module, name = _module_of(function), getattr(function, "__qualname__", "")
    if (
        module is None
        or module.__name__ == "__main__"
        or getattr(module, name, None) is not function
    ):
        return None
    return f"{module.__name__}:{name}"


def _check_arguments(name: str, target: Any, args: Mapping[str, Any]) -> None:
    given = dict(args)
    if isinstance(target, EnvSpec):
        if not given:
            return
        for own in ("max_episode_steps", "disable_env_checker"):  # of gymnasium.make
            given.pop(own, None)
        given, target = target.kwargs | given, target.entry_point
        target = _import(name, load_env_creator, target) if isinstance(target, str) else target
    elif isinstance(target, functools.partial) and target.func is _call_in_file:
        target = getattr(_load_file(target.args[0]), target.args[1])
    try:
        signature = inspect.signature(target)
    except ValueError:  # written in C
        return
    try:
        signature.bind(**given)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "none"
        raise UsageError(f"`env_args` do not fit {name}: {error}. It takes: {takes}.") from None
