"""Which environment each stage of training plays, and which one evaluation does.

`trained` and `evaluated` take a run's settings in plain form, and give `env`, `env_args` and
`wrappers`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rollick.config import values
from rollick.config.env_schema import EnvSettings, tracks_of
from rollick.loading.env_settings import (
    ChosenEnv,
    choose_env,
    stored_arguments,
    task_of,
    with_env,
)
from rollick.loading.environments import Env

Values = Mapping[str, Any]


def trained(settings: Values, *reached: int) -> dict[str, Any]:
    """Each track is in its stage among those `reached`, or else its first. With -1, its last."""
    stages, args = settings.get("curriculum") or [{}], settings.get("env_args") or {}
    numbers = {min(number, len(stages) - 1) for number in reached}
    for track in tracks_of(stage.get("track") for stage in stages):
        at = track[-1] if -1 in numbers else max(numbers.intersection(track), default=track[0])
        args = overlaid(args, stages[at].get("env_args") or {})
    return {"env": settings["env"], "env_args": args, "wrappers": settings.get("wrappers") or []}


def evaluated(settings: Values, stage: int | None = None) -> dict[str, Any]:
    """The last stage, with `eval`'s own over it. A given `stage` has the last word instead."""
    section, found = settings.get("eval") or {}, trained(settings, -1 if stage is None else stage)
    if section.get("env") is not None:
        found = with_env(found, values.decode(section["env"], "eval.env"))
    found["env_args"] = overlaid(found["env_args"], section.get("env_args") or {})
    if stage is not None:
        found["env_args"] = overlaid(found["env_args"], settings["curriculum"][stage]["env_args"])
    return found | (
        {"wrappers": section["wrappers"]} if section.get("wrappers") is not None else {}
    )


def overlaid(base: Any, over: Any) -> Any:
    """A dict changes only its own keys of a dict or a dataclass. Any other value replaces."""
    if type(over) is not dict or over.keys() & values.TAGS:
        return over
    if isinstance(base, dict) and not base.keys() & (values.TAGS - {"$class", "$state"}):
        return base | {key: overlaid(base.get(key), item) for key, item in over.items()}
    if over.keys() <= getattr(base, "__dataclass_fields__", {}).keys() and over:
        changed = {key: overlaid(getattr(base, key), item) for key, item in over.items()}
        return dataclasses.replace(base, **changed)
    return over


def chosen(role: Values) -> ChosenEnv:
    return choose_env(role["env"], role["env_args"], role["wrappers"])


def stored(settings: EnvSettings, env: Env, evaluation: ChosenEnv | None) -> dict[str, Any]:
    """By dotted key, the form to store of the settings that add to training's environment."""
    found: dict[str, Any] = {}
    if settings.curriculum:
        found["env_args"] = stored_arguments("env_args", settings.env_args, env)
        found["curriculum"] = []
        for stage in settings.curriculum:
            args = stored_arguments("curriculum.env_args", stage.env_args, env)
            found["curriculum"].append(stage.with_value("env_args", args))
    if evaluation is None:
        return found
    if settings.eval.env is not None:
        env = settings.eval.env
        found["eval.env"] = evaluation.stored["env"] or {values.MISSING: evaluation.source.name}
    found["eval.env_args"] = stored_arguments("eval.env_args", settings.eval.env_args, env)
    if settings.eval.wrappers is not None:
        found["eval.wrappers"] = evaluation.stored["wrappers"]
    return found


def evaluated_task(settings: Values) -> str:
    """As `task_of`, for what evaluation plays. It imports no environment."""
    section = settings["eval"]
    task = evaluated({**settings, "eval": section | {"env": None}})
    return task_of(task | ({"env": section["env"]} if isinstance(section.get("env"), str) else {}))
