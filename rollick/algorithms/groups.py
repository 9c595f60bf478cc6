"""The settings that one group of agents may have for itself, as `groups.NAME.KEY`."""

from collections.abc import Iterator, Mapping
from typing import Any

from policies.config import BUILT_IN_MEMORIES
from rollick.algorithms.registry import find_algorithm
from rollick.config.nested import dotted, merge
from rollick.config.schema import RewardedSettings, Settings
from rollick.config.validation import BadSetting, validate

# These concern only a group's networks and its update. All others are common to the run.
OF_A_GROUP = {
    "steps", "lr", "lr_final", "lr_schedule", "minibatch", "max_grad_norm", "gamma", "reward_clip",
    "normalize_observations", "normalize_rewards", "normalize_advantages",
    "model.hidden", "model.critic_hidden", "model.layer_norm", "model.activation", "model.memory",
    "model.memory_size", "model.memory_window",
    "batch_decisions", "epochs", "lam", "target_kl", "std_start", "value_clip", "value_weight",
    "center_values", "popart", "clip", "clip_final", "clip_each_part", "entropy_weight",
    "entropy_final", "entropy_share",
    "updates_per_step", "n_step", "replay_size", "prioritized", "priority_exponent",
    "priority_correction", "tau", "target_every", "double", "huber", "actor_every",
    "bc", "rewards.env", "rewards.curiosity", "rewards.rnd", "rewards.gail",
}  # fmt: skip
# A group of a ppo run may have sac. Both draw from their policies, and a replay takes any rollout.
HOST, GUEST = "ppo", "sac"
OF_A_GUEST = {"algo", "warmup", "save_replay"}


def is_of_a_group(key: str) -> bool:
    return any(key == one or key.startswith(f"{one}.") for one in OF_A_GROUP)


def guests(settings: Settings) -> list[str]:
    """The groups that have another algorithm than the run."""
    return [
        g for g, own in settings.groups.items() if own.get("algo", settings.algo) != settings.algo
    ]


def settings_of(settings: Settings, group: str, given_only: bool = False) -> Settings:
    """The run's settings with the group's own over them."""
    own, schema = merge(settings.groups.get(group, {})), type(settings)
    try:
        if is_guest := group in guests(settings):
            _refuse_other_guests(settings, own["algo"])
            schema = find_algorithm(GUEST)[1].settings
        _refuse_common(own, settings, schema, OF_A_GUEST if is_guest else {"algo"})
        common = {k: x for k, x in settings.to_dict(given_only).items() if k in schema.model_fields}
        common |= {"algo": settings.algo, "groups": {}}
        found = validate(schema, common | merge({k: common.get(k) for k in own}, own))
    except BadSetting as error:
        key = f"groups.{group}.{error.key}"
        raise BadSetting(f"In `groups.{group}`: {error}", key) from None
    if isinstance(found, RewardedSettings) and found.bc.demos and not found.bc.steps:
        return found.with_value("bc.steps", found.steps)
    return found


def _refuse_other_guests(settings: Settings, algo: Any) -> None:
    if (settings.algo, algo) != (HOST, GUEST):
        message = f"`algo` can differ from the run's only as {GUEST} in a run of {HOST}"
        raise BadSetting(f"{message}. Give all groups the same.", "algo")
    if getattr(settings, "episodes_per_start", None):
        raise BadSetting(f"{GUEST} cannot go with `episodes_per_start`. Leave that out.", "algo")


def _refuse_common(
    own: Mapping[str, Any], settings: Settings, schema: type[Settings], also: set[str]
) -> None:
    """`schema` is that of the group's algorithm. The group may have the keys in `also`."""
    has_custom_memory = settings.model.memory not in BUILT_IN_MEMORIES
    for key, value in dotted(own):
        names_module = callable(value) or ":" in str(value)
        is_custom = key == "model.memory" and (has_custom_memory or names_module)
        head, is_common = key.partition(".")[0], not (is_of_a_group(key) or key in also)
        if is_custom or (is_common and head in type(settings).model_fields):
            what = f"a custom `{key}`" if is_custom else f"`{key}`"
            raise BadSetting(f"{what} is common to the run. Set it outside `groups`.", key)
        if is_common and head in schema.model_fields:
            raise BadSetting(f"`{key}` needs a whole run of {GUEST}. Leave it out.", key)


def with_guest(settings: Settings, group: str, resolved: Settings) -> Settings:
    """The group gets as its own those of its `resolved` settings that the run's would not give."""
    common = dict(dotted(settings.to_dict()))
    own = {
        key: value
        for key, value in dotted(resolved.to_dict())
        if (is_of_a_group(key) or key in OF_A_GUEST) and common.get(key, ...) != value
    }
    return settings.with_value(
        "groups", settings.groups | {group: merge(own, settings.groups[group])}
    )


def saves_replay(settings: Settings) -> bool | None:
    """The run's `save_replay`, or its guests'. False if it has no replay."""
    with_replay = [settings, *(settings_of(settings, group) for group in guests(settings))]
    found = {getattr(one, "save_replay", False) for one in with_replay}
    return None if None in found else any(found)


def step_limits(settings: Settings) -> Iterator[tuple[str, int]]:
    """The groups that have `steps` of their own, each with that number of decisions."""
    for group, own in settings.groups.items():
        if "steps" in own:
            yield group, settings_of(settings, group).steps
