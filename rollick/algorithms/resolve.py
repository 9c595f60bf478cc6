"""Checks the settings that a user gave, and fills in the algorithm's defaults.

Defaults follow the kind of space and nothing else.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from policies.config import NATURE_SIDE, CustomModules, ModelConfig
from policies.errors import UsageError
from policies.roles import is_grid
from policies.spec import EnvSpec
from rollick.algorithms import ALGORITHMS, groups, pairings
from rollick.algorithms.batch import fit_batch
from rollick.algorithms.registry import find_algorithm
from rollick.algorithms.spec import Algorithm
from rollick.config.env_schema import EnvSettings
from rollick.config.ml_agents.translation import Translation, separate
from rollick.config.nested import merge
from rollick.config.schema import RewardedSettings, Settings
from rollick.config.validation import BadSetting, validate
from rollick.system.process import cores

BUILT_IN_SCHEMAS = [algorithm.settings for algorithm in ALGORITHMS.values()]
MOST_DEFAULT_WORKERS = 8
FEWEST_DEFAULT_ENVS = 4
LARGEST_ROLLOUT = 2**24
# For an algorithm whose defaults do not say.
USUAL_ENVS = 16
# By default, in one epoch over the batch of a simulator with many copies.
MOST_MINIBATCHES = 16
STAGE_METRICS = (
    r"(eval_)?((.+/|total_)?return_mean|length_mean|info_.+)|eval_wins|win_rate|steps|episodes"
)


def check(given: Mapping[str, Any]) -> Settings:
    """Checks what the user gave, at once. `resolve` adds the defaults later."""
    name, algorithm = find_algorithm(given.get("algo"))
    checked = validate(algorithm.settings, {**given, "algo": name}, BUILT_IN_SCHEMAS)
    tunes_cloning = checked.bc.model_dump() != type(checked.bc)().model_dump()
    clones = algorithm.data == "demonstrations"
    if not (checked.bc.demos or (clones and checked.data)) and (clones or tunes_cloning):
        raise UsageError("Cloning needs demonstrations. Set `bc.demos` to their file.")
    pairings.refuse_data(checked, algorithm, name)
    if checked.backend == "compiled" and checked.device == "cuda":
        raise UsageError(
            "`backend` compiled is for the CPU, and `device` is cuda. Set one to auto."
        )
    for stream_name, stream in checked.streams().items():
        if stream.gamma is not None and (algorithm.data != "rollouts" or algorithm.head == "q"):
            raise UsageError(
                f"`rewards.{stream_name}.gamma` means nothing to {name}, which learns the sum of "
                "the streams under `gamma`. Leave it out, or use ppo."
            )
    if (
        checked.max_workers
        and "workers" in given
        and not 0 < checked.workers <= checked.max_workers
    ):
        raise UsageError(
            f"`workers` is {checked.workers}. With `max_workers` it must be from 1 to "
            f"{checked.max_workers}; or set `max_workers` to null."
        )
    if checked.model.pick and checked.model.encoder:
        raise UsageError(
            "`model.pick` scores the items that the built-in encoder gives. Leave out "
            "`model.encoder`, or `model.pick`."
        )
    _check_curriculum(checked)
    _check_groups(checked, algorithm)
    return checked


def check_layers(
    layers: Iterable[Mapping[str, Any]], env: Any = None
) -> tuple[Settings, Any, Translation | None]:
    """With the environment, which is `env` or else the one that the layers name.

    If they hold an ML-Agents trainer file, the settings only serve to open the build. The rest
    then comes from the Translation.
    """
    sections, given = separate(layers)
    named = given.pop("env", None)
    env = named if env is None else env
    if not sections:
        return check(given), env, None
    translation = Translation.of(sections, given, env)
    return check(translation.to_open()), translation.env, translation


def _check_groups(checked: Settings, algorithm: Algorithm) -> None:
    for what, is_set in (
        (f"{checked.algo}, which learns for a whole team", algorithm.team != "none"),
        (f"{checked.algo}, which learns from logs", algorithm.is_offline),
        ("several `learners`", checked.learners > 1),
        ("`model.clock`", checked.model.clock),
        ("`her`", getattr(checked, "her", False)),
    ):
        if is_set and checked.groups:
            raise UsageError(f"`groups` cannot go with {what}. Give all groups the same settings.")
    for group in checked.groups:
        own = groups.settings_of(checked, group, given_only=True)
        check(own.to_dict(given_only=True) | {"curriculum": []})


def _check_curriculum(checked: Settings) -> None:
    for number in (number for track in checked.tracks for number in track[:-1]):
        stage = checked.curriculum[number]
        if not stage.until:
            raise UsageError(
                f"Stage {number} of `curriculum` never ends. Give it `until`, such as "
                "{return_mean: 0.8}."
            )
        if (stage.window or stage.smoothing) and not stage.windowed:
            raise UsageError(
                f"In stage {number} of `curriculum`, `smoothing` needs `window`, and that needs "
                "one `return_mean` in `until`."
            )
        for key in stage.until:
            of_groups = [f"{group}/steps" for group, _ in groups.step_limits(checked)]
            if not (re.fullmatch(STAGE_METRICS, key) or key in of_groups):
                raise UsageError(
                    f"`curriculum` cannot wait for `{key}`. It takes return_mean, length_mean and "
                    "info_NAME, each also with eval_ before it, eval_wins, win_rate, steps and "
                    "episodes."
                )
            if key.startswith("eval_") and len(checked.tracks) > 1:
                raise UsageError(f"A `curriculum` of several tracks cannot wait for `{key}`.")
            is_game = isinstance(checked, RewardedSettings) and checked.is_game
            if key.startswith("eval_") and not (checked.eval.every_steps or is_game):
                raise UsageError(f"`curriculum` waits for `{key}`. Set `eval.every_steps` too.")


def check_to_play(given: Mapping[str, Any]) -> Settings:
    """A policy plays without its algorithm's file, so a user's own settings are left out."""
    if ":" not in str(given.get("algo")):
        return check(given)
    common = Settings.model_fields.keys() - {"bc", "groups"}
    return validate(Settings, {key: value for key, value in given.items() if key in common})


def check_for_env(given: Mapping[str, Any]) -> EnvSettings:
    """If no `algo` is given, the settings that only training reads are left out."""
    if "algo" in given:
        return check(given)
    known = {key for schema in BUILT_IN_SCHEMAS for key in schema.model_fields}
    of_training = known - EnvSettings.model_fields.keys()
    return validate(EnvSettings, {key: given[key] for key in given if key not in of_training})


def resolve(checked: Settings, env_spec: EnvSpec, *, atari: bool, is_vector: bool) -> Settings:
    """Fills in every setting that the user left out. `is_vector` says that one call can step all
    copies of the environment, so that a second worker would only add its calls to Ray.
    """
    algorithm, given = find_algorithm(checked.algo)[1], checked.to_dict(given_only=True)
    pairings.refuse_environment(checked, algorithm, env_spec)
    pairings.refuse_constraints(checked, algorithm, env_spec)
    if env_spec.batched:
        copies = env_spec.batched.copies
        given["envs_per_worker"] = (
            copies if env_spec.is_scene else _copies_of_batch(checked, copies)
        )
    defaults = _defaults(checked, algorithm, env_spec, atari)
    if is_vector and not (checked.max_workers or "envs_per_worker" in given):
        defaults["workers"] = 1
    envs = defaults.pop("envs")
    values = merge(defaults, given)
    workers = checked.max_workers or values["workers"] or 1
    if checked.learners > 1 and not values["workers"]:
        raise UsageError(
            f"`learners` is {checked.learners}, and they are Ray actors, which `workers` 0 does "
            "without. Set `learners` to 1, or `workers` to 1 or more."
        )
    envs_each = max(envs // workers, min(envs, FEWEST_DEFAULT_ENVS))
    multiple = values.get("episodes_per_start") or checked.learners
    values.setdefault("envs_per_worker", envs_each + -envs_each % multiple)
    if algorithm.data == "rollouts":
        fit_batch(values, given, algorithm, workers, usual=envs * defaults["unroll"])
        if env_spec.batched and "minibatch" not in given:
            values["minibatch"] = max(values["minibatch"], values["batch"] // MOST_MINIBATCHES)
    elif algorithm.data in ("replay", "offline"):
        _fit_burn_in(values, given, env_spec)
    if checked.bc.demos and checked.streams():
        values["bc"] = {**values["bc"], "steps": values["bc"].get("steps") or checked.steps}
    if values["envs_per_worker"] * values["unroll"] > LARGEST_ROLLOUT:
        raise UsageError(
            f"`envs_per_worker` x `unroll` is over {LARGEST_ROLLOUT:,} rows. Lower one of them."
        )
    try:
        settings = validate(algorithm.settings, values, BUILT_IN_SCHEMAS)
    except BadSetting as error:  # the user's own were checked before
        raise UsageError(f"In the defaults of {checked.algo}: {error}") from None
    pairings.refuse_hindsight(settings)
    pairings.refuse_whole_episodes(settings, env_spec)
    if unknown := [group for group in settings.groups if group not in env_spec.groups]:
        known = "; ".join(f"{g} of {list(spec.agents)}" for g, spec in env_spec.groups.items())
        raise UsageError(f"There is no group `groups.{unknown[0]}`. The groups are: {known}.")
    for group in groups.guests(settings):  # which get the defaults of their own algorithm
        alone = dataclasses.replace(env_spec, groups={group: env_spec.groups[group]})
        guest = groups.settings_of(checked, group, given_only=True)
        guest = resolve(guest, alone, atari=atari, is_vector=is_vector)
        settings = groups.with_guest(settings, group, guest)
    for own in [settings, *(groups.settings_of(settings, group) for group in settings.groups)]:
        _refuse_aimless_schedule(own, algorithm)
    return settings


def _refuse_aimless_schedule(settings: Settings, algorithm: Algorithm) -> None:
    if settings.lr_schedule == "adaptive" and not getattr(settings, "target_kl", None):
        fix = (
            "Set it, to 0.01 for example"
            if algorithm.data == "rollouts"
            else "Only ppo and its relatives have one"
        )
        raise UsageError(f"`lr_schedule` adaptive follows `target_kl`. {fix}.")


def first_copies(checked: Settings) -> int:
    """The `num_envs` to make a simulator with, before its spaces are known."""
    if "envs_per_worker" in checked.model_fields_set:
        return checked.envs_per_worker
    envs = find_algorithm(checked.algo)[1].defaults.always.get("envs", USUAL_ENVS)
    each = max(int(envs) // checked.all_workers, FEWEST_DEFAULT_ENVS)
    return each + -each % checked.learners


def _copies_of_batch(checked: Settings, copies: int) -> int:
    if "envs_per_worker" in checked.model_fields_set and checked.envs_per_worker != copies:
        raise UsageError(
            f"`envs_per_worker` is {checked.envs_per_worker}, and the simulator has {copies} "
            f"copies. Set it to {copies}, or make as many as a parameter `num_envs` says."
        )
    return copies


def _defaults(
    checked: Settings, algorithm: Algorithm, env_spec: EnvSpec, atari: bool
) -> dict[str, Any]:
    layers, specs = algorithm.defaults, env_spec.groups.values()
    parts = [part for spec in specs for part in spec.parts]
    sides = [min(part.stored_shape[1:]) for part in parts if part.kind == "image"]
    model = merge(layers.always, checked.to_dict(given_only=True)).get("model", {})
    has_memory = model.get("memory", "none") != "none"
    # Otherwise a rollout's shape is not free: it sets the sequences, or the copies are given.
    is_plain = env_spec.kind == "single" and not (has_memory or env_spec.batched)
    return merge(
        {"workers": min(max(cores() - 1, min(cores(), 2)), MOST_DEFAULT_WORKERS)},
        {"envs": USUAL_ENVS, "unroll": checked.unroll, "minibatch": checked.minibatch},
        layers.always,
        layers.gpu if checked.device == "cuda" else {},
        layers.categories if all(part.kind == "category" for part in parts) else {},
        layers.continuous if any(spec.continuous for spec in specs) else {},
        layers.sets if any(part.kind == "set" for spec in specs for part in spec.seen) else {},
        layers.tables if is_plain and any(part.has_scored_rows for part in parts) else {},
        layers.boards if env_spec.kind == "turns" and any(p.board for p in parts) else {},
        layers.grids if any(map(is_grid, parts)) else {},
        layers.memory if has_memory else {},
        layers.pixels if max(sides, default=0) >= NATURE_SIDE else {},
        {"reward_clip": 1.0} if atari and checked.streams() else {},
        {"workers": 1} if env_spec.batched else {},
        {"workers": checked.max_workers} if checked.max_workers else {},
        checked.derived_defaults(),
    )


def _fit_burn_in(values: dict[str, Any], given: Mapping[str, Any], env_spec: EnvSpec) -> None:
    has_gaps = env_spec.kind == "turns" or (env_spec.batched and env_spec.batched.restarts)
    model = values.get("model", {})
    if model.get("memory", "none") != "none" and not has_gaps:
        if model["memory"] == "attention" and values.get("data") and "burn_in" not in given:
            # Logged sequences begin blank, and must fill the window as far as acting does.
            values["burn_in"] = model.get("memory_window", ModelConfig.memory_window)
        return
    if given.get("burn_in"):
        raise UsageError(
            "`burn_in` needs `model.memory`, and a game that is not turn-based, nor batched with "
            "same-step resets. Set it to 0."
        )
    values["burn_in"] = 0


def model_config(settings: Settings, algorithm: Algorithm, custom: CustomModules) -> ModelConfig:
    common, differences = _model_config(settings, algorithm, custom), {}
    for group in settings.groups:
        given = groups.settings_of(settings, group)
        own = _model_config(given, find_algorithm(given.algo)[1], custom).to_data()
        if other := {name: x for name, x in own.items() if x != getattr(common, name)}:
            differences[group] = other
    return dataclasses.replace(common, groups=differences)


def _model_config(settings: Settings, algorithm: Algorithm, custom: CustomModules) -> ModelConfig:
    model, head, critic = settings.model, algorithm.head, algorithm.critic
    return ModelConfig(
        head=head if isinstance(head, str) else "custom",
        critic=critic if isinstance(critic, str) else "custom",
        hidden=model.hidden,
        activation=model.activation,
        memory="custom" if custom.memory else model.memory,
        memory_size=model.memory_size,
        memory_window=model.memory_window,
        normalize_observations=settings.normalize_observations,
        streams=(*settings.streams(), *settings.limits()),
        dueling=getattr(settings, "dueling", False),
        team=algorithm.team,
        clock=model.clock,
        critic_hidden=model.critic_hidden,
        layer_norm=model.layer_norm,
        weight_noise=getattr(settings, "weight_noise", 0.0),
        bins=getattr(settings, "bins", ModelConfig.bins),
        team_encoder=bool(custom.encoder) and algorithm.team in ("critic", "mixer"),
        custom=with_classes_of(algorithm, custom),
    )


def with_classes_of(algorithm: Algorithm, custom: CustomModules) -> CustomModules:
    head, critic = algorithm.head, algorithm.critic
    return custom._replace(
        head=None if isinstance(head, str) else head,
        critic=None if isinstance(critic, str) else critic,
    )
