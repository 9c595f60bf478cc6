"""Finds action masks, in any of the three places where environments keep them."""

from collections.abc import Mapping
from typing import Any, Literal

from gymnasium import spaces

from policies.errors import RunError
from policies.spaces import read_spec
from policies.spec import MASK_KEY, Spec, flatten_mask

MaskSource = Literal["observation", "info", "method"] | None


def mask_source(env: Any, obs: Any, info: Mapping[str, Any]) -> MaskSource:
    if isinstance(obs, Mapping) and MASK_KEY in obs:
        return "observation"
    if MASK_KEY in info:
        return "info"
    has_method = hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("action_masks")
    return "method" if has_method else None


def read_mask(source: MaskSource, env: Any, obs: Any, info: Mapping[str, Any]) -> Any:
    if source == "method":
        return env.get_wrapper_attr("action_masks")()
    return (obs if source == "observation" else info).get(MASK_KEY)


def find_mask(spec: Spec, env: Any, obs: Any, info: Mapping[str, Any]) -> Any:
    """The mask of an agent that must act, or None if the environment gave none."""
    if spec.mask:
        return read_mask(spec.mask, env, obs, info)
    if spec.branches and MASK_KEY in info:
        raise RunError(
            f"The environment gives info[{MASK_KEY!r}] from step() but not from reset(). "
            "Give it from both, so that an episode's first action is masked too."
        )
    return None


def split_team_mask(env: Any, index: int, mask: Any, source: MaskSource) -> Any:
    """The part of a whole Tuple action's mask that belongs to its entry `index`."""
    if source == "observation" or mask is None:
        return mask
    if len(mask) == len(env.action_space) and hasattr(mask[0], "__len__"):
        return mask[index]
    widths = [sum(read_spec((), spaces.Discrete(1), one).branches) for one in env.action_space]
    return flatten_mask(mask)[sum(widths[:index]) : sum(widths[: index + 1])]
