"""Acts by the C kernels. For a small policy, calls into torch would cost more than all else.

From the same noise it chooses what `policies.action_selection` does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from policies.action_selection import Choice, Noise
from policies.backends import compiled
from policies.config import Exploration
from policies.heads import QPolicy, SquashedPolicy, StochasticPolicy
from policies.policy import Policy
from rollout.batch import Batch

EPSILON_GREEDY, SAMPLE, SAMPLE_SQUASHED = range(3)  # `Rule` of the kernels


def compiled_chooser(
    policy: Policy,
    exploration: Exploration,
    steps: int,
    epsilon: np.ndarray,
    noise: Noise,
    with_log_prob: bool,
) -> "Chooser | None":
    """As `selector` would choose on the policy's output. None if the kernels do not cover that."""
    branches, kind = policy.branches, type(policy)
    is_plain = getattr(policy.head, "dense", None) and not policy.items
    if not (is_plain and branches.even and branches.any_combination) or steps < exploration.warmup:
        return None
    if kind is QPolicy and exploration.kind in ("epsilon", "ladder"):
        return Chooser(policy, noise, epsilon, samples=False)
    draws = exploration.kind == "softmax" and exploration.temperature == 1
    if draws and (kind is StochasticPolicy or (kind is SquashedPolicy and not with_log_prob)):
        return Chooser(policy, noise, epsilon, samples=True)
    return None


class Chooser:
    """It computes the head and the choice. If it `encodes`, it computes the features too."""

    def __init__(self, policy: Any, noise: Noise, epsilon: np.ndarray, samples: bool) -> None:
        rule = (SAMPLE_SQUASHED if policy.squashed else SAMPLE) if samples else EPSILON_GREEDY
        dense, sizes, dims = policy.head.dense, policy.branches.sizes.numpy(), policy.continuous
        log_std = compiled.as_array(policy.log_std) if dims and rule == SAMPLE else None
        threads = torch.get_num_threads()
        self.policy = dense.arrays(), dense.is_tanh, sizes, rule, epsilon, log_std, threads

        rows, (branches, widest) = len(epsilon), policy.branches.shapes[0]
        self._shapes, self._has_log_prob = (rows, dims, branches), rule == SAMPLE
        self._draw = noise.array
        # The kind and the shape of the noise for each row, and of that for each choice.
        self._by_row: Any = None
        self._by_choice: Any = None
        if not samples:
            self._by_row = "uniform", epsilon.shape
        elif dims:
            self._by_row = "normal", (rows, dims)
        if branches:
            self._by_choice = "gumbel" if samples else "uniform", (widest, rows, branches)

        parts = policy.spec.inputs
        is_vector = all(part.kind == "vector" and not part.wide for part in parts)
        self.encodes = is_vector and not (policy.core or policy.encoder.own or policy.items)
        self.statistics: dict[str, tuple[Any, ...]] = {}
        for part, encoder in zip(parts, policy.encoder.parts, strict=True) if self.encodes else ():
            arrays = (tensor.numpy() for tensor in encoder.normalizer.acting_tensors())
            self.statistics[part.name] = *arrays, encoder.normalizer.squashes

    def features(self, obs: dict[str, np.ndarray]) -> np.ndarray:
        parts = []
        for name, statistics in self.statistics.items():
            x = np.ascontiguousarray(obs[name])
            parts.append(np.empty_like(x))
            compiled.kernels.normalize(statistics, x, parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def choose(self, features: np.ndarray, mask: np.ndarray | None) -> Choice:
        rows, dims, branches = self._shapes
        continuous, discrete = compiled.empty(rows, dims), np.empty((rows, branches), np.int64)
        log_prob = compiled.empty(rows, dims + branches) if self._has_log_prob else None
        legal = None if mask is None else np.ascontiguousarray(mask)
        chosen = continuous, discrete, log_prob
        compiled.kernels.act(self.policy, None, features, legal, self._noise(), *chosen)
        return Choice(*chosen)

    def writer_into(self, rows: Batch) -> Callable[[int], tuple[np.ndarray, np.ndarray] | None]:
        """If it `encodes`: a function that chooses at one of `rows`, and writes the choice there.

        That gives the action, or None if the observation is not finite.
        """
        act, policy, noise, masks = compiled.kernels.act, self.policy, self._noise, rows.mask
        (name, statistics), *others = self.statistics.items()
        obs, continuous, discrete = rows.obs[name], rows.continuous, rows.discrete
        log_prob = rows.log_prob

        def choose(row: int) -> tuple[np.ndarray, np.ndarray] | None:
            action, mask = (continuous[row], discrete[row]), None if masks is None else masks[row]
            if others:  # the adapter has checked these
                x, by = self.features({key: part[row] for key, part in rows.obs.items()}), None
            else:
                x, by = obs[row], statistics
            return action if act(policy, by, x, mask, noise(), *action, log_prob[row]) else None

        return choose

    def _noise(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        by_row = self._draw(*self._by_row) if self._by_row else None
        return by_row, self._draw(*self._by_choice) if self._by_choice else None
