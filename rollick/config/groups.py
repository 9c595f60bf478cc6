"""The settings that one group of agents may have for itself, as `groups.NAME.KEY`."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from policies.config import BUILT_IN_MEMORIES
from rollick.config.nested import dotted, merge
from rollick.config.schema import RewardedSettings, Settings
from rollick.config.validation import BadSetting, validate

S = TypeVar("S", bound=Settings)

# These concern only a group's networks and its update. All others are common to the run.
OF_A_GROUP = {
    "steps", "lr", "lr_final", "lr_schedule", "minibatch", "max_grad_norm", "gamma", "reward_clip",
    "normalize_observations", "normalize_rewards", "normalize_advantages",
    "model.hidden", "model.critic_hidden", "model.layer_norm", "model.activation", "model.memory",
    "model.memory_size",
    "batch_decisions", "epochs", "lam", "target_kl", "std_start", "value_clip", "value_weight",
    "center_values", "popart", "clip", "clip_final", "clip_each_part", "entropy_weight",
    "entropy_final", "entropy_share",
    "updates_per_step", "n_step", "replay_size", "prioritized", "priority_exponent",
    "priority_correction", "tau", "target_every", "double", "huber", "actor_every",
    "bc", "rewards.env", "rewards.curiosity", "rewards.rnd", "rewards.gail",
}  # fmt: skip


def is_of_a_group(key: str) -> bool:
    return any(key == one or key.startswith(f"{one}.") for one in OF_A_GROUP)


def settings_of(settings: S, group: str, given_only: bool = False) -> S:
    """The run's settings with the group's own over them."""
    own = merge(settings.groups.get(group, {}))
    try:
        _refuse_common(own, settings)
        common = settings.to_dict(given_only) | {"algo": settings.algo, "groups": {}}
        found = validate(type(settings), common | merge({k: common.get(k) for k in own}, own))
    except BadSetting as error:
        key = f"groups.{group}.{error.key}"
        raise BadSetting(f"In `groups.{group}`: {error}", key) from None
    if isinstance(found, RewardedSettings) and found.bc.demos and not found.bc.steps:
        return found.with_value("bc.steps", found.steps)
    return found


def _refuse_common(own: Mapping[str, Any], settings: Settings) -> None:
    known = type(settings).model_fields
    has_custom_memory = settings.model.memory not in BUILT_IN_MEMORIES
    for key, value in dotted(own):
        names_module = callable(value) or ":" in str(value)
        is_custom = key == "model.memory" and (has_custom_memory or names_module)
        if is_custom or (key.partition(".")[0] in known and not is_of_a_group(key)):
            what = f"a custom `{key}`" if is_custom else f"`{key}`"
            raise BadSetting(f"{what} is common to the run. Set it outside `groups`.", key)


def step_limits(settings: Settings) -> Iterator[tuple[str, int]]:
    """The groups that have `steps` of their own, each with that number of decisions."""
    for group, own in settings.groups.items():
        if "steps" in own:
            yield group, settings_of(settings, group).steps
