"""Acts by the C kernels. For a small policy, calls into torch would cost more than all else.

From the same noise it chooses what `policies.action_selection` does.
"""

from typing import Any

import numpy as np

from policies import distributions as dist
from policies.action_selection import Choice, Noise
from policies.backends import compiled
from policies.config import Exploration
from policies.heads import LOG_STD_RANGE, QPolicy, SquashedPolicy, StochasticPolicy
from policies.policy import Policy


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
        self.noise, self.rows, self.epsilon = noise, len(epsilon), epsilon
        self.choose = self._sample if samples else self._epsilon_greedy
        self.dense, self.sizes = (
            policy.head.dense.for_rows(self.rows),
            policy.branches.sizes.numpy(),
        )
        self.choices, self.dims, self.squashed = policy.choices, policy.continuous, policy.squashed
        branches, widest = policy.branches.shapes[0]
        self.noise_shape = widest, self.rows, branches
        self.no_continuous = compiled.empty(self.rows, 0)
        if self.dims and not self.squashed:
            self.log_std = compiled.as_array(policy.log_std)
        parts = policy.spec.inputs
        is_vector = all(part.kind == "vector" and not part.wide for part in parts)
        self.encodes = is_vector and not (policy.core or policy.encoder.own)
        self.statistics: list[tuple[Any, ...]] = [
            (part.name, *(t.numpy() for t in encoder.normalizer.acting_tensors()), not part.legacy)
            for part, encoder in (
                zip(parts, policy.encoder.parts, strict=True) if self.encodes else ()
            )
        ]

    def features(self, obs: dict[str, np.ndarray]) -> np.ndarray:
        parts = []
        for name, scale, center, limit, squashes in self.statistics:
            x = np.ascontiguousarray(obs[name])
            parts.append(np.empty_like(x))
            compiled.kernels.normalize(x, scale, center, limit, squashes, parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _head(self, features: np.ndarray, mask: np.ndarray | None) -> tuple[Any, Any, np.ndarray]:
        legal = None if mask is None else np.ascontiguousarray(mask)
        return self.dense(features), legal, self.sizes

    def _epsilon_greedy(self, features: np.ndarray, mask: np.ndarray | None) -> Choice:
        """A dueling head adds the same to all choices of a branch, so that is left out."""
        explores = self.noise.array("uniform", self.epsilon.shape) < self.epsilon
        uniform = self.noise.array("uniform", self.noise_shape)
        discrete = np.empty((self.rows, len(self.sizes)), np.int64)
        compiled.kernels.epsilon_greedy(self._head(features, mask), explores, uniform, discrete)
        return Choice(self.no_continuous, discrete)

    def _sample(self, features: np.ndarray, mask: np.ndarray | None) -> Choice:
        head, dims = self._head(features, mask), self.dims
        continuous, log_probs = self.no_continuous, []
        discrete = np.empty((self.rows, len(self.sizes)), np.int64)
        if dims:
            outputs = head[0][:, self.choices :]
            normal = self.noise.array("normal", (self.rows, dims))
            if self.squashed:
                lowest, highest = LOG_STD_RANGE
                log_std = np.minimum(np.maximum(outputs[:, dims:], lowest), highest)
                continuous = np.tanh(outputs[:, :dims] + np.exp(log_std) * normal)
            else:
                continuous = outputs + np.exp(self.log_std) * normal
                log_probs.append(dist.gaussian_log_prob(normal, self.log_std))
        if self.choices:
            log_probs.append(compiled.empty(*discrete.shape))
            gumbel = self.noise.array("gumbel", self.noise_shape)
            compiled.kernels.softmax_draw(head, gumbel, discrete, log_probs[-1])
        if self.squashed:
            return Choice(continuous, discrete)
        joined = log_probs[0] if len(log_probs) == 1 else np.concatenate(log_probs, axis=1)
        return Choice(continuous, discrete, joined)
