"""A run's settings, environment and spaces, all checked."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from policies.config import ModelConfig
from policies.errors import UsageError
from policies.spec import EnvSpec
from rollick.algorithms import advice, groups, pairings, resolve
from rollick.algorithms.registry import find_algorithm
from rollick.algorithms.spec import Algorithm
from rollick.code import shipping, stored_code, user_code
from rollick.config import credentials
from rollick.config.ml_agents.translation import Translation
from rollick.config.nested import dotted, merge
from rollick.config.schema import Settings
from rollick.demos import fitting
from rollick.loading import env_roles
from rollick.loading.custom_model import find_custom
from rollick.loading.env_settings import NO_ENV, ChosenEnv
from rollick.loading.environments import Env, EnvSource
from rollick.loading.probing import read_env
from rollick.loading.same_spaces import same_spaces
from rollick.loading.stored_run import open_run
from rollick.loading.vector_envs import find_vector_env, is_quick_vector
from rollick.store import checkpoints, places
from rollick.store.checkpoints import Checkpoint
from rollick.training import action_range, learner_inputs, tasks, trackers
from rollick.training.builder import Builder
from rollick.training.environments import Environments
from rollick.training.players import Players, find_players, find_script
from rollout.envs.pool import Slot

log = logging.getLogger("rollick")


@dataclass(frozen=True)
class Plan:
    """`code` is the source of the user's own modules. `contents` are checksums of training's task
    and evaluation's. `resumed_at` is the step that the run stood at when it was opened, if it had
    a checkpoint.
    """

    settings: Settings
    algorithm: Algorithm
    envs: Environments
    env_spec: EnvSpec
    learner_inputs: learner_inputs.LearnerInputs
    model_config: ModelConfig
    code: dict[str, Any]
    players: Players | None
    contents: dict[str, int]
    resumed_at: int | None = None

    @property
    def env(self) -> ChosenEnv:
        return self.envs.stages[0]

    @property
    def source(self) -> EnvSource:
        return self.env.source

    @property
    def is_self_play(self) -> bool:
        return bool(self.players and self.players.self_play)

    @cached_property
    def group_steps(self) -> dict[str, int]:
        """The decisions to learn from, for each group that has `steps` of its own."""
        return dict(groups.step_limits(self.settings))

    def is_complete(self, steps: int, group_steps: Mapping[str, int]) -> bool:
        """Whether that many are all that the run and its groups were asked for."""
        are_done = (group_steps.get(group, 0) >= own for group, own in self.group_steps.items())
        return steps >= self.settings.steps and all(are_done)

    def _as_stored(self) -> Settings:
        """With names and plain data in place of the user's objects."""
        settings = self.settings.with_value("out", None)
        for key, value in (self.env.stored | self.learner_inputs.stored).items():
            settings = settings.with_value(key, value)
        if settings.observation_statistics == "reset":  # which happens once
            settings = settings.with_value("observation_statistics", "update")
        return settings

    def stored_settings(self) -> dict[str, Any]:
        """What `config.yaml` holds. `env` or a `signal` is null where only Python can supply it."""
        values = self._as_stored().to_dict()
        del values["out"]
        return {"algo": self.settings.algo} | values  # so that the file begins with it

    def checkpoint(self, learner: dict[str, Any], counters: dict[str, Any]) -> Checkpoint:
        described = self.stored_settings(), self.env_spec, self.model_config
        script = self.learner_inputs.script
        counters = counters | {"contents": self.contents, "script": script and tuple(script)}
        counters["learned_from"] = [tuple(one) for one in self.learner_inputs.fingerprints]
        return Checkpoint(*described, learner, counters, self.code, self.env.fingerprint)

    def builder(self, steered: bool = False) -> Builder:
        """A run is `steered` if a callback may change or call its environments."""
        stored = self._as_stored()
        described = self.algorithm, stored, self.env_spec, self.model_config, self.source.name
        if self.env is NO_ENV:
            return Builder(*described, None, None)
        vector = find_vector_env(self.settings, self.source, self.env_spec, steered)
        start = self.learner_inputs.spent, bool(self.learner_inputs.script)
        return Builder(*described, self.source, vector, self.players, *start)

    def announce(self, given: Mapping[str, Any], checkpoint: Checkpoint | None) -> None:
        """Logs what the run is about to do, and what the user may not expect of it."""
        if self.env is NO_ENV:
            log.info("There is no environment, so `steps` counts gradient steps.")
        elif not self.settings.curriculum:
            self.env.announce()
        if self.envs.evaluation:
            log.info("Evaluation plays %s.", self.envs.evaluation.description)
        if any(self.settings.curriculum[track[-1]].until for track in self.settings.tracks):
            log.warning("`until` does nothing in the last stage of `curriculum`.")
        advice.name_streams(self.settings)
        advice.warn_of_unstored(self.stored_settings(), self.env is not NO_ENV)
        advice.warn_of_idle(self.settings, self.env_spec, given)
        done = checkpoint.learner["steps"] if checkpoint else 0
        has_replay = checkpoint is not None and "replay" in checkpoint.learner["algorithm"]
        advice.warn_of_no_update(self.settings, done, has_replay)
        if self.settings.observation_statistics != "update" and not (
            checkpoint or self.learner_inputs.policy
        ):
            log.warning(
                "`observation_statistics` is %s, but a new run has no statistics yet. It is meant "
                "for `resume` and `start_from`.",
                self.settings.observation_statistics,
            )

    def saved_in(self, run: Path) -> Checkpoint | None:
        """The state to go on from, or None if the run has never saved."""
        if not checkpoints.has_any(run):
            return None
        return self.ready_to_resume(run, checkpoints.latest(run))

    def ready_to_resume(self, run: Path, checkpoint: Checkpoint) -> Checkpoint:
        """Adds the saved replay, and takes out what no longer holds under this plan."""
        # Otherwise this plan wrote it.
        if self.resumed_at is not None and checkpoint.learner["steps"] <= self.resumed_at:
            if self.settings.observation_statistics == "reset":
                _reset_statistics(checkpoint.learner["model"])
            self._forget_other_tasks(checkpoint)
        wanted = groups.saves_replay(self.settings) is not False
        if wanted and not checkpoint.counters.get("replay_is_outdated"):
            checkpoints.add_replay(run, checkpoint)
        return checkpoint

    def _forget_other_tasks(self, checkpoint: Checkpoint) -> None:
        """What an older checkpoint does not say of its tasks is taken to be unchanged."""
        counters, both = checkpoint.counters, (checkpoint.settings, self.stored_settings())
        reached, contents = stages_reached(counters), counters.get("contents", self.contents)
        remade = checkpoint.fingerprint not in ("", self.env.fingerprint)
        trained = {tasks.trained_task(one, *reached) for one in both}
        evaluated = {
            tasks.evaluated_task(one) if one["eval"]["every_steps"] else "" for one in both
        }
        other_training = len(trained) > 1 or contents["training"] != self.contents["training"]
        other_evaluation = contents["evaluation"] != self.contents["evaluation"]
        if remade or other_training:
            counters.update(returns=(), lengths=(), replay_is_outdated=True)
            counters.pop("totals", None)
            counters.pop("costs", None)
        other_scores = other_evaluation if self.settings.eval.every_steps else other_training
        other_limits = checkpoint.settings.get("constraints", {}) != self.settings.constraints
        if remade or other_scores or other_limits or len(evaluated) > 1:
            log.info("The task has changed, so earlier scores are no longer the ones to beat.")
            counters["best"] = -np.inf

    def is_evaluated(self, checkpoint: Checkpoint) -> bool:
        """False for a run that was ended during its last evaluation."""
        steps, counters = checkpoint.learner["steps"], checkpoint.counters
        if not checkpoint.settings["eval"]["every_steps"]:
            return True
        if "evaluated_at" not in counters:  # before version 3
            return bool(counters["best"] > -np.inf)
        return bool(counters["evaluated_at"] == steps)


def stages_reached(counters: Mapping[str, Any]) -> list[int]:
    """The stage that each track of a checkpoint's curriculum is in."""
    return list(counters.get("reached") or [counters.get("stage", 0)])


def _reset_statistics(arrays: dict[str, np.ndarray]) -> None:
    """With a count of 0, the next batch replaces a normaliser's statistics."""
    for name in arrays:
        if name.endswith("normalizer.count"):
            arrays[name] = np.zeros_like(arrays[name])


def make_plan(
    checked: Settings, env: Env | None, trust: bool = False, translation: Translation | None = None
) -> Plan:
    """With a `translation`, the settings follow from the behaviours that the environment has."""
    credentials.refuse_literals(checked.to_dict())
    env = checked.env if env is None else env
    chosen = Environments.of(checked, env)
    source = chosen.stages[0].source
    credentials.refuse_literals({"env_args": source.args})  # digits may have become text
    checked, env_spec = _fit_workers(checked, source), None
    if translation:
        opened, env_spec = checked, _read_env(checked, source)
        checked = _fit_workers(resolve.check(translation.for_build(env_spec)), source)
        whole = Environments.of(checked, env)  # of which the first stage has been opened
        chosen = dataclasses.replace(whole, stages=[chosen.stages[0], *whole.stages[1:]])
        if _sides(opened) != _sides(checked):
            env_spec = None
    if checked.start_from and not find_script(checked.start_from):
        return _plan_from_policy(checked, chosen, checked.start_from, trust)
    if source is NO_ENV.source:
        logged = fitting.spaces_of(checked.data or checked.bc.demos or "")
        return _plan(checked, chosen, logged, trust)
    env_spec = env_spec or _read_env(checked, source)
    for spec in env_spec.groups.values():
        for part in spec.parts:
            if part.kind == "image":
                layout = "last" if part.channels_last else "first"
                log.info("%s %s is an image, channels %s.", part.name, part.shape, layout)
    return _plan(checked, chosen, env_spec, trust)


def _read_env(checked: Settings, source: EnvSource) -> EnvSpec:
    slot = Slot(
        resolve.first_copies(checked), batched="envs_per_worker" in checked.model_fields_set
    )
    return read_env(
        source,
        checked.model.roles(),
        _known(checked),
        slot,
        plays_here=_plays_here(checked),
        team=find_algorithm(checked.algo)[1].for_teams,
    )


def _sides(checked: Settings) -> tuple[bool, bool]:
    """Whether agents are read as a team, and as the players of a game."""
    return find_algorithm(checked.algo)[1].for_teams, getattr(checked, "is_game", False)


def _fit_workers(checked: Settings, source: EnvSource) -> Settings:
    if source is NO_ENV.source:  # its one worker only counts steps
        is_remote = checked.workers > 0 or checked.learners > 1
        pace = {"workers": int(is_remote), "max_workers": None, "updates_per_step": 1.0}
        return checked.model_copy(update=pace)
    if source.is_editor:
        if checked.workers > 1 or checked.max_workers:
            raise UsageError("There is only one Unity Editor. Set `workers` to 0, or use a build.")
        return checked.with_value("workers", 0)
    if not source.is_ready_made:
        return checked
    if checked.workers or checked.max_workers:
        raise UsageError(
            f"`env` is a ready-made {source.name}, which only this process can step. Set `workers` "
            "to 0, or give a callable that makes it."
        )
    return checked.with_value("workers", 0)


def _known(checked: Settings) -> dict[str, Any]:
    """Before the defaults are filled in, `workers` is 0 also where the user did not say so."""
    workers = checked.workers if "workers" in checked.model_fields_set else None
    return checked.to_dict() | {
        "workers": workers,
        "envs_per_worker": resolve.first_copies(checked),
    }


def _plays_here(checked: Settings) -> bool:
    return "workers" in checked.model_fields_set and checked.workers == 0


def continue_plan(checked: Settings, env: Env | None, checkpoint: Checkpoint, trust: bool) -> Plan:
    credentials.refuse_literals(checked.to_dict(), checkpoint.settings)
    chosen = Environments.of(checked, env)
    checked = _fit_workers(checked, chosen.stages[0].source)
    plan = _plan(checked, chosen, _world_of(checkpoint, checked, chosen.stages[0].source), trust)
    config = dataclasses.replace(
        plan.model_config, team_encoder=checkpoint.model_config.team_encoder
    )
    # The file of a user's algorithm may have moved.
    was = {"algo": checkpoint.settings["algo"].rpartition(":")[2]}
    _refuse_change(was, {"algo": checked.algo.rpartition(":")[2]}, "when a run resumes")
    if checkpoint.settings.get("constraints", {}).keys() != checked.constraints.keys():
        raise UsageError(
            "A run that resumes may change its limits, but cannot gain or lose `constraints`. Put "
            "that back, or train a new run with `start_from`."
        )
    for group in plan.env_spec.groups:
        was, now = checkpoint.model_config.of(group).to_data(), config.of(group).to_data()
        _refuse_change(was, now, "when a run resumes")
    _refuse_other_groups(checked, checkpoint)
    return dataclasses.replace(plan, model_config=config, resumed_at=checkpoint.learner["steps"])


def _refuse_other_groups(checked: Settings, checkpoint: Checkpoint) -> None:
    """A group's learner has its own optimiser, and with `steps` its own count."""
    was, now = (
        {group for group, own in given.items() if "steps" in own} if given else None
        for given in (checkpoint.settings.get("groups"), checked.groups)
    )
    if was != now:
        raise UsageError(
            "A run that resumes cannot gain or lose `groups`, or a group's own `steps`. Put that "
            "back, or train a new run with `start_from`."
        )


def _world_of(trained: Checkpoint, checked: Settings, source: EnvSource) -> EnvSpec:
    """Other settings of the parts' roles are refused only if they would give other roles."""
    if source is NO_ENV.source:
        return trained.env_spec
    if trained.env_spec.table:
        raise UsageError(
            "This policy learned in an imported table's spaces, and cannot go on in an "
            "environment's. Train with ENV from the start, and `data` set to the same file."
        )
    action_range.refuse_change(trained, checked)
    values = _known(checked)
    was = (now := checked.model.to_dict()) | trained.settings["model"]
    if changed := [key for key in pairings.ROLE_SETTINGS if was[key] != now[key]]:
        slot = Slot(values["envs_per_worker"], batched=bool(trained.env_spec.batched))
        team = trained.env_spec.kind != "single"
        parts = read_env(source, checked.model.roles(), values, slot, False, team).parts
        if [one.role for one in parts] != [one.role for one in trained.env_spec.parts]:
            key = changed[0]
            _refuse_change({key: was[key]}, {key: now[key]}, "for a trained policy")
    return same_spaces(trained.env_spec, source, values, plays_here=_plays_here(checked))


def _plan(checked: Settings, env: Environments, env_spec: EnvSpec, trust: bool) -> Plan:
    source, env_spec = env.stages[0].source, pairings.as_learned(checked, env_spec)
    is_vector = is_quick_vector(checked, source, env_spec)
    settings = resolve.resolve(checked, env_spec, atari=source.atari, is_vector=is_vector)
    trackers.refuse_missing(settings.tracker)
    env.refuse_other_spaces(env_spec, settings.to_dict())
    given, own = learner_inputs.gather(settings, env_spec), find_custom(vars(settings.model))
    given.stored.update(own.stored | env_roles.stored(settings, env.given["env"], env.evaluation))
    if settings.workers:
        given.stored["env_files"] = shipping.data_files(settings.env_files)[0]
    if settings.callback:
        given.stored["callback"] = user_code.find("callback", settings.callback)[0]
    algorithm, code = find_algorithm(settings.algo)[1], own.code
    config = resolve.model_config(settings, algorithm, own.makers)
    if "custom" in (config.head, config.critic):
        code["algorithm"] = vars(stored_code.collect([settings.algo.rpartition(":")[0]]))
    if players := find_players(settings, env_spec, trust, env.given["env"]):
        given.stored.update(players.stored)
    sources = env.stages[0].source, (env.evaluation or env.stages[0]).source
    fixed, evaluated = (players.fixed, players.evaluated) if players else ([], [])
    contents = {
        "training": tasks.contents(sources[0], settings.env_files, fixed),
        "evaluation": tasks.contents(sources[1], settings.env_files, evaluated or fixed),
    }
    return Plan(settings, algorithm, env, env_spec, given, config, code, players, contents)


def _plan_from_policy(checked: Settings, env: Environments, run: str, trust: bool) -> Plan:
    other = open_run(run, trust=trust)
    taken = {key: other.settings[key] for key in ("model", "normalize_observations")}
    taken["model"] = {key: value for key, value in taken["model"].items() if key != "critic_hidden"}
    for group, own in other.settings.get("groups", {}).items():
        networks = {k: x for k, x in dotted(own) if k.startswith(("model.", "normalize_obs"))}
        networks.pop("model.critic_hidden", None)
        taken |= {f"groups.{group}.{key}": value for key, value in networks.items()}
    if "dueling" in type(checked).model_fields:
        taken["dueling"] = other.model_config.dueling
    checked = resolve.check(merge(taken, checked.to_dict(given_only=True)))
    plan = _plan(checked, env, _world_of(other, checked, env.stages[0].source), trust)
    was, now = other.model_config, plan.model_config
    specs = other.env_spec.groups.items()
    continuous = any(s.continuous and was.of(g).head != now.of(g).head for g, s in specs)
    is_special = {was.head, now.head} & {"custom", "categorical_q"}
    alike = not continuous and (was.head == now.head or not is_special)
    if not alike or was.dueling > now.dueling:
        raise UsageError(
            f"{checked.algo} cannot start from this policy of {other.settings['algo']}, whose "
            "outputs mean something else. Record it with `rollick record`, and set `bc.demos`."
        )
    free = dict.fromkeys(("head", "critic", "streams", "team", "team_encoder", "clock"))
    free |= {"critic_hidden": None} | ({} if now.head == "categorical_q" else {"bins": None})
    for group in plan.env_spec.groups:
        theirs, ours = (config.of(group).to_data() | free for config in (was, now))
        _refuse_change(theirs, ours, "from that of `start_from`")
    arrays = other.learner["model"].items()
    plan.learner_inputs.policy.update({name: a for name, a in arrays if name.startswith("policy.")})
    if checked.observation_statistics == "reset":
        _reset_statistics(plan.learner_inputs.policy)
    plan.learner_inputs.stored["start_from"] = places.persistent_path(run)
    return plan


def _refuse_change(was: Mapping[str, Any], now: Mapping[str, Any], when: str) -> None:
    if changed := [name for name in was if was[name] != now[name]]:
        raise UsageError(
            f"`{changed[0]}` cannot change {when}: it was {was[changed[0]]!r}. "
            "Put it back, or train a new run."
        )
