"""A whole trainer file as the settings of a run, for the behaviours that a build has."""

import logging
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policies.errors import UsageError
from policies.spec import EnvSpec
from rollick.config.ml_agents import behaviours, lessons, schema
from rollick.config.ml_agents.behaviours import Values
from rollick.config.ml_agents.schema import Behaviour, Sac, TrainerFile
from rollick.config.nested import dotted, merge
from rollick.config.types import as_whole
from rollick.config.validation import BadSetting
from rollout.envs.unity.roster import TEAM_ROOM

EDITOR = "unity:editor"
LONGEST_UNROLL = 65_536
# Whoever gives one of these settings of ours wants a worker and a learner apart.
FOR_ACTORS = {"address", "eval.parallel", "learners", "max_workers", "overlap", "worker_resources"}
# What `checkpoint_settings` cannot do here, and what does.
INSTEAD = {
    "resume": "Pass --resume",
    "load_model": "Pass --resume",
    "force": "A run is never overwritten, so delete its folder",
    "inference": "Use `rollick eval`",
}

log = logging.getLogger("rollick")


def separate(layers: Iterable[Mapping[str, Any]]) -> tuple[Values, Values]:
    """A trainer file's sections, if the layers hold one, and Rollick's own settings beside them.

    Only a key at the top is read as dotted: a behaviour or a parameter may have a dot in its name.
    """
    layers = list(layers)
    heads = {str(key).partition(".")[0] for layer in layers for key in layer}
    if not heads & {"behaviors", "default_settings"}:
        return {}, merge(*layers)
    sections: Values = {}
    own = []
    for key, value in (item for layer in layers for item in layer.items()):
        head, *path = str(key).split(".")
        if head not in TrainerFile.model_fields:
            own.append({key: value})
            continue
        for name in reversed(path):
            value = {name: value}
        sections[head] = schema.overlaid(sections.get(head), value)
    return sections, merge(*own)


@dataclass(frozen=True)
class Translation:
    """`own` are the settings that were given in Rollick's words. They win over the file's."""

    file: TrainerFile
    behaviours: Mapping[str, Behaviour]
    default: Behaviour | None
    lessons: lessons.Lessons
    own: Values
    env: Any

    @classmethod
    def of(cls, sections: Mapping[str, Any], own: Values, env: Any) -> "Translation":
        """Without `env`, it is the file's `env_path`, or else the Editor."""
        file, default = schema.read(TrainerFile, sections), None
        if file.default_settings is not None:
            default = schema.read_behaviour(file.default_settings, None, "default_settings")
        named = {
            name: schema.read_behaviour(given, default, f"behaviors.{name}")
            for name, given in file.behaviors.items()
        }
        if not (named or default):
            raise BadSetting("`behaviors` is empty. Name one, or give `default_settings`.")
        for key in (key for key in INSTEAD if getattr(file.checkpoint_settings, key)):
            place = f"checkpoint_settings.{key}"
            raise BadSetting(f"Rollick cannot honour `{place}`. {INSTEAD[key]}.", place)
        if env is None:
            path = file.env_settings.env_path
            env = f"unity:{path}" if path else EDITOR
        return cls(
            file, named, default, lessons.read_lessons(file.environment_parameters), own, env
        )

    def as_given(self) -> Values:
        return self.file.to_dict(given_only=True) | self.own

    def to_open(self) -> Values:
        """The settings with which the build is first opened, to see its behaviours."""
        first = next(iter(self.behaviours.values()), self.default)
        assert first
        return merge(self._of_run(self.lessons), _kind(first), self.own)

    def for_build(self, env_spec: EnvSpec) -> Values:
        present = {name: self._behaviour(name, env_spec) for name in env_spec.groups}
        if absent := [name for name in self.behaviours if name not in present]:
            log.info("The build lacks %s, whose settings are left out.", ", ".join(absent))
        guests = _guests(present)
        hosts = {name: one for name, one in present.items() if name not in guests}
        self._refuse_differences({name: _keys_of_trainer(one) for name, one in hosts.items()})
        self._refuse_differences({name: _keys_of_game(one) for name, one in present.items()})
        first = next(iter(hosts.values()))
        by_group = {
            name: behaviours.translate(one, env_spec.groups[name]) for name, one in present.items()
        }
        for name, guest in guests.items():
            by_group[name] |= {"algo": guest.trainer_type} | _replay([guest])
        if first.trainer_type == "poca":
            self._refuse_differences({name: _keys_of_team(one) for name, one in present.items()})
            if "steps" not in self.own:
                limits = {name: {"max_steps": one.max_steps} for name, one in present.items()}
                self._refuse_differences(limits)
            sides = env_spec.sides.values() if first.self_play else ()
            learning = _as_one_team(by_group, max(map(len, sides), default=len(present)))
        else:
            learning = self._by_group(by_group)
        steps, clocks = self._steps(present, apart=first.trainer_type != "poca")
        curriculum = lessons.stages(self.lessons, clocks)
        staged = {stage["track"] for stage in curriculum}
        return merge(
            self._of_run(name for name in self.lessons if name not in staged),
            _kind(first),
            _self_play(present, env_spec),
            self._rollouts(present, hosts, env_spec),
            learning,
            steps,
            {"curriculum": curriculum} if curriculum else {},
            self.own,
        )

    def _place(self, name: str) -> str:
        return f"behaviors.{name}" if name in self.behaviours else "default_settings"

    def _behaviour(self, name: str, env_spec: EnvSpec) -> Behaviour:
        if not (behaviour := self.behaviours.get(name, self.default)):
            raise UsageError(
                f"The build has the behaviour {name}, and the trainer file only "
                f"{', '.join(self.behaviours)}. Add it to `behaviors`, or give `default_settings`."
            )
        behaviours.refuse_unsupported(behaviour, env_spec, name, self._place(name))
        if name in env_spec.goals and not behaviour.network_settings.goal_conditioning_type:
            log.info("%s reads its goal as an ordinary input, with no hypernetwork.", name)
        return behaviour

    def _refuse_differences(self, by_behaviour: Mapping[str, Values]) -> None:
        (first, wanted), *others = by_behaviour.items()
        for name, values in others:
            for key in (key for key in wanted | values if wanted.get(key) != values.get(key)):
                place = f"{self._place(name)}.{key}"
                raise BadSetting(
                    f"`{place}` is {values.get(key)}, and {first} has {wanted.get(key)}. It is "
                    "common to the behaviours of such a run, so give them the same.",
                    place,
                )

    def _of_run(self, parameters: Iterable[str]) -> Values:
        """The `parameters` get their first lesson's value."""
        file, environment, saving = self.file, self.file.env_settings, self.file.checkpoint_settings
        arguments = file.engine_settings.to_dict() | {
            "no_graphics_monitor": None,
            "arguments": environment.env_args,
            "base_port": None if self.env == EDITOR else environment.base_port,
            "num_areas": environment.num_areas,
            "timeout_s": environment.timeout_wait,
            "parameters": {name: self.lessons[name][0].value for name in parameters} or None,
        }
        values = {
            "env_args": {name: value for name, value in arguments.items() if value is not None},
            "workers": self._workers(),
            "seed": None if environment.seed < 0 else environment.seed,
            "device": file.torch_settings.device,
        }
        for key, run in ("out", saving.run_id), ("start_from", saving.initialize_from):
            values[key] = run and str(Path(saving.results_dir, run))
        return {key: value for key, value in values.items() if value is not None}

    def _workers(self) -> int | None:
        """One build and the learner take turns unless they overlap, so Ray would only add to it."""
        if (builds := self.file.env_settings.num_envs) > 1:
            return builds
        sections = filter(None, [*self.behaviours.values(), self.default])
        overlaps = any(one.threaded or one.trainer_type == "sac" for one in sections)
        given = {*self.own, *dict(dotted(self.own))}
        wants_ray = given & FOR_ACTORS or os.environ.get("RAY_ADDRESS")
        return None if overlaps or wants_ray or not str(self.env).startswith("unity:") else 0

    def _builds(self) -> int:
        """Each worker has one."""
        given = self.own.get("max_workers") or self.own.get("workers")
        if given is None:
            return self.file.env_settings.num_envs
        return max(as_whole("workers", given), 1)

    def _rollouts(
        self, present: Mapping[str, Behaviour], hosts: Mapping[str, Behaviour], env_spec: EnvSpec
    ) -> Values:
        """`hosts` are those of the `present` that have the run's algorithm."""
        first, values = next(iter(hosts.values())), dict[str, Any]()
        values["checkpoint_every_steps"] = min(map(_checkpoint_interval, present.values()))
        if not env_spec.batched:  # which is no Unity scene
            values |= {"workers": self.file.env_settings.num_envs, "envs_per_worker": 1}
        memories = [one.network_settings.memory for one in present.values()]
        sequences = {
            name: {"network_settings.memory.sequence_length": memory.sequence_length}
            for name, memory in zip(present, memories, strict=True)
            if memory
        }
        if sequences:
            self._refuse_differences(sequences)
            values["unroll"] = next(filter(None, memories)).sequence_length
        if isinstance(first.hyperparameters, Sac):
            return values | _replay(list(hosts.values()))
        # The steps that each agent takes to fill the smallest buffer, cut into equal rollouts.
        steps = min(
            one.hyperparameters.buffer_size / (self._builds() * self._learners(name, one, env_spec))
            for name, one in hosts.items()
        )
        horizons = {name: one.time_horizon for name, one in hosts.items()}
        horizon = min(horizons.values())
        if horizon < values.get("unroll", steps):  # otherwise none of them ends a rollout
            self._refuse_differences({name: {"time_horizon": x} for name, x in horizons.items()})
        unroll = math.ceil(steps / math.ceil(steps / horizon))
        values["unroll"] = min(values.get("unroll", unroll), horizon, LONGEST_UNROLL)
        return values | {"overlap": any(one.threaded for one in hosts.values())}

    def _learners(self, name: str, behaviour: Behaviour, env_spec: EnvSpec) -> float:
        """About how many of the behaviour's agents learn at a time in one build."""
        copies = env_spec.batched.copies if env_spec.batched else 1
        agents, is_team = len(env_spec.groups[name].agents), behaviour.trainer_type == "poca"
        if env_spec.is_scene and not self.own.get("env_args", {}).get("team_size"):
            agents = math.ceil(agents / TEAM_ROOM)
        sides = sum(is_team or name in names for names in env_spec.sides.values())
        return copies * agents / (max(sides, 1) if behaviour.self_play else 1)

    def _by_group(self, by_group: Mapping[str, Values]) -> Values:
        """What all behaviours share is the run's. The rest is theirs, unless `own` names it."""
        first, *others = by_group.values()
        shared = {key: x for key, x in first.items() if all(x == one.get(key) for one in others)}
        overridden = dict(dotted(self.own))
        own = {
            f"groups.{name}.{key}": value
            for name, values in by_group.items()
            for key, value in dotted({k: x for k, x in values.items() if k not in shared})
            if not any(key == one or key.startswith(f"{one}.") for one in overridden)
        }
        return shared | own

    def _steps(
        self, present: Mapping[str, Behaviour], apart: bool
    ) -> tuple[Values, dict[str, tuple[str, int]]]:
        """With each behaviour's clock: the metric that counts its steps, and where they end."""
        total = sum(one.max_steps for one in present.values())
        if len(present) == 1 or "steps" in self.own or not apart:
            total = as_whole("steps", self.own.get("steps", total))
            return {"steps": total}, dict.fromkeys(present, ("steps", total))
        steps = {f"groups.{name}.steps": one.max_steps for name, one in present.items()}
        clocks = {name: (f"{name}/steps", one.max_steps) for name, one in present.items()}
        return {"steps": total} | steps, clocks


def _guests(present: Mapping[str, Behaviour]) -> dict[str, Behaviour]:
    """Those with sac, if the others have ppo. The run is then ppo's, and so are its rollouts."""
    if {one.trainer_type for one in present.values()} != {"ppo", "sac"}:
        return {}
    return {name: one for name, one in present.items() if one.trainer_type == "sac"}


def _kind(behaviour: Behaviour) -> Values:
    return {"algo": behaviour.trainer_type} | ({"self_play": True} if behaviour.self_play else {})


def _self_play(present: Mapping[str, Behaviour], env_spec: EnvSpec) -> Values:
    """There is one opponent for all behaviours."""
    sections = [one.self_play for one in present.values() if one.self_play]
    if not sections:
        return {}
    return {
        "self_play_every_steps": sections[0].save_steps,
        "self_play_pool": sections[0].window + 1,  # with the untrained policy
        "self_play_latest": sections[0].play_against_latest_model_ratio,
        "self_play_swap_steps": min(one.swap_steps for one in sections),
        **({"self_play_side_steps": sections[0].side_steps} if env_spec.sides else {}),
        "eval.every_steps": None,  # a game's default, which a trainer file does not ask for
    }


def _replay(with_sac: list[Behaviour]) -> Values:
    is_saved = any(one.hyperparameters.save_replay_buffer for one in with_sac)
    values = {"warmup": with_sac[0].hyperparameters.buffer_init_steps}
    return values | ({"save_replay": True} if is_saved else {})


def _checkpoint_interval(behaviour: Behaviour) -> int:
    if behaviour.even_checkpoints:
        return max(behaviour.max_steps // behaviour.keep_checkpoints, 1)
    return behaviour.checkpoint_interval


def _keys_of_trainer(behaviour: Behaviour) -> Values:
    """Those that shape the rollouts, which all behaviours are gathered in together."""
    keys: Values = {"trainer_type": behaviour.trainer_type}
    if isinstance(hyper := behaviour.hyperparameters, Sac):
        keys["hyperparameters.buffer_init_steps"] = hyper.buffer_init_steps
    return keys


def _keys_of_game(behaviour: Behaviour) -> Values:
    keys: Values = {"self_play": bool(self_play := behaviour.self_play)}
    if self_play:
        names = "save_steps", "window", "play_against_latest_model_ratio"
        keys |= {f"self_play.{name}": getattr(self_play, name) for name in names}
        keys["self_play.team_change"] = self_play.side_steps
    return keys


def _keys_of_team(behaviour: Behaviour) -> Values:
    """poca has one critic and one update for all behaviours."""
    sections = "hyperparameters", "network_settings", "reward_signals", "behavioral_cloning"
    return dict(dotted({key: x for key, x in behaviour.to_dict().items() if key in sections}))


def _as_one_team(by_group: Mapping[str, Values], together: int) -> Values:
    """The batches of the behaviours that learn `together` are one."""
    values = {key: value for own in by_group.values() for key, value in own.items()}
    sizes = "batch_decisions", "minibatch"
    return values | {key: together * values[key] for key in sizes}
