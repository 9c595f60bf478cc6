"""Merges layers of settings, checks them, and says what is wrong in the user's terms."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from policies.errors import UsageError, nearest
from rollick.reward_settings import RewardSettings
from rollick.setting_types import Section
from rollick.settings import FAMILIES, Settings


class BadSetting(UsageError):
    """`key` is the setting at fault, by which its line in a file is found."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


def section_in(annotation: Any) -> type[Section] | None:
    for option in get_args(annotation) or (annotation,):
        if isinstance(option, type) and issubclass(option, Section):
            return option
    return None


def keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if inner := section_in(field.annotation):
            yield from keys(inner, f"{prefix}{name}.")
        else:
            yield prefix + name


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, key by key. `a.b` is the key `b` in the section `a`."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            head, dot, rest = str(key).partition(".")
            value = {rest: value} if dot else value
            if isinstance(value, Mapping):
                known = merged[head] if isinstance(merged.get(head), Mapping) else {}
                # What is inside an argument is the business of whatever takes it.
                value = known | dict(value) if head.endswith("args") else merge(known, value)
            merged[head] = value
    return merged


def validate(family: str, values: Mapping[str, Any]) -> Settings:
    try:
        return FAMILIES[family].model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    key = ".".join(str(part) for part in error["loc"] if not isinstance(part, int))
    value = error["input"]
    while error["type"] == "extra_forbidden" and isinstance(value, Mapping) and value:
        inner, value = next(iter(value.items()))
        key += f".{inner}"
    raise BadSetting(_explained(error, key, family, values["algo"]), key)


def _explained(error: Mapping[str, Any], key: str, family: str, algo: str) -> str:
    if error["type"] == "missing" and key.endswith(".signal"):
        stream = key.split(".")[1]
        return (
            f"There is no reward stream `{stream}`. The nearest is "
            f"`rewards.{nearest(stream, RewardSettings.model_fields)}`. For one of your own, name "
            f"its class in `{key}`."
        )
    if error["type"] == "missing":
        return f"The setting `{key}` is missing. Give it too."
    if error["type"] == "extra_forbidden":
        return _unknown(key, family, algo)
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if error["type"] == "literal_error":
        choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        problem += f". The nearest is {nearest(str(error['input']), choices)!r}"
    elif error["type"] == "tuple_type":
        problem = "it should be a list, such as [64,64]"
    elif error["type"] == "list_type":
        problem = "it should be a list, in [brackets]"
    elif error["type"] in ("model_type", "dict_type"):
        problem = f"it is a section; set its keys as {key}.NAME"
    return f"The setting `{key}` cannot be {error['input']!r:.80}: {problem}."


# What other libraries call our settings.
SYNONYMS = {
    "learning_rate": "lr",
    "n_steps": "unroll",
    "n_epochs": "epochs",
    "num_workers": "workers",
    "n_envs": "envs_per_worker",
    "total_timesteps": "steps",
    "gae_lambda": "lam",
    "ent_coef": "entropy_weight",
    "vf_coef": "value_weight",
    "learning_starts": "warmup",
    "buffer_size": "replay_size",
}


def _unknown(key: str, family: str, algo: str) -> str:
    own = list(keys(FAMILIES[family]))
    names = {name.rpartition(".")[2]: name for name in own} | {name: name for name in own}
    names |= {theirs: ours for theirs, ours in SYNONYMS.items() if ours in own}
    close = names[nearest(key, names)]
    if any(key in keys(other) for other in FAMILIES.values()):
        return f"The setting `{key}` means nothing to {algo}. The nearest that does is `{close}`."
    if difflib.get_close_matches(key.lower(), names):
        return f"There is no setting `{key}`. Did you mean `{close}`?"
    return f"There is no setting `{key}`. The nearest is `{close}`; docs/settings.md lists all."
