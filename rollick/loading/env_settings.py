"""From the settings `env`, `env_args` and `wrappers` to an environment, and back."""

import inspect
import logging
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

from gymnasium.envs import registration
from gymnasium.envs.registration import load_env_creator

from policies.errors import UsageError
from rollick.code import user_code
from rollick.config import arguments, values
from rollick.config.scalars import Written
from rollick.config.types import as_whole
from rollick.loading.environments import MAKE_ARGUMENTS, Env, EnvSource, find_env, look_up
from rollick.store.checkpoints import WITHOUT_ENV

log = logging.getLogger("rollick")


@dataclass(frozen=True)
class ChosenEnv:
    """A run's environment, and how the run stores it.

    `stored` has the three settings, encoded before any environment could change their values.
    `fingerprint` tells apart callables that have no importable name, and is empty for others.
    """

    source: EnvSource
    stored: dict[str, Any]
    fingerprint: str
    description: str

    def announce(self) -> None:
        log.info("The environment is %s.", self.description)


# That of a run which learns from `data` alone.
NO_ENV = ChosenEnv(
    EnvSource("data", None, object, {}, (), ()),
    {"env": None, "env_args": {}, "wrappers": []},
    WITHOUT_ENV,
    "none",
)


def choose_env(env: Env | None, env_args: Mapping[str, Any], wrappers: list[Any]) -> ChosenEnv:
    target = _target(env)  # first, as its arguments' classes may be in files beside it
    limit: Any = env_args.get("max_episode_steps")
    limit = limit.text if isinstance(limit, Written) and limit.text != "None" else limit
    if isinstance(target, registration.EnvSpec) and type(limit) in (float, str):
        env_args = {**env_args, "max_episode_steps": as_whole("env_args.max_episode_steps", limit)}
    args = arguments.to_pass("env_args", env_args, _function(target) if env_args else None)
    found = [_wrapper(given) for given in wrappers]
    source = find_env(env, args, [one.given for one in found])
    stored = {
        "env": source.reference,
        "env_args": arguments.to_store(args),
        "wrappers": [one.stored for one in found],
    }
    name = source.name
    if isinstance(env, partial):
        name = _name(env.func)
        names = [*(arguments.parameters(env.func) or ()), *map(str, range(len(env.args)))]
        args = dict(zip(names, env.args, strict=False)) | env.keywords | args
    description = f"{name} with {arguments.listed(args) or 'no arguments'}"
    if found:
        description += f", wrapped in {', '.join(one.description for one in found)}"
    fingerprint = "" if source.reference else f"{zlib.crc32(ascii(_contents(env)).encode()):08x}"
    return ChosenEnv(source, stored, fingerprint, description)


def stored_arguments(key: str, given: Mapping[str, Any], env: Env) -> dict[str, Any]:
    function = _function(_target(env)) if given else None
    return arguments.to_store(arguments.to_pass(key, given, function))


@dataclass(frozen=True)
class _Wrapper:
    given: Any
    stored: Any
    description: str


def _wrapper(given: Any) -> _Wrapper:
    args: Any = {}
    if isinstance(given, Mapping) and values.MISSING in given:
        raise UsageError(
            f"The run could not store `wrappers` ({given[values.MISSING]}). Give them again: "
            "settings={'wrappers': [...]} in Python, or --set wrappers=[file.py:name]. If the "
            "`env` that you give applies them itself, give an empty list."
        )
    if isinstance(given, Mapping) and len(given) == 1:
        ((given, args),) = given.items()
    if isinstance(given, list | tuple | Mapping):
        raise UsageError(
            f"`wrappers` cannot hold {arguments.shown(given)}. Give each as a class, or with "
            "arguments as {module:Class: {name: value}}, with the arguments indented under it."
        )
    if not isinstance(args, Mapping | None):
        raise UsageError(f"`wrappers`: give the arguments of {given} by name, as {{name: value}}.")
    args = args or {}
    if isinstance(given, partial) and not given.args:
        given, args = given.func, given.keywords | dict(args)
    reference, wrap = user_code.find("wrappers", given)
    args = arguments.to_pass("wrappers", args, wrap)
    stored: Any = {reference: arguments.to_store(args)} if args else reference
    if reference is None:
        stored = {values.MISSING: _name(given)}
    name = (reference or _name(given)).rpartition(":")[2]
    return _Wrapper({given: args}, stored, f"{name}({arguments.listed(args)})")


def _target(env: Any) -> Any:
    return look_up(env.strip())[1] if isinstance(env, str) and env.strip() else env


def _function(target: Any) -> Any:
    """The callable that gets `env_args`."""
    if not isinstance(target, registration.EnvSpec):
        return target
    if isinstance(target.entry_point, str):
        return user_code.guarded(target.id, load_env_creator, target.entry_point)
    return target.entry_point


def _name(function: Any) -> str:
    return user_code.reference_to(function) or getattr(
        function, "__name__", type(function).__name__
    )


def _contents(function: Any) -> Any:
    """What a partial or a lambda is made of, as plain data."""
    if isinstance(function, partial):
        keywords = dict(sorted(function.keywords.items()))
        return [_contents(function.func), values.encode([function.args, keywords])]
    if inspect.isfunction(function) and not user_code.reference_to(function):
        with suppress(ValueError):  # a variable that is not assigned yet
            outer, code = inspect.getclosurevars(function), function.__code__
            constants = [one for one in code.co_consts if not isinstance(one, CodeType)]
            used = [sorted(outer.nonlocals.items()), sorted(outer.globals.items())]
            return values.encode([code.co_names, constants, function.__defaults__, used])
    return _name(function)


def with_env(stored: Mapping[str, Any], env: Env) -> dict[str, Any]:
    """A run's settings, with `env` in place of the run's environment.

    What `env` itself fixes wins over the stored arguments: a partial's arguments, and those that
    another id is registered with. Another environment gets the stored arguments that it takes.
    """
    args = dict(stored.get("env_args") or {})
    base, fixed = env, {}
    if isinstance(env, partial):
        base, fixed = env.func, env.keywords
        positional = list(arguments.parameters(base) or ())[: len(env.args)]
        args = {name: value for name, value in args.items() if name not in (*positional, *fixed)}
        if stored.get("env") and not env.args:  # so that the run can go on naming its environment
            env, args = base, args | fixed
    if short_name(base if isinstance(base, str) else _name(base)) != short_name(stored.get("env")):
        target = _target(base)
        if left_out := [name for name in args if name not in fixed and not _takes(target, name)]:
            log.warning(
                "The environment given does not take, or sets for itself, the run's %s.",
                ", ".join(f"`env_args.{name}`" for name in left_out),
            )
        args = {name: value for name, value in args.items() if name not in left_out}
    return {**stored, "env": env, "env_args": args, "wrappers": stored.get("wrappers") or []}


def _takes(target: Any, name: str) -> bool:
    if isinstance(target, registration.EnvSpec) and (
        name in MAKE_ARGUMENTS or name in target.kwargs
    ):
        return name in MAKE_ARGUMENTS
    found = arguments.parameters(_function(target))
    return found is None or name in found or any(p.kind is p.VAR_KEYWORD for p in found.values())


def short_name(reference: str | None) -> str | None:
    """The same for `sim:Env` and for `sim.py:Env` in any folder, so that moving changes nothing."""
    if reference is None:
        return None
    place, _, name = reference.strip().rpartition(":")
    if not name.isidentifier():  # a Gymnasium id, whichever module registers it
        return name
    return f"{arguments.module_stem(place)}:{name}"


def task_of(settings: Mapping[str, Any]) -> str:
    """A key that is equal for runs with the same environment, arguments and wrappers."""
    wrappers = [one if isinstance(one, dict) else {one: {}} for one in settings["wrappers"]]
    named = [
        (short_name(name), _without_files(args)) for one in wrappers for name, args in one.items()
    ]
    args = sorted(_without_files(settings["env_args"]).items())
    env = settings["env"]
    return repr([short_name(env) if isinstance(env, str | None) else _name(env), args, named])


def _without_files(plain: Any) -> Any:
    """A stored value, without the files that its classes are in."""
    if isinstance(plain, dict):
        return {
            key: item.rpartition(":")[2] if key in values.NAMING_TAGS else _without_files(item)
            for key, item in plain.items()
        }
    return [_without_files(item) for item in plain] if isinstance(plain, list) else plain
