"""Finds the environment that a user names, in a form that can be sent to workers."""

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import get_env_id, load_env_creator, parse_env_id

from policies.errors import UsageError, nearest
from rollick.code import user_code
from rollick.code.stored_code import module_spec
from rollick.config.schema import Settings
from rollick.loading import unity
from rollick.loading.running_statistics import refuse_running_statistics
from rollout.envs.atari import is_atari, make_atari
from rollout.envs.copies import held_by, is_env, own_copy
from rollout.envs.draws import drawn, has_draws
from rollout.envs.jax import library_of, presented
from rollout.envs.pool import ALONE, Slot
from rollout.envs.simulators import protocol_of
from rollout.envs.unity.scene import CHANGEABLE

Env = str | Callable[..., Any]
# gymnasium.make takes these for any id.
MAKE_ARGUMENTS = "max_episode_steps", "disable_env_checker"


@dataclass(frozen=True)
class EnvSource:
    """A picklable factory: each call makes one environment.

    `reference` finds it again in another process, and is None for a lambda or the like.
    `registered` are the user's own Gymnasium ids, which a worker would not know otherwise.
    `kept` holds a batched simulator that has been made already, and is the next to be given.
    `tried` has an entry once one environment has been checked, also by a trial of its wrappers.
    """

    name: str
    reference: str | None
    target: registration.EnvSpec | Callable[..., Any]
    args: dict[str, Any]
    registered: tuple[registration.EnvSpec, ...]
    wrappers: "tuple[partial[Any], ...]"
    kept: list[Any] = dataclasses.field(default_factory=list, compare=False)
    tried: list[bool] = dataclasses.field(default_factory=list, compare=False)

    @property
    def atari(self) -> bool:
        return isinstance(self.target, registration.EnvSpec) and is_atari(self.target, self.args)

    @property
    def lent(self) -> list[Any]:
        """The caller's existing environments, which a call may return or wrap."""
        return [*held_by(self.target), *filter(is_env, self.args.values())]

    @property
    def varies(self) -> bool:
        """Whether some arguments are drawn anew at each call."""
        return has_draws([self.args, *(wrap.args for wrap in self.wrappers)])

    @property
    def may_be_batched(self) -> bool:
        """As far as can be told without calling it."""
        return "num_envs" in _parameters(self.target)

    @property
    def is_ready_made(self) -> bool:
        return isinstance(self.target, partial) and self.target.func is _itself

    @property
    def is_editor(self) -> bool:
        return self.reference == unity.EDITOR

    def continues(self, other: Any) -> bool:
        """Whether the Unity scene of `other` can become this one while it runs."""

        def fixed(source: EnvSource) -> dict[str, Any]:
            return {name: value for name, value in source.args.items() if name not in CHANGEABLE}

        is_same = isinstance(other, EnvSource) and self.reference == other.reference
        return is_same and self.name.startswith(unity.PREFIX) and fixed(self) == fixed(other)

    def placing(self, slot: Slot) -> dict[str, int]:
        return _placing(self.target, self.args, slot)

    def __call__(self) -> Any:
        return self.at(ALONE)

    def at(self, slot: Slot) -> Any:
        if self.kept:
            return self.kept.pop()
        env = self._wrapped_at(slot)
        may_try = not self.tried and not self.lent
        try:
            refuse_running_statistics(env, partial(self._wrapped_at, slot) if may_try else None)
        except UsageError:
            if not self.lent:
                env.close()
            raise
        self.tried[:] = [True]
        return env

    def _wrapped_at(self, slot: Slot) -> Any:
        env = self._make(own_copy(drawn(self.args)) | self.placing(slot))
        env = presented(env, slot.num_envs)
        for wrap in self.wrappers:
            env = wrap(env)
        return env

    def rendering(self) -> "EnvSource":
        """This source with `render_mode="rgb_array"`, if the environment takes that argument."""
        args = self.args | {"render_mode": "rgb_array"}
        try:
            _check_arguments(self.name, self.target, args)
        except UsageError:
            return self
        return dataclasses.replace(self, args=args)

    def _make(self, args: dict[str, Any]) -> Any:
        for spec in self.registered:
            gymnasium.registry.setdefault(spec.id, spec)
        if not isinstance(self.target, registration.EnvSpec):
            return self.target(**args)
        try:
            if self.atari:
                return make_atari(self.target, args)
            # Both wrappers check, at every step, what our own loop guarantees or checks.
            spec = dataclasses.replace(self.target, order_enforce=False)
            return gymnasium.make(spec, **({"disable_env_checker": True} | args))
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"{self.name} needs another package: {error}") from None


def _parameters(target: Any) -> Mapping[str, inspect.Parameter]:
    if isinstance(target, registration.EnvSpec):
        return {}
    try:
        return inspect.signature(user_code.loaded(target)).parameters
    except ValueError:  # written in C
        return {}


def _placing(target: Any, args: Mapping[str, Any], slot: Slot) -> dict[str, int]:
    """The arguments of `slot` that a callable asks for, and has no value for."""
    parameters, given = _parameters(target), [*args, *getattr(target, "keywords", ())]
    return {
        name: getattr(slot, name)
        for name in ("num_envs", "worker_index", "env_index")
        if name in parameters and name not in given
        if parameters[name].default is inspect.Parameter.empty
        or (name == "num_envs" and slot.batched)
    }


def _itself(env: Any) -> Any:
    return env


def timeout_here(values: Mapping[str, Any]) -> float | None:
    """The time-out for an environment in the user's own process.

    `workers: 0` is for debuggers, so there it holds only if it is not the default.
    """
    timeout_s: float = values["step_timeout_s"]
    is_default = timeout_s == Settings.model_fields["step_timeout_s"].default
    return None if is_default and values["workers"] == 0 else timeout_s


def find_env(env: Env | None, args: Mapping[str, Any], wrappers: Sequence[Any] = ()) -> EnvSource:
    target: registration.EnvSpec | Callable[..., Any]
    if protocol_of(env):
        reference, target, name = None, partial(_itself, env), type(env).__name__
    elif callable(env):
        reference, target = user_code.reference_to(env), env
        name = reference or getattr(env, "__name__", "the environment")
    elif isinstance(env, str) and env.strip():
        name = env.strip()
        reference, target = look_up(name)
    elif library_of(env):
        raise UsageError(
            "`env` is a JAX environment. Give a callable that returns it, such as "
            "`lambda: gymnax.make('CartPole-v1')`, so that each worker can make its own."
        )
    elif is_env(env):
        raise UsageError(
            f"`env` is one {type(env).__name__}, but Rollick makes its own copies. Give the class, "
            "or a callable that makes a new one at each call."
        )
    else:
        raise UsageError(
            "`env` must be a Gymnasium id such as CartPole-v1, `module:callable`, `unity:PATH`, "
            f"`path/to/file.py:callable`, or in Python a callable that makes one. It is {env!r}."
        )
    _check_arguments(name, target, args)
    if name.startswith(unity.PREFIX):
        unity.check_scene(target, args, wrappers)
    users = tuple(_portable(spec) for spec in gymnasium.registry.values() if _is_users(spec))
    return EnvSource(name, reference, target, dict(args), users, tuple(map(_wrapper, wrappers)))


def _wrapper(given: Any) -> "partial[Any]":
    args: Any = {}
    if isinstance(given, Mapping) and len(given) == 1:
        ((given, args),) = given.items()
    wrap = user_code.find("wrappers", given)[1]
    try:
        inspect.signature(user_code.loaded(wrap)).bind(None, **args)
    except TypeError as error:
        raise UsageError(f"`wrappers`: the arguments do not fit {given}: {error}.") from None
    return partial(_wrapped, wrap, args)


def _wrapped(wrap: Callable[..., Any], args: dict[str, Any], env: Any) -> Any:
    return wrap(env, **own_copy(drawn(args)))


def look_up(name: str) -> tuple[str, registration.EnvSpec | Callable[..., Any]]:
    """The reference to store for a name, and the spec or callable that it stands for."""
    if name.startswith(unity.PREFIX):
        return unity.look_up_scene(name)
    place, _, last = name.rpartition(":")
    if name.endswith(".py"):
        raise UsageError(f"Say what in {name} makes the environment, as {name}:make_env.")
    if not place:
        return name, _registered(name, None)
    reference, module, found = user_code.look_in(name)
    return reference, found or _registered(last, module)


def _registered(env_id: str, module: ModuleType | None) -> registration.EnvSpec:
    try:
        namespace, name, _ = parse_env_id(env_id)
    except gymnasium.error.Error:
        namespace, name = None, env_id
    if namespace == "ALE" and module is None:
        user_code.guarded(env_id, importlib.import_module, "ale_py")
    stem = get_env_id(namespace, name, None)
    versions = [
        s for s in gymnasium.registry.values() if (s.namespace, s.name) == (namespace, name)
    ]
    newest = max(versions, key=lambda spec: spec.version or 0, default=None)
    if spec := gymnasium.registry.get(env_id) or (newest if env_id == stem else None):
        return _portable(spec)
    if module is None:
        _refuse_module(env_id)
    elif module_spec(f"{module.__name__}.{env_id}"):
        _refuse_module(f"{module.__name__}.{env_id}")
    defined = user_code.callables_in(module) if module else []
    close = newest.id if newest else nearest(env_id, [*gymnasium.registry, *defined])
    hint = "" if module else " An id from another package is written as package:id."
    raise UsageError(f"There is no environment {env_id!r}. The nearest is {close!r}.{hint}")


def _refuse_module(path: str) -> None:
    """Advises where a module, or `module.name`, was given for `module:name`."""
    module, _, name = path.rpartition(".")
    if module and module_spec(path):
        raise UsageError(
            f"{path} is a module. Name what makes the environment in it, as {path}:NAME. "
            "In PettingZoo's modules, NAME is parallel_env or env."
        )
    if name.isidentifier() and module and module_spec(module):
        raise UsageError(f"Put a colon before the name of a callable, as {module}:{name}.")


def _is_users(spec: registration.EnvSpec) -> bool:
    """Whether workers must be sent this id. The environment's own file registers its ids there."""
    module = user_code.module_of(spec.entry_point)
    return bool(module and user_code.is_users(module) and not hasattr(module, "__rollick_file__"))


def _portable(spec: registration.EnvSpec) -> registration.EnvSpec:
    """A worker's `__main__` is not the user's script, so a class from it is sent by value."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def _check_arguments(name: str, target: Any, args: Mapping[str, Any]) -> None:
    given = dict(args) | _placing(target, args, ALONE)
    if isinstance(target, registration.EnvSpec):
        if not given:
            return
        for key in MAKE_ARGUMENTS:
            given.pop(key, None)
        given, target = target.kwargs | given, target.entry_point
        if isinstance(target, str):
            target = user_code.guarded(name, load_env_creator, target)
    try:
        signature = inspect.signature(user_code.loaded(target))
    except ValueError:  # written in C
        return
    try:
        signature.bind(**given)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "none"
        raise UsageError(f"`env_args` do not fit {name}: {error}. It takes: {takes}.") from None
