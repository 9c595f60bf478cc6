"""Points out, before training, the settings that are accepted but will not do what was meant."""

import logging
from collections.abc import Mapping
from typing import Any

from policies.spec import EnvSpec
from rollick.algorithms.registry import find_algorithm
from rollick.config import values
from rollick.config.nested import dotted, merge
from rollick.config.schema import (
    BcSettings,
    OffPolicySettings,
    Settings,
)

log = logging.getLogger("rollick")


def name_streams(settings: Settings) -> None:
    if len(streams := settings.streams()) > 1:
        log.info(
            "The reward streams that are on: %s. `rewards.NAME: false` turns one off.",
            ", ".join(f"{name} (weight {stream.weight:g})" for name, stream in streams.items()),
        )


def warn_of_unstored(stored: Mapping[str, Any], has_env: bool = True) -> None:
    if stored["env"] is None and has_env:
        log.info("The environment has no importable name to store. Pass it again to open this run.")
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
    if isinstance(settings, OffPolicySettings | BcSettings):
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
    if left < (decisions := getattr(settings, "batch_decisions", None) or 0):
        log.warning(
            "The run has %s steps to go, and an update needs %s decisions, so it may end without "
            "one. Raise `steps`, or lower `batch_decisions`.",
            f"{left:,}",
            f"{decisions:,}",
        )
    if streams and not any(one.weight for one in streams.values()) and not settings.bc.demos:
        log.warning("Every reward stream has weight 0, so there is no reward to learn from.")


def warn_of_idle(settings: Settings, env_spec: EnvSpec, given: Mapping[str, Any]) -> None:
    """Warns of settings that have no effect. Defaults get no warning: `config.yaml` has all."""
    algorithm = find_algorithm(settings.algo)[1]
    layers = vars(algorithm.defaults).values()
    usual = [type(settings).model_construct(algo=settings.algo).to_dict(), *map(merge, layers)]
    usual.append({**settings.derived_defaults(), "bc.steps": settings.steps})
    defaults = [dict(dotted(layer)) for layer in usual]
    now, named = dict(dotted(settings.to_dict())), dict(dotted(given))
    unused = list(settings.unused(env_spec))
    if algorithm.rounds:
        unused.append(("max_lag", f"for {settings.algo}, which has rounds"))
    for keys, why in unused:
        for key in keys.split():
            if key.endswith("_args"):
                is_set = any(one.startswith(f"{key}.") for one in named)
            else:
                is_set = key in named and all(one.get(key, ...) != now[key] for one in defaults)
            if is_set:
                log.warning("`%s` does nothing %s.", key, why)
