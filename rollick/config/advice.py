"""Points out, before training, the settings that are accepted but will not do what was meant."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from policies.spec import EnvSpec
from rollick.config import values
from rollick.config.files import dotted
from rollick.config.resolve import PRESETS
from rollick.config.schema import (
    ActorCriticSettings,
    BcSettings,
    QSettings,
    ReplaySettings,
    RewardedSettings,
    SacSettings,
    Settings,
)
from rollick.config.validation import merge

log = logging.getLogger("rollick")


def name_streams(settings: Settings) -> None:
    if len(streams := settings.streams()) > 1:
        log.info(
            "The reward streams that are on: %s. `rewards.NAME: false` turns one off.",
            ", ".join(f"{name} (weight {stream.weight:g})" for name, stream in streams.items()),
        )


def warn_of_unstored(stored: Mapping[str, Any]) -> None:
    if stored["env"] is None:
        log.info("The environment has no name to store. Pass it again to open this run.")
    for name, stream in stored.get("rewards", {}).items():
        if stream.get("signal", "") is None:
            log.warning("`rewards.%s.signal` has no name to store. Give it again to resume.", name)
    for key, tag, content in values.tags_in(stored):
        if tag == values.MISSING:
            log.warning(
                "`%s` (%s) cannot be stored, so it must be given again when the run is opened.",
                key,
                content,
            )
        elif tag in values.NAMING_TAGS and content.startswith("__main__:"):
            log.warning(
                "`%s` needs %s from the running script, so only this script can open the run "
                "without giving it again. Move that to a file of its own.",
                key,
                content.removeprefix("__main__:"),
            )


def warn_of_no_update(settings: Settings, done: int, replay_saved: bool) -> None:
    left, streams = settings.steps - done, settings.streams()
    if isinstance(settings, ReplaySettings | BcSettings):
        warmup = getattr(settings, "warmup", 0)
        warmup = max(warmup - done, 0) if replay_saved else warmup
        if left <= warmup:
            log.warning(
                "The run has %s steps to go, and %s are `warmup`, so it may end without an update. "
                "Raise `steps`, or lower `warmup`.",
                f"{left:,}",
                f"{warmup:,}",
            )
        elif (left - warmup) * settings.updates_per_step < 1:
            log.warning(
                "At %g `updates_per_step`, %s steps of learning make no update. Raise that, or "
                "`steps`.",
                settings.updates_per_step,
                f"{left - warmup:,}",
            )
    if streams and not any(one.weight for one in streams.values()) and not settings.bc.demos:
        log.warning("Every reward stream has weight 0, so there is no reward to learn from.")


def warn_of_idle(settings: Settings, env_spec: EnvSpec, given: Mapping[str, Any]) -> None:
    """A value that is a default is passed over, since a run's `config.yaml` lists them all."""
    preset = PRESETS[settings.algo]
    layers = preset.always, preset.categories, preset.continuous, preset.memory, preset.pixels
    usual = [type(settings).model_validate({"algo": settings.algo}).to_dict(), *map(merge, layers)]
    usual.append({"epsilon_steps": max(settings.steps // 10, 1), "bc.steps": settings.steps})
    defaults = [dict(dotted(layer)) for layer in usual]
    now, named = dict(dotted(settings.to_dict())), dict(dotted(given))
    for keys, why in _idle(settings, env_spec):
        for key in keys.split():
            if key.endswith("_args"):
                is_set = any(one.startswith(f"{key}.") for one in named)
            else:
                is_set = key in named and all(one.get(key, ...) != now[key] for one in defaults)
            if is_set:
                log.warning("`%s` does nothing %s.", key, why)


def _idle(settings: Settings, env_spec: EnvSpec) -> Iterator[tuple[str, str]]:
    """The keys that nothing reads under these settings, and why."""
    model, specs = settings.model, env_spec.groups.values()
    cases = [
        (model.memory == "none", "model.memory_size bc.sequence", "without `model.memory`"),
        (not model.encoder, "model.encoder_args", "without `model.encoder`"),
        (not model.network, "model.network_args", "without `model.network`"),
        (bool(model.network), "model.hidden", "with `model.network`"),
        (env_spec.kind == "single", "model.share", "with one agent"),
        (not settings.workers, "address wait_timeout_s", "with `workers` 0, which uses no Ray"),
        (not settings.eval.every_steps, "eval.episodes", "without `eval.every_steps`"),
        (settings.device == "cpu", "graphs replay_on_device", "with `device` cpu"),
        (
            not settings.normalize_observations,
            "observation_statistics",
            "without `normalize_observations`",
        ),
        (isinstance(settings, BcSettings), "model.clock", "for bc, which has no critic"),
    ]
    if isinstance(settings, RewardedSettings):
        pool = "self_play_pool self_play_every_steps"
        cases.append((not settings.self_play, pool, "without `self_play`"))
    if isinstance(settings, ActorCriticSettings):
        cases += [
            (PRESETS[settings.algo].rounds, "max_lag", f"for {settings.algo}, which has rounds"),
            (settings.clip is None, "clip_final", "without `clip`"),
            (not settings.entropy_weight, "entropy_final", "with `entropy_weight` 0"),
            (not any(s.continuous for s in specs), "std_start", "without continuous actions"),
        ]
    if isinstance(settings, ReplaySettings):
        priorities = "priority_exponent priority_correction"
        cases.append((not settings.prioritized, priorities, "without `prioritized`"))
    if isinstance(settings, QSettings):
        how, epsilons = settings.exploration, "epsilon_start epsilon_end epsilon_steps"
        cases += [
            (how != "epsilon", epsilons, f"with `exploration` {how}"),
            (how != "softmax", "temperature", f"with `exploration` {how}"),
        ]
    if isinstance(settings, SacSettings):
        cases.append(
            (not any(s.branches for s in specs), "entropy_share", "without discrete actions")
        )
    yield from ((keys, why) for holds, keys, why in cases if holds)
