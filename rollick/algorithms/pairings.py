"""Refuses an algorithm with an environment, data or settings that it cannot work with."""

import dataclasses

import numpy as np

from policies.errors import UsageError
from policies.spec import EnvSpec
from rollick.algorithms.registry import find_algorithm
from rollick.algorithms.spec import Algorithm
from rollick.config.schema import OnPolicySettings, ReplaySettings, RewardedSettings, Settings

# These say how to make, read or play an environment.
NEED_ENV = "env_args", "wrappers", "curriculum", "stop_return", "self_play", "opponents"
ROLE_SETTINGS = "image_layout", "board", "sets", "pick", "score_rows", "max_items", "critic_only"
# A constraint of one of these names would take the metric `NAME_mean` or `NAME_low` from another.
TAKEN_NAMES = "return", "length", "q", "total", "total_return", "learner_return", "group_return"


def refuse_environment(checked: Settings, algorithm: Algorithm, env_spec: EnvSpec) -> None:
    name = checked.algo
    if env_spec.is_scene:
        _refuse_for_scene(checked, env_spec)
    for spec in env_spec.groups.values():
        whose = f"those of {list(spec.agents)}"
        whose = "this environment's" if env_spec.kind == "single" else whose
        if "continuous" in algorithm.refuses and spec.continuous:
            raise UsageError(
                f"{name} needs discrete actions, and {whose} have {spec.continuous} continuous "
                f"dimensions. Use {algorithm.instead}."
            )
        if "discrete" in algorithm.refuses and spec.branches:
            raise UsageError(
                f"{name} needs continuous actions, and {whose} have a discrete part. "
                f"Use {algorithm.instead}."
            )
        if "unbounded" in algorithm.refuses and not np.isfinite(spec.limits).all():
            raise UsageError(
                f"{name} needs bounded actions, and {whose} have an infinite bound. "
                f"Give the Box finite bounds, or use {algorithm.instead}."
            )
    if "categorical_q" in (algorithm.head, algorithm.critic):
        _refuse_for_bins(checked, algorithm, env_spec)


def as_learned(checked: Settings, env_spec: EnvSpec) -> EnvSpec:
    """A team that plays opponents is valued from its own observations, and not from the global
    state, which does not say whose side it is on.
    """
    is_game = isinstance(checked, RewardedSettings) and checked.is_game
    if is_game and find_algorithm(checked.algo)[1].team != "none":
        return dataclasses.replace(env_spec, state=())
    return env_spec


def _refuse_for_scene(checked: Settings, env_spec: EnvSpec) -> None:
    assert env_spec.batched
    is_given = "envs_per_worker" in checked.model_fields_set
    if is_given and checked.envs_per_worker not in (1, env_spec.batched.copies):
        raise UsageError(
            f"`envs_per_worker` is {checked.envs_per_worker}, but a worker runs one Unity build, "
            f"whose {env_spec.batched.copies} agents or teams are its copies. Leave it out, and "
            "raise `workers` or `env_args.num_areas`."
        )
    if checked.model.clock:
        raise UsageError(
            "`model.clock` counts the steps of an environment's episode, and a Unity scene has "
            "none. Have the agents observe their time."
        )


def _refuse_for_bins(checked: Settings, algorithm: Algorithm, env_spec: EnvSpec) -> None:
    if isinstance(checked, RewardedSettings) and not checked.normalize_rewards:
        raise UsageError(f"{checked.algo} needs `normalize_rewards`, to fit returns into its bins.")
    if algorithm.critic == "none" and (
        checked.model.clock or any(part.critic_only for part in env_spec.parts)
    ):
        raise UsageError(
            f"{checked.algo} has no critic apart from its policy, and so none for `model.clock` or "
            "`model.critic_only`. Leave that out, or use dqn."
        )


def refuse_data(checked: Settings, algorithm: Algorithm, name: str) -> None:
    if algorithm.data == "offline" and not checked.data:
        raise UsageError(f"{name} learns from logs. Set `data` to their file.")
    if not checked.data:
        return
    if getattr(checked, "info", None):
        raise UsageError("Logged `data` has no `info`. Leave out one of the two settings.")
    if name == "iql":
        raise UsageError(
            "iql is independent Q-learning, for several agents. For implicit Q-learning from "
            "`data`, use offline_iql. To go on online from it, use dqn."
        )
    if algorithm.data == "rollouts" or algorithm.team != "none":
        raise UsageError(
            f"{name} learns from its own play, and takes no `data`. Use offline_iql, cql or bc, or "
            "beside an environment sac or dqn. To add cloning to it, set `bc.demos`."
        )
    if algorithm.data == "demonstrations" and checked.bc.demos:
        raise UsageError(f"For {name}, `data` and `bc.demos` both name what to clone. Set one.")


def refuse_constraints(checked: Settings, algorithm: Algorithm, env_spec: EnvSpec) -> None:
    if not checked.constraints:
        return
    follows_gradient = algorithm.data == "rollouts" and algorithm.head == "stochastic"
    if not (follows_gradient or (algorithm.data == "replay" and algorithm.critic == "twin")):
        raise UsageError(
            f"{checked.algo} cannot keep `constraints`. Use ppo, another actor-critic, or sac."
        )
    for what, is_set, why in (
        ("`data`", checked.data, "logs have no `info`"),
        ("`her`", getattr(checked, "her", False), "a new goal's costs are not known"),
        ("a Unity scene", env_spec.is_scene, "its agents have no `info`"),
    ):
        if is_set:
            raise UsageError(f"`constraints` cannot go with {what}: {why}. Leave one out.")
    for name in checked.constraints:
        if name in TAKEN_NAMES or name in checked.streams():
            raise UsageError(
                f"`constraints.{name}` has the name of a metric or a reward stream. Give that "
                "number another key in `info`."
            )
        if checked.info_shapes()[name]:
            raise UsageError(
                f"`constraints.{name}` limits one number, and `info` gives it a shape."
            )


def refuse_hindsight(settings: Settings) -> None:
    """`settings` have their defaults filled in."""
    if not (isinstance(settings, ReplaySettings) and settings.her):
        return
    for key, is_set, why in (
        ("model.memory", settings.model.memory != "none", "a stored memory knows the old goal"),
        ("curriculum", settings.curriculum, "the learner keeps one environment for its rewards"),
        ("reward_clip", settings.reward_clip, "a new goal's reward would not be clipped"),
    ):
        if is_set:
            raise UsageError(f"`her` cannot go with `{key}`: {why}. Leave one out.")


def refuse_whole_episodes(settings: Settings, env_spec: EnvSpec) -> None:
    if not (isinstance(settings, OnPolicySettings) and (together := settings.episodes_per_start)):
        return
    if env_spec.batched:
        raise UsageError(
            "A batched simulator cannot seed its copies one by one, as `episodes_per_start` needs. "
            "Give a single environment."
        )
    if settings.envs_per_worker % together:
        raise UsageError(
            f"`envs_per_worker` is {settings.envs_per_worker}. Make it a multiple of "
            f"`episodes_per_start`, which is {together}."
        )
    if settings.learners > 1:
        raise UsageError("Several `learners` would part the episodes of one start. Set it to 1.")


def refuse_without_env(checked: Settings) -> None:
    given = checked.to_dict()
    usual = type(checked).model_construct(algo=checked.algo).to_dict()
    named = [key for key in NEED_ENV if given.get(key) != usual.get(key)]
    for section, keys in ("eval", ("every_steps", "env")), ("model", ROLE_SETTINGS):
        named += [f"{section}.{key}" for key in keys if given[section][key] != usual[section][key]]
    if named:
        raise UsageError(f"`{named[0]}` needs an environment. Give ENV too, or leave it out.")
