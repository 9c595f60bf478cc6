"""A run's settings, environment and spaces, all checked."""

import dataclasses
import logging
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from policies.errors import UsageError
from policies.spec import World
from rollick import presets
from rollick.environments import Env, EnvSource, find_env
from rollick.recipe import Recipe
from rollick.settings import Settings
from rollick.settings_file import is_plain
from rollout.probe import probe

log = logging.getLogger("rollick")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    source: EnvSource
    world: World

    @property
    def preset(self) -> presets.Preset:
        return presets.PRESETS[self.settings.algo]

    def stored_settings(self) -> dict[str, Any]:
        """What `config.yaml` holds. `env` is null where only Python can supply it."""
        values = self.settings.model_dump(exclude={"out"})
        if not is_plain(values["env_args"]):
            return values | {"env": None, "env_args": {}}
        return values | {"env": self.source.reference}

    def recipe(self) -> Recipe:
        values = self.settings.model_dump(exclude={"env_args"}) | {"targets": self.preset.targets}
        return Recipe(values, self.world, presets.design(self.settings))


def make_plan(checked: Settings, env: Env | None) -> Plan:
    source = find_env(checked.env if env is None else env, checked.env_args)
    world = probe(source.name, source, checked.model.image_layout, checked.model.share)
    for spec in world.groups.values():
        for part in spec.parts:
            if part.kind == "image":
                layout = "last" if part.channels_last else "first"
                log.info("%s %s is an image, channels %s.", part.name, part.shape, layout)
    return Plan(presets.resolve(checked, world, source.atari), source, world)


def stored_env(values: Mapping[str, Any], env: Env | None) -> Env:
    """The environment of a run that is opened again."""
    if env is None and (env := values.get("env")) is None:
        raise UsageError(
            "This run's environment was made in Python, so the run cannot name it. "
            "Pass it again: --env path/to/file.py:callable, or env= in Python."
        )
    return env


def refuse_other_spaces(trained: World, source: EnvSource, values: Mapping[str, Any]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they were given when the run began
        found = probe(
            source.name, source, values["model"]["image_layout"], values["model"]["share"]
        )
    if found != trained:
        was, now = _first_difference(trained, found)
        raise UsageError(
            f"{source.name} is not like the environment that this run learned in. "
            f"The run has {was}, and this has {now}."
        )


def _first_difference(was: Any, now: Any) -> tuple[Any, Any]:
    if isinstance(was, World) or hasattr(was, "controls"):
        was, now = ([getattr(x, f.name) for f in dataclasses.fields(x)] for x in (was, now))
    elif isinstance(was, dict) and was.keys() == now.keys():
        was, now = list(was.values()), list(now.values())
    if isinstance(was, list):
        return _first_difference(
            *next(pair for pair in zip(was, now, strict=True) if pair[0] != pair[1])
        )
    return was, now
