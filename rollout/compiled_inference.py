"""Acts by the C kernels alone. For a small policy, calls into torch would cost more than all else.

From the same noise it chooses what `policies.action_selection` does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from policies import distributions as dist
from policies.action_selection import Choice, Noise
from policies.backends import compiled
from policies.config import Exploration
from policies.heads import LOG_STD_RANGE, QPolicy, SquashedPolicy, StochasticPolicy
from policies.policy import Policy
from rollout.envs.base import GroupStep

Choose = Callable[[GroupStep], Choice]


def compiled_chooser(
    policy: Policy,
    exploration: Exploration,
    steps: int,
    places: np.ndarray,
    noise: Noise,
    with_log_prob: bool,
) -> Choose | None:
    """As `selector` would choose on the policy's output. None if the kernels do not cover that."""
    covered = (
        getattr(policy.head, "dense", None)
        and all(part.kind == "vector" and not part.wide for part in policy.spec.inputs)
        and not (policy.core or policy.encoder.own)
        and policy.branches.even
        and steps >= exploration.warmup
    )
    kind = type(policy)
    if covered and kind is QPolicy and exploration.kind in ("epsilon", "ladder"):
        epsilon = exploration.epsilons(steps, places).astype(np.float32)[:, None]
        return _Chooser(policy, noise, len(places), epsilon).epsilon_greedy
    draws = exploration.kind == "softmax" and exploration.temperature == 1
    if (
        covered
        and draws
        and (kind is StochasticPolicy or (kind is SquashedPolicy and not with_log_prob))
    ):
        return _Chooser(policy, noise, len(places)).sample
    return None


class _Chooser:
    """For `rows` agents at a time."""

    def __init__(self, policy: Any, noise: Noise, rows: int, epsilon: Any = None) -> None:
        self.noise, self.rows, self.epsilon = noise, rows, epsilon
        self.dense, self.sizes = policy.head.dense, policy.branches.sizes.numpy()
        self.choices, self.dims, self.squashed = policy.choices, policy.continuous, policy.squashed
        branches, widest = policy.branches.shapes[0]
        self.noise_shape = widest, rows, branches
        self.no_continuous = compiled.empty(rows, 0)
        self.statistics: list[tuple[Any, ...]] = [
            (part.name, *(t.numpy() for t in encoder.normalizer.acting_tensors()), not part.legacy)
            for part, encoder in zip(policy.spec.inputs, policy.encoder.parts, strict=True)
        ]
        if self.dims and not self.squashed:
            self.log_std = compiled.as_array(policy.log_std)

    def _head(self, step: GroupStep) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        parts = []
        for name, scale, center, limit, squashes in self.statistics:
            x = np.ascontiguousarray(step.obs[name])
            parts.append(np.empty_like(x))
            compiled.kernels.normalize(x, scale, center, limit, squashes, parts[-1])
        raw = self.dense(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1))
        return raw, None if step.mask is None else np.ascontiguousarray(step.mask), self.sizes

    def epsilon_greedy(self, step: GroupStep) -> Choice:
        """A dueling head adds the same to all choices of a branch, so that is left out."""
        explores = self.noise.draw("uniform", self.epsilon.shape) < self.epsilon
        uniform = self.noise.draw("uniform", self.noise_shape)
        discrete = np.empty((self.rows, len(self.sizes)), np.int64)
        compiled.kernels.epsilon_greedy(self._head(step), explores, uniform, discrete)
        return Choice(self.no_continuous, discrete)

    def sample(self, step: GroupStep) -> Choice:
        head, dims, continuous, log_probs = self._head(step), self.dims, self.no_continuous, []
        discrete = np.empty((self.rows, len(self.sizes)), np.int64)
        if dims:
            outputs, normal = (
                head[0][:, self.choices :],
                self.noise.draw("normal", (self.rows, dims)),
            )
            if self.squashed:
                log_std = np.minimum(
                    np.maximum(outputs[:, dims:], LOG_STD_RANGE[0]), LOG_STD_RANGE[1]
                )
                continuous = np.tanh(outputs[:, :dims] + np.exp(log_std) * normal)
            else:
                continuous = outputs + np.exp(self.log_std) * normal
                log_probs.append(dist.gaussian_log_prob(normal, self.log_std))
        if self.choices:
            log_probs.append(compiled.empty(*discrete.shape))
            gumbel = self.noise.draw("gumbel", self.noise_shape)
            compiled.kernels.softmax_draw(head, gumbel, discrete, log_probs[-1])
        if self.squashed and dims:
            return Choice(continuous, discrete)
        joined = log_probs[0] if len(log_probs) == 1 else np.concatenate(log_probs, axis=1)
        return Choice(continuous, discrete, joined)
