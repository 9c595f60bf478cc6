"""The algorithms' names, and their defaults, which follow the kind of space and nothing else."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from policies.config import NATURE_SIDE, CustomModules, Family, ModelConfig, Team
from policies.errors import UsageError, nearest
from policies.spec import EnvSpec
from rollick.config.schema import ActorCriticSettings, QSettings, ReplaySettings, Settings
from rollick.config.validation import BadSetting, merge, validate
from rollick.training.builder import cores

MOST_DEFAULT_WORKERS = 8
FEWEST_DEFAULT_ENVS = 4
LARGEST_ROLLOUT = 2**24


@dataclass(frozen=True)
class Preset:
    """`rounds` keeps the order of rollouts fixed; otherwise they are learned as they arrive.

    The dicts are layers of defaults: always, with only categories to observe, with a continuous
    action, with memory, and with large images. `envs` in them counts over all workers.
    """

    family: Family
    always: Mapping[str, Any]
    categories: Mapping[str, Any] = field(default_factory=dict)
    continuous: Mapping[str, Any] = field(default_factory=dict)
    memory: Mapping[str, Any] = field(default_factory=dict)
    pixels: Mapping[str, Any] = field(default_factory=dict)
    rounds: bool = False
    targets: Literal["gae", "vtrace"] = "gae"
    team: Team = "none"


# The Nature CNN's last layer serves as the hidden one.
_PIXELS = {"model.hidden": (), "envs": 16, "unroll": 32, "minibatch": 256, "lr": 5e-4}
_PPO = Preset(
    "actor_critic",
    always={"envs": 64, "unroll": 32, "epochs": 6, "minibatch": 256, "lr": 2e-3},
    # Little carries over from one category to the next, so each must be explored for itself.
    categories={"entropy_weight": 0.03},
    continuous={"envs": 32, "unroll": 64, "epochs": 10, "lr": 1e-3, "entropy_weight": 0.0},
    memory={"epochs": 4, "minibatch": 512},
    pixels=_PIXELS | {"epochs": 3, "clip": 0.1},
    rounds=True,
)
# Agents that see only part of the world, and have no memory, go round in circles when greedy.
# Their shared advantage is noisy, and at PPO's batch, rate and horizon that noise sets a ceiling.
_TEAM = {"model.memory": "gru", "envs": 128, "lr": 1e-3, "gamma": 0.97, "center_values": True}
_ONE_STEP = {"envs": 32, "unroll": 16, "clip": None, "minibatch": 2**24, "lr": 2e-3}
# Standardised advantages magnify noise once a task is solved, and under lag the policy then
# collapses.
_ONE_STEP |= {"normalize_advantages": False}
_ONE_STEP_PIXELS = _PIXELS | {"minibatch": _ONE_STEP["minibatch"]}
_REPLAY = {"model.activation": "relu", "max_grad_norm": 10.0, "lr_final": 0.1}
_REPLAY_PIXELS = {"replay_size": 100_000, "minibatch": 64, "updates_per_step": 1 / 16, "lr": 2e-4}
_REPLAY_PIXELS |= {"unroll": 32}  # each block of the replay repeats a stack's older frames
_SEQUENCES = {"unroll": 16, "burn_in": 4, "minibatch": 512, "updates_per_step": 1 / 64}
_DQN = Preset(
    "q_learning",
    always=_REPLAY | {"envs": 16, "unroll": 16, "minibatch": 128, "model.hidden": (128, 128)},
    memory=_SEQUENCES | {"envs": 32, "model.hidden": (64,), "target_every": 50},
    pixels=_REPLAY_PIXELS | {"model.hidden": (), "target_every": 500, "warmup": 10_000},
)
_APEX = replace(_DQN, always={**_DQN.always, "prioritized": True, "exploration": "ladder"})
_IQL = replace(
    _DQN,
    always={**_DQN.always, "model.memory": "gru", "replay_size": 250_000},
    memory={**_DQN.memory, "burn_in": 0, "minibatch": 256, "updates_per_step": 1 / 32},
)

PRESETS = {
    "ppo": _PPO,
    "appo": Preset(
        "actor_critic",
        always={"envs": 64, "unroll": 32, "epochs": 2, "minibatch": 256, "lr": 2e-3},
        continuous={"epochs": 4, "lr": 1e-3, "entropy_weight": 0.0},
        memory={"minibatch": 512},
        pixels=_PIXELS | {"epochs": 1, "clip": 0.1},
        targets="vtrace",
    ),
    "impala": Preset("actor_critic", always=_ONE_STEP, pixels=_ONE_STEP_PIXELS, targets="vtrace"),
    "a3c": Preset("actor_critic", always=_ONE_STEP | {"lam": 1.0}, pixels=_ONE_STEP_PIXELS),
    "dqn": _DQN,
    "apex": _APEX,
    "r2d2": replace(_APEX, always={**_APEX.always, "model.memory": "gru"}),
    "sac": Preset(
        "sac",
        always=_REPLAY
        | {"envs": 8, "unroll": 16, "workers": 1, "model.hidden": (128, 128), "tau": 0.02}
        | {"replay_size": 1_000_000, "max_grad_norm": 100.0},
        continuous={"envs": 4, "unroll": 8, "model.hidden": (256, 256), "updates_per_step": 0.5}
        | {"tau": 0.01, "n_step": 1},
        memory=_SEQUENCES
        | {"envs": 8, "model.hidden": (128,), "minibatch": 256}
        | {"updates_per_step": 1 / 16, "n_step": 3},
        pixels=_REPLAY_PIXELS | {"model.hidden": (256,), "n_step": 3},
    ),
    "iql": _IQL,
    "vdn": replace(_IQL, team="sum"),
    "qmix": replace(_IQL, team="mixer"),
    "mappo": replace(
        _PPO,
        always={**_PPO.always, **_TEAM},
        memory={"epochs": 4, "minibatch": 1024},
        team="critic",
    ),
    "bc": Preset(
        "cloning",
        always={"steps": 40_000, "envs": 4, "unroll": 32, "workers": 1, "lr": 2e-3}
        | {"model.hidden": (128, 128), "model.activation": "relu", "max_grad_norm": 10.0},
        memory={"model.hidden": (64,)},
        pixels={"model.hidden": (), "minibatch": 64, "lr": 3e-4},
    ),
}


# Algorithms that people ask for by another name, or that a preset comes close to.
INSTEAD = {
    "a2c": "Use a3c, or for its synchronous form ppo with epochs=1 and clip=null",
    "ddqn": "Use dqn, which is double by default",
    "ippo": "Use ppo, which takes several agents",
    "gail": "Use ppo or sac, and set `rewards.gail.demos`",
    **dict.fromkeys(("ddpg", "td3", "maddpg", "tqc"), "For continuous actions, use sac"),
    **dict.fromkeys(("rainbow", "c51", "qrdqn"), "Use dqn, with prioritized=true"),
    **dict.fromkeys(("trpo", "reinforce", "vpg", "pg"), "For a policy gradient, use ppo"),
    **dict.fromkeys(("recurrentppo", "ppo_lstm"), "Use ppo, with model.memory=lstm"),
    "maskableppo": "Use ppo, which finds action masks by itself",
}


def check(given: Mapping[str, Any]) -> Settings:
    """Checks what the user gave, at once. `resolve` adds the defaults later."""
    algo = str(given.get("algo") or "").strip().lower()
    if algo not in PRESETS:
        advice = INSTEAD.get(algo) or f"The nearest is {nearest(algo, PRESETS)!r}"
        said = f"There is no algorithm {algo!r}. {advice}" if algo else "No `algo` is given"
        raise BadSetting(f"{said}. All are: {', '.join(PRESETS)}.", "algo")
    checked = validate(PRESETS[algo].family, {**given, "algo": algo})
    if not checked.bc.demos and (algo == "bc" or _tunes_cloning(checked)):
        raise UsageError("Cloning needs demonstrations. Set `bc.demos` to their file.")
    for name, stream in checked.streams().items():
        if stream.gamma is not None and not isinstance(checked, ActorCriticSettings):
            raise UsageError(
                f"`rewards.{name}.gamma` means nothing to {algo}, which learns the sum of the "
                "streams under `gamma`. Leave it out, or use ppo."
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
    return checked


def check_env_settings(given: Mapping[str, Any]) -> None:
    check({"algo": "ppo"} | {key: given[key] for key in ("env_args", "wrappers") if key in given})


def _tunes_cloning(checked: Settings) -> bool:
    return checked.bc.model_dump() != type(checked.bc)().model_dump()


def resolve(checked: Settings, env_spec: EnvSpec, atari: bool = False) -> Settings:
    """Fills in every setting that the user left out."""
    preset, given = PRESETS[checked.algo], checked.to_dict(given_only=True)
    _refuse_pairing(checked.algo, env_spec)
    memory = merge(preset.always, given).get("model", {}).get("memory", "none")
    specs = env_spec.groups.values()
    parts = [part for spec in specs for part in spec.parts]
    images = [part for part in parts if part.kind == "image"]
    defaults = merge(
        {"workers": min(max(cores() - 1, min(cores(), 2)), MOST_DEFAULT_WORKERS)},
        preset.always,
        preset.categories if all(part.kind == "category" for part in parts) else {},
        preset.continuous if any(spec.continuous for spec in specs) else {},
        preset.memory if memory != "none" else {},
        preset.pixels if any(min(p.stored_shape[1:]) >= NATURE_SIDE for p in images) else {},
        {"reward_clip": 1.0} if atari and checked.streams() else {},
        {"workers": checked.max_workers} if checked.max_workers else {},
    )
    if getattr(checked, "self_play", False):
        _refuse_self_play(checked.algo, env_spec)
        defaults["self_play_every_steps"] = max(checked.steps // 40, 1)
        defaults["eval"] = {"every_steps": max(checked.steps // 20, 1), "episodes": 500}
    envs = defaults.pop("envs")
    values = merge(defaults, given)
    workers = checked.max_workers or values["workers"] or 1
    values.setdefault("envs_per_worker", max(envs // workers, min(envs, FEWEST_DEFAULT_ENVS)))
    if isinstance(checked, ActorCriticSettings):
        _fit_batch(values, given, workers, envs * defaults["unroll"])
    elif isinstance(checked, ReplaySettings):
        _fit_replay(values, given, checked, env_spec.kind == "turns" or memory == "none")
    if checked.bc.demos and checked.streams():
        values["bc"] = {**values["bc"], "steps": values["bc"].get("steps") or checked.steps}
    if values["envs_per_worker"] * values["unroll"] > LARGEST_ROLLOUT:
        raise UsageError(
            f"`envs_per_worker` x `unroll` is over {LARGEST_ROLLOUT:,} rows. Lower one of them."
        )
    return validate(preset.family, values)


def _fit_batch(values: dict[str, Any], given: Mapping[str, Any], workers: int, usual: int) -> None:
    """Makes `batch` a whole number of rollouts, by moving only what the user did not set."""
    algo = values["algo"]
    if batch := given.get("batch"):
        rollouts = 1 if algo == "a3c" else math.gcd(batch, workers)
        if "unroll" not in given and "envs_per_worker" not in given:
            values["unroll"] = _largest_divisor(batch // rollouts, values["unroll"])
        for free, other in ("envs_per_worker", "unroll"), ("unroll", "envs_per_worker"):
            if free not in given and batch % values[other] == 0:
                columns = batch // values[other]
                values[free] = columns // math.gcd(columns, rollouts)
                break
    rollout = values["envs_per_worker"] * values["unroll"]
    if algo == "a3c":
        fitting = rollout
    elif batch:
        fitting = rollout * max(round(batch / rollout), 1)
    elif PRESETS[algo].rounds:
        fitting = rollout * workers
    else:
        fitting = rollout * min(max(round(usual / rollout), 1), workers)
    if values.setdefault("batch", fitting) != fitting:
        raise UsageError(
            f"`batch` is {batch}, but it must be {'one' if algo == 'a3c' else 'a whole number of'} "
            f"rollouts of `envs_per_worker` x `unroll` = {rollout} rows. "
            f"The nearest is {fitting}."
        )
    if given.get("minibatch", 0) > fitting:
        raise UsageError(f"`minibatch` is larger than `batch`. The most it can be is {fitting}.")
    values["minibatch"] = min(values["minibatch"], fitting)


def _fit_replay(
    values: dict[str, Any], given: Mapping[str, Any], checked: Settings, no_burn_in: bool
) -> None:
    if no_burn_in and given.get("burn_in"):
        raise UsageError(
            "`burn_in` needs `model.memory`, and a game that is not turn-based. Set it to 0."
        )
    if no_burn_in:
        values["burn_in"] = 0
    if isinstance(checked, QSettings):
        values.setdefault("epsilon_steps", max(checked.steps // 10, 1))


def _refuse_pairing(algo: str, env_spec: EnvSpec) -> None:
    preset = PRESETS[algo]
    if preset.team != "none" and env_spec.kind == "turns":
        instead = "ppo" if preset.family == "actor_critic" else "iql"
        raise UsageError(
            f"{algo} needs agents that act together, and this game is turn-based. "
            f"Use {instead}, or the game's parallel form if it has one."
        )
    for spec in env_spec.groups.values():
        whose = (
            "this environment's" if env_spec.kind == "single" else f"those of {list(spec.agents)}"
        )
        if preset.family == "q_learning" and spec.continuous:
            instead = "sac or ppo" if preset.team == "none" else "mappo or sac"
            raise UsageError(
                f"{algo} needs discrete actions, and {whose} have {spec.continuous} continuous "
                f"dimensions. Use {instead}."
            )
        if preset.family == "sac" and not np.isfinite(spec.limits).all():
            raise UsageError(
                f"sac needs bounded actions, and {whose} have an infinite bound. "
                "Give the Box finite bounds, or use ppo."
            )


def _refuse_self_play(algo: str, env_spec: EnvSpec) -> None:
    if len(env_spec.agents) != 2:
        raise UsageError(
            f"`self_play` needs a game of two agents, and this has {len(env_spec.agents)}. "
            "Set it to false."
        )
    if PRESETS[algo].team != "none":
        raise UsageError(f"{algo} makes one team of all agents. For `self_play`, use ppo or dqn.")


def _largest_divisor(number: int, at_most: int) -> int:
    return max(divisor for divisor in range(1, at_most + 1) if number % divisor == 0)


def model_config(settings: Settings, own: CustomModules) -> ModelConfig:
    preset, model = PRESETS[settings.algo], settings.model
    return ModelConfig(
        family=preset.family,
        hidden=model.hidden,
        activation=model.activation,
        memory=model.memory,
        memory_size=model.memory_size,
        normalize_observations=settings.normalize_observations,
        streams=tuple(settings.streams()),
        dueling=getattr(settings, "dueling", False),
        team=preset.team,
        clock=model.clock,
        own=own,
    )
