"""Checks settings against a schema, and says what is wrong in the user's terms."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from policies.errors import UsageError, nearest
from rollick.config import credentials
from rollick.config.reward_schema import RewardSettings
from rollick.config.types import Section

S = TypeVar("S", bound=Section)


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


def given_settings(settings: Mapping[str, Any] | None, **options: Any) -> dict[str, Any]:
    """A call's `settings`, then those of its `options` that are not None. Keys stay as written."""
    if not isinstance(settings, Mapping | None):
        raise UsageError("`settings` must be a dict, such as {'lr': 3e-4}.")
    return {**(settings or {}), **{key: x for key, x in options.items() if x is not None}}


def validate(schema: type[S], values: Mapping[str, Any], others: Iterable[type[Section]] = ()) -> S:
    """`others` are the schemas of other algorithms, whose keys are not taken for typing errors."""
    credentials.refuse_literals({"out": values.get("out")})  # which is used before any plan is made
    try:
        return schema.model_validate(values)
    except ValidationError as invalid:
        # A setting that is a word or a mapping gets an error for each. Keep the relevant one.
        errors = [one for one in invalid.errors() if not _is_mapping_for_word(one)]
        error = (errors or invalid.errors())[0]
    key = ".".join(part for part in error["loc"] if isinstance(part, str) and "[" not in part)
    value = error["input"]
    while error["type"] == "extra_forbidden" and isinstance(value, Mapping) and value:
        inner, value = next(iter(value.items()))
        key += f".{inner}"
    if error["type"] == "extra_forbidden" and not _has_variable(error, key):
        message = _unknown(key, schema, values.get("algo"), others)
    else:
        message = explained(error, key)
    raise BadSetting(credentials.hidden(message), key)


def _has_variable(error: Mapping[str, Any], key: str) -> bool:
    given = error["input"]
    return key.endswith("$env") or (isinstance(given, Mapping) and "$env" in given)


def _is_mapping_for_word(error: Mapping[str, Any]) -> bool:
    return bool(error["type"] == "literal_error" and isinstance(error["input"], Mapping))


# What people write for a choice, where the nearest spelling would mislead.
MEANT = {
    "device": {
        r"gpu": "For a GPU, write 'cuda'",
        r"(cuda|gpu)?:?\d+": "Write 'cuda', and choose the card with CUDA_VISIBLE_DEVICES",
        r"mps|metal|tpu|xpu": "Only NVIDIA GPUs are used, so write 'cpu'",
    },
    "model.memory": {
        r"false|off|no|0|mlp|": "For no memory, write 'none'",
        r"true|on|yes|1|rnn": "For memory, write 'gru', 'lstm' or 'attention'",
        r"transformer|g?trxl": "For a transformer, write 'attention'",
    },
    "precision": {
        r"(fp|float)?16|half|mixed|bfloat16": "The 16-bit format is 'bf16'",
        r"(fp|float|tf)?(32|64)|full|float|double": "The widest format is 'fp32'",
    },
    "vectorize": {r"false|off|no|none": "For none, write 'loop'", r"true|on|yes": "Write 'native'"},
    "model.image_layout": {
        r"n?hwc|last": "Write 'channels_last'",
        r"n?chw|first": "Write 'channels_first'",
    },
    "lr_schedule": {r"false|off|no|none|fixed|flat": "For no schedule, write 'constant'"},
    "exploration": {r"boltzmann?": "Write 'softmax'", r".*greedy": "Write 'epsilon'"},
}

# Where other libraries take a function as the setting's value.
FOR_A_FUNCTION = {
    "callback": "pass a function as train(callback=...), or name it as path/to/file.py:name",
    "lr": "give a number, and choose its schedule with `lr_schedule`",
    "clip": "give a number, and set `clip_final` to lower it during training",
}


def _advice(key: str, given: str, choices: list[str]) -> str:
    for pattern, advice in MEANT.get(key, {}).items():
        if re.fullmatch(pattern, given.lower()):
            return f". {advice}"
    close = difflib.get_close_matches(given.lower(), choices, n=1)
    return f". The nearest is {close[0]!r}" if close else ""


def explained(error: Mapping[str, Any], key: str) -> str:
    """One of pydantic's errors about the setting `key`, in the user's terms."""
    if error["type"] == "missing" and key.endswith(".signal"):
        stream = key.split(".")[1]
        return (
            f"There is no reward stream `{stream}`. The nearest is "
            f"`rewards.{nearest(stream, RewardSettings.model_fields)}`. For one of your own, name "
            f"its class in `{key}`."
        )
    if error["type"] == "missing":
        return f"The setting `{key}` is missing. Give it too."
    if _has_variable(error, key):
        return f"`{key}`: only arguments, as in `env_args`, take `$env`. Write this value out."
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if error["type"] == "literal_error":
        choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        problem += _advice(key, str(error["input"]), choices)
    elif callable(error["input"]) and key in FOR_A_FUNCTION:
        problem = FOR_A_FUNCTION[key]
    elif error["type"] == "tuple_type":
        problem = "it should be a list, such as [64,64]"
    elif error["type"] == "list_type":
        problem = "it should be a list, in [brackets]"
    elif error["type"] in ("model_type", "dict_type"):
        problem = f"it is a section; set its keys as {key}.NAME"
        if key.startswith("rewards.") and key.count(".") == 1:
            problem = f"set its weight as {key}.weight, or turn it off with false"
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
    "batch_size": "minibatch",
    "clip_range": "clip",
    "clip_range_vf": "value_clip",
    "normalize_advantage": "normalize_advantages",
    "log_std_init": "std_start",
    "net_arch": "model.hidden",
    "policy_kwargs.net_arch": "model.hidden",
    "policy_kwargs.activation_fn": "model.activation",
    "gradient_steps": "updates_per_step",
    "train_freq": "updates_per_step",
    "target_update_interval": "target_every",
    "exploration_initial_eps": "epsilon_start",
    "exploration_final_eps": "epsilon_end",
    "exploration_fraction": "epsilon_steps",
    "policy_delay": "actor_every",
    "target_policy_noise": "target_noise",
    "replay_buffer_class": "her",
    "eval_freq": "eval.every_steps",
    "n_eval_episodes": "eval.episodes",
    "env_kwargs": "env_args",
}


def _unknown(
    key: str, schema: type[Section], algo: str | None, others: Iterable[type[Section]]
) -> str:
    known = list(keys(schema))
    names = {name.rpartition(".")[2]: name for name in known} | {name: name for name in known}
    names |= {theirs: ours for theirs, ours in SYNONYMS.items() if ours in known}
    close = names[nearest(key, names)]
    if any(key in keys(other) for other in others):
        return f"The setting `{key}` means nothing to {algo}. The nearest that does is `{close}`."
    if difflib.get_close_matches(key.lower(), names):
        return f"There is no setting `{key}`. Did you mean `{close}`?"
    return f"There is no setting `{key}`. The nearest is `{close}`; docs/settings.md lists all."
