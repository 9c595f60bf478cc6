"""A run's settings, environment and spaces, all checked."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policies.design import Design
from policies.errors import UsageError
from policies.spec import World
from rollick import checkpoints, lessons, places, presets, user_code
from rollick.checkpoints import Checkpoint
from rollick.environments import Env, EnvSource, find_env
from rollick.own_model import find_own
from rollick.recipe import Recipe
from rollick.same_world import same_world
from rollick.settings import QSettings, ReplaySettings, Settings
from rollick.settings_file import is_plain
from rollick.validation import merge
from rollick.vector_forms import find_vector_form
from rollout.probe import probe

log = logging.getLogger("rollick")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    source: EnvSource
    world: World
    lessons: lessons.Lessons
    design: Design

    @property
    def preset(self) -> presets.Preset:
        return presets.PRESETS[self.settings.algo]

    def stored_settings(self) -> dict[str, Any]:
        """What `config.yaml` holds. `env` or a `signal` is null where only Python can supply it."""
        values = merge(self.settings.model_dump(exclude={"out"}), self.lessons.stored)
        for stream in values.get("rewards", {}).values():
            if not is_plain(stream.get("args")):
                stream |= {"signal": None, "args": {}}
        wrappers = list(self.source.stored_wrappers)
        if None in wrappers or not is_plain([wrappers, values["env_args"]]):
            return values | {"env": None, "env_args": {}, "wrappers": []}
        return values | {"env": self.source.reference, "wrappers": wrappers}

    def checkpoint(self, learner: dict[str, Any], tally: dict[str, Any]) -> Checkpoint:
        return Checkpoint(self.stored_settings(), self.world, self.design, learner, tally)

    def recipe(self) -> Recipe:
        values = self.stored_settings() | {"targets": self.preset.targets}
        values["all_workers"] = self.settings.all_workers
        vector = find_vector_form(self.settings, self.source, self.world)
        return Recipe(values, self.world, self.design, self.source.name, self.source, vector)

    def saved_in(self, run: Path) -> Checkpoint | None:
        """The state to go on from, or None if the run has never saved."""
        return self.with_replay(run, checkpoints.latest(run)) if checkpoints.listed(run) else None

    def with_replay(self, run: Path, checkpoint: Checkpoint) -> Checkpoint:
        if isinstance(self.settings, ReplaySettings) and self.settings.save_replay:
            checkpoints.add_replay(run, checkpoint)
        return checkpoint


def make_plan(checked: Settings, env: Env | None) -> Plan:
    source = find_env(checked.env if env is None else env, checked.env_args, checked.wrappers)
    if checked.start_from:
        return _plan_from_policy(checked, source, places.existing(checked.start_from))
    world = probe(source.name, source, checked.model.image_layout, checked.model.share)
    for spec in world.groups.values():
        for part in spec.parts:
            if part.kind == "image":
                layout = "last" if part.channels_last else "first"
                log.info("%s %s is an image, channels %s.", part.name, part.shape, layout)
    return _plan(checked, source, world)


def continue_plan(checked: Settings, env: Env | None, checkpoint: Checkpoint) -> Plan:
    source = find_env(env, checked.env_args, checked.wrappers)
    plan = _plan(checked, source, same_world(checkpoint.world, source, checked.model_dump()))
    was = {"algo": checkpoint.settings["algo"], **checkpoint.design.to_data()}
    _refuse_change(was, {"algo": checked.algo, **plan.design.to_data()}, "when a run resumes")
    return plan


def _plan(checked: Settings, source: EnvSource, world: World) -> Plan:
    settings = presets.resolve(checked, world, source.atari)
    given, (own, stored) = lessons.gather(settings, world), find_own(vars(settings.model))
    given.stored.update(stored)
    if not is_plain([settings.model.encoder_args, settings.model.network_args]):
        raise UsageError("A model's arguments are saved, so give only numbers, text and lists.")
    if settings.callback:
        given.stored["callback"] = user_code.find("callback", settings.callback)[0]
    return Plan(settings, source, world, given, presets.design(settings, own))


def _plan_from_policy(checked: Settings, source: EnvSource, path: Path) -> Plan:
    other = checkpoints.choose(path)
    taken = {key: other.settings[key] for key in ("model", "normalize_observations")}
    if isinstance(checked, QSettings):
        taken["dueling"] = other.design.dueling
    checked = presets.check(merge(taken, checked.model_dump(exclude_unset=True)))
    plan = _plan(checked, source, same_world(other.world, source, checked.model_dump()))
    was, now = other.design, plan.design
    continuous = any(spec.continuous for spec in other.world.groups.values())
    if was.dueling > (now.family == "q_learning") or (
        continuous and (was.family == "sac") != (now.family == "sac")
    ):
        raise UsageError(
            f"{checked.algo} cannot start from this policy of {other.settings['algo']}, whose "
            "outputs mean something else. Record it with `rollick record`, and set `bc.demos`."
        )
    judges = dict.fromkeys(("family", "streams", "team"))
    _refuse_change(was.to_data() | judges, now.to_data() | judges, "from that of `start_from`")
    arrays = other.learner["model"].items()
    plan.lessons.policy.update({name: a for name, a in arrays if name.startswith("policy.")})
    plan.lessons.stored["start_from"] = places.lasting(path)
    return plan


def _refuse_change(was: Mapping[str, Any], now: Mapping[str, Any], when: str) -> None:
    if changed := [name for name in was if was[name] != now[name]]:
        raise UsageError(
            f"`{changed[0]}` cannot change {when}: it was {was[changed[0]]!r}. "
            "Put it back, or train a new run."
        )


def stored_env(values: Mapping[str, Any], env: Env | None) -> Env:
    """The environment of a run that is opened again."""
    if env is None and (env := values.get("env")) is None:
        raise UsageError(
            "This run's environment was made in Python, so the run cannot name it. "
            "Pass it again: --env path/to/file.py:callable, or env= in Python."
        )
    return env
