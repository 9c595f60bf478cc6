"""What a replay stores, and whether that fits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from learner.sharing import Share
from policies.errors import UsageError
from policies.model import Model
from policies.parts import Part
from policies.spec import CLOCK_PART
from rollout.batch import Batch, MultiAgentBatch

LARGEST_SAVED = 2 * 2**30


@dataclass(frozen=True)
class ReplayConfig:
    """`free_bytes` is the memory that `device` has, and `all_envs` counts all environments.

    Among several learners, the sizes are those of one `share`. It `is_copy` if it stores the
    same rows as another's. It keeps `waits` if the workers `marks_waits`, the entries of `info`
    with these shapes, and by group `extras` like these single rows.
    """

    replay_size: int
    unroll: int
    n_step: int
    burn_in: int = 0
    prioritized: bool = False
    priority_exponent: float = 0.6
    priority_correction: float = 0.4
    warmup: int = 0
    save_replay: bool = False
    all_envs: int = 1
    free_bytes: float = math.inf
    device: str = "cpu"
    share: Share = field(default_factory=Share)
    is_copy: bool = False
    marks_waits: bool = False
    info: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    extras: Mapping[str, dict[str, np.ndarray]] = field(default_factory=dict)


def ring_layout(model: Model, config: ReplayConfig, blocks: int) -> MultiAgentBatch:
    """Arrays of the ring's shapes and types that take no memory."""
    env_spec, model_config, rows = model.env_spec, model.config, blocks * config.unroll

    def like(dtype: Any, *shape: int) -> np.ndarray:
        return np.broadcast_to(np.zeros((), dtype), shape)

    def parts(described: Sequence[Part], *lead: int) -> dict[str, np.ndarray]:
        arrays = {part.name: like(part.dtype, *lead, *part.stored_shape) for part in described}
        return arrays | ({CLOCK_PART: like(np.float32, *lead, 1)} if model_config.clock else {})

    groups = {}
    for group, spec in env_spec.groups.items():
        each, start = (rows, len(spec.agents)), (blocks, len(spec.agents))
        remembers, extras = model_config.has_memory, config.extras.get(group, {})
        groups[group] = Batch(
            obs=parts(spec.parts, *each),
            mask=like(bool, *each, sum(spec.branches)) if spec.mask else None,
            first=like(bool, *each),
            live=like(bool, *each),
            continuous=like(np.float32, *each, spec.continuous),
            discrete=like(np.int64, *each, len(spec.branches)),
            log_prob=None,
            reward=like(np.float32, *each),
            terminated=like(bool, *each),
            memory=like(np.float32, *start, model.policies[group].memory_size),
            previous_continuous=like(np.float32, *start, spec.continuous * remembers),
            previous_discrete=like(np.int64, *start, len(spec.branches) * remembers),
            waits=like(bool, *each) if config.marks_waits else None,
            extras={k: like(x.dtype, *each, *x.shape) for k, x in extras.items()} or None,
            info={k: like(np.float32, *each, *shape) for k, shape in config.info.items()} or None,
        )
    state = parts(env_spec.state, rows) if model_config.reads_state else {}
    return MultiAgentBatch(groups, state, like(bool, rows), like(bool, rows))


def refuse_too_large(nbytes: int, config: ReplayConfig) -> None:
    room, what = config.free_bytes, "of memory are free"
    if config.save_replay and room > LARGEST_SAVED:
        room, what = LARGEST_SAVED, "is the most that `save_replay` writes"
    if nbytes > room:
        raise UsageError(
            f"A replay of {config.replay_size:,} rows takes {nbytes / 1e9:.1f} GB, and "
            f"{room / 1e9:.1f} GB {what}. Lower `replay_size` to about "
            f"{int(0.8 * config.replay_size * room / nbytes):,}."
        )
