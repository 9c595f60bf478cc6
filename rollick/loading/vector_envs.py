"""Finds an id's native vector environment, if that behaves like a loop over single ones."""

import importlib.util
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs import registration
from gymnasium.vector import AutoresetMode

from policies.errors import UsageError
from policies.roles import Roles
from policies.spaces import read_spec
from policies.spec import EnvSpec
from rollick.config.env_schema import EnvSettings
from rollick.loading.environments import EnvSource
from rollout.envs.atari import make_atari_vector
from rollout.envs.copies import own_copy
from rollout.process_state import ProcessState

# With fewer environments, one step of a vector environment costs more than the loop's.
FEWEST_ENVS = 8
# EnvPool's other tasks differ from Gymnasium's, as its Pendulum does at top angular speed.
ENVPOOL_TASKS = ("Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0")

MakeVector = Callable[[int], Any]

log = logging.getLogger("rollick")


def find_vector_env(
    settings: EnvSettings, source: EnvSource, env_spec: EnvSpec, steered: bool = False
) -> MakeVector | None:
    """A run is `steered` if a callback may change or call its environments."""
    if env_spec.batched:
        return None
    if settings.vectorize == "loop" or (
        settings.vectorize == "auto" and settings.envs_per_worker < FEWEST_ENVS
    ):
        return None
    try:
        if steered or settings.curriculum or source.varies:
            raise UsageError("is changed by a curriculum, a callback or drawn arguments")
        if getattr(settings, "episodes_per_start", None):
            raise UsageError("would not seed its copies one by one, for `episodes_per_start`")
        make = _candidate(source, env_spec)
        with ProcessState():
            _compare(make, env_spec)
    except UsageError as why_not:
        if settings.vectorize == "auto":
            return None
        raise UsageError(
            f"`vectorize` is native, but {source.name} {why_not}. Set it to auto or loop."
        ) from None
    log.info("Workers step the native vector environment of %s.", source.name)
    return make


def is_quick_vector(settings: EnvSettings, source: EnvSource, env_spec: EnvSpec) -> bool:
    """Whether one call can step all copies, at a cost that hardly grows with their number."""
    if source.atari or source.varies or settings.curriculum or settings.vectorize == "loop":
        return False
    try:
        _candidate(source, env_spec)
    except UsageError:
        return False
    return True


def _candidate(source: EnvSource, env_spec: EnvSpec) -> MakeVector:
    spec = source.target
    if not isinstance(spec, registration.EnvSpec):
        raise UsageError("is not a Gymnasium id")
    if source.wrappers or spec.additional_wrappers:
        raise UsageError("has wrappers, which a vector environment would not run")
    if env_spec.kind != "single" or any(group.mask for group in env_spec.groups.values()):
        raise UsageError("has masks or several agents")
    if spec.vector_entry_point and source.atari:
        return partial(make_atari_vector, spec, source.args)
    if spec.vector_entry_point and not str(spec.entry_point).startswith("ale_py."):
        return partial(_gymnasium, spec, source.args)
    pooled = spec.id in ENVPOOL_TASKS and str(spec.entry_point).startswith("gymnasium.")
    if pooled and not (source.args or spec.kwargs) and importlib.util.find_spec("envpool"):
        return partial(_EnvPool, spec)
    raise UsageError("has no vector environment")


def _gymnasium(spec: registration.EnvSpec, args: dict[str, Any], count: int) -> Any:
    return gymnasium.make_vec(spec, count, "vector_entry_point", **own_copy(args))


class _EnvPool:
    """EnvPool takes a seed only when it is made, so a seeded reset makes it anew."""

    def __init__(self, spec: registration.EnvSpec, count: int) -> None:
        import envpool

        options = {"num_envs": count, "num_threads": 1, "max_episode_steps": spec.max_episode_steps}
        self._make = partial(envpool.make_gymnasium, spec.id, **options)
        self._pool = self._make()

    def reset(self, seed: int) -> Any:
        self._pool.close()
        self._pool = self._make(seed=seed)
        return self._pool.reset()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)


def _compare(make: MakeVector, env_spec: EnvSpec) -> None:
    try:
        vector = make(2)
    except Exception as error:
        raise UsageError(f"could not be made as a vector environment ({error})") from None
    try:
        mode = vector.metadata.get("autoreset_mode")
        spaces = vector.single_observation_space, vector.single_action_space
    finally:
        vector.close()
    if mode not in (AutoresetMode.NEXT_STEP, AutoresetMode.NEXT_STEP.value):
        raise UsageError(f"has a vector environment with autoreset mode {mode}, not next-step")
    if [read_spec((None,), *spaces, None, Roles.of(env_spec.parts))] != [*env_spec.groups.values()]:
        raise UsageError("has other spaces in its vector environment")
