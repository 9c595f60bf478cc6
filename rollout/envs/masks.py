"""Finds action masks, in any of the three places where environments keep them."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from policies.errors import RunError
from policies.parts import snapshot
from policies.spaces import read_spec
from policies.spec import MASK_KEY, Spec, flatten_mask
from rollout.envs.returned import MAPPINGS

MaskSource = Literal["observation", "info", "method"] | None
NO_FINAL_MASK = (
    "no action mask that allows something came with the last observation of a truncated episode, "
    "and Q-values are bootstrapped through the legal actions there. Give that mask too (where "
    f"copies reset in the same step, in the last info or the observation, as {MASK_KEY!r}), or "
    "return terminated=True if nothing can follow. ppo needs no such mask"
)


def mask_source(env: Any, obs: Any, info: Mapping[str, Any]) -> MaskSource:
    if isinstance(obs, Mapping) and MASK_KEY in obs:
        return "observation"
    if MASK_KEY in info:
        return "info"
    has_method = hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("action_masks")
    return "method" if has_method else None


def read_mask(source: MaskSource, env: Any, obs: Any, info: Mapping[str, Any]) -> Any:
    """A copy of the mask. Whichever place it is in, it may be a function that gives it."""
    if source == "method":
        mask = env.get_wrapper_attr("action_masks")
    else:
        holder = obs if source == "observation" else info
        mask = holder.get(MASK_KEY) if isinstance(holder, MAPPINGS) else None
    if type(mask) is np.ndarray:
        return mask.copy()
    return snapshot(mask() if callable(mask) else mask)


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


def final_mask(spec: Spec, find: Callable[[], Any]) -> np.ndarray | None:
    """The mask of a truncated episode's last observation, or None if there is none.

    Nobody acts there, so environments often give none, an empty one, or fail to compute one.
    """
    try:
        legal: np.ndarray = spec.encode_masks([find()])[0]
    except Exception:
        return None
    return legal


def split_team_mask(env: Any, index: int, mask: Any, source: MaskSource) -> Any:
    """The part of a whole Tuple action's mask that belongs to its entry `index`."""
    if source == "observation" or mask is None:
        return mask
    if len(mask) == len(env.action_space) and (mask[0] is None or hasattr(mask[0], "__len__")):
        return mask[index]
    widths = [sum(read_spec((), spaces.Discrete(1), one).branches) for one in env.action_space]
    return flatten_mask(mask)[sum(widths[:index]) : sum(widths[: index + 1])]
