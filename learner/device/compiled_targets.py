"""The targets of the built-in updates by the C kernels.

For a small network, the many calls into torch that form its targets cost more than its gradient
steps. Each class computes what its update defines, and tests hold it to that.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learner.algorithms.base import Minibatch, Samples
from learner.device.compiled import CompiledSteps, PPOSteps, QSteps, Rows
from learner.inputs import flat, policy_inputs, take_rows
from policies.backends import compiled
from policies.backends.compiled import Views, as_array, empty
from policies.backends.compiled_normalizer import MomentArrays
from policies.networks.normalizer import RewardScale
from policies.policy import Inputs
from rollout.batch import Batch, MultiAgentBatch, map_arrays

# A batch with more features than this is valued in chunks, by torch.
MOST_FEATURES = 2**24


def _outcome(batch: Batch, gamma: float) -> tuple[Any, ...]:
    tensors = batch.reward, batch.terminated, batch.live
    return *(as_array(tensor).reshape(len(tensor), -1) for tensor in tensors), gamma


def _views_of(scale: RewardScale) -> Views:
    return Views([scale.count, scale.squares, scale.unit])


def _samples(tensor: Tensor) -> np.ndarray:
    """`[T, B, A, size]` as `[T * B * A, size]`."""
    return as_array(tensor).reshape(tensor.shape[:3].numel(), tensor.shape[3])


class RolloutTargets:
    """`OnPolicyUpdate.with_targets`, where each group has a critic of the environment's reward."""

    def __init__(self, steps: CompiledSteps) -> None:
        self.steps, self.update, self.model = steps, steps.update, steps.model
        critics = self.model.critics.items()
        self._scales = {group: _views_of(critic.reward_scale) for group, critic in critics}
        self._returns = {group: MomentArrays(critic.returns) for group, critic in critics}

    def __call__(self, rows: MultiAgentBatch) -> Minibatch | None:
        sizes = [b.first.numel() * self.model.critics[g].size for g, b in rows.groups.items()]
        if max(sizes) > MOST_FEATURES:
            return None
        return {group: self._samples(group, batch) for group, batch in rows.groups.items()}

    def _samples(self, group: str, batch: Batch) -> Samples:
        policy, critic = self.model.policies[group], self.model.critics[group].tower.dense
        update, settings, inputs = self.update, self.update.settings, policy_inputs(batch)
        features, critic_features = self.steps.features(group, flat(inputs))
        inputs = map_arrays(lambda tensor: tensor[:-1], inputs)
        outcome, count = _outcome(batch, update.streams.gammas.item()), batch.live.numel()

        mask = None if inputs.mask is None else _samples(inputs.mask)
        head = policy.head.dense(features.array[:count]), mask, policy.branches.sizes.numpy()
        log_std = as_array(policy.log_std) if policy.continuous else empty(0)
        acted = map(as_array, (batch.live, batch.continuous, batch.discrete, batch.log_prob))
        log_prob, ratio = empty(*batch.log_prob.shape), empty(count)
        compiled.kernels.log_probs(head, log_std, *acted, log_prob, ratio)

        value, shape = critic(critic_features.array), batch.live.shape
        advantage, target = empty(*shape), empty(*shape, 1)
        switches = settings.normalize_rewards, settings.center_values, settings.normalize_advantages
        scale = self._scales[group].arrays(), self._returns[group](), *critic.arrays()[-2:]
        how = settings.lam, update.vtrace, *switches, settings.popart
        explained = compiled.kernels.estimate(outcome, how, scale, ratio, value, advantage, target)
        update.statistics.add_sums(group, {"explained_variance": explained}, 1)
        return Samples(
            inputs,
            batch.continuous,
            batch.discrete,
            batch.live,
            target=torch.from_numpy(target),
            advantage=torch.from_numpy(advantage),
            log_prob=torch.from_numpy(log_prob),
            value=torch.from_numpy(value[:count].reshape(target.shape)),
        )


class ReplayTargets:
    """From single drawn rows with their successors, to what `CompiledSteps` learns from.

    That is `units.in_q_units`, `ReplayUpdate.targets`, and each sample's share of the loss.
    """

    def __init__(self, steps: CompiledSteps) -> None:
        self.steps, self.update, self.model = steps, steps.update, steps.model
        self.target = self.update.target
        self._scales, self._outputs = {}, {}
        for group in self.model.policies:
            layers = [*self.model.q_layers(group), *self.target.q_layers(group)]
            self._outputs[group] = Views([t for one in layers for t in (one.weight, one.bias)])
            self._scales[group] = _views_of(self.model.q_scale(group))

    def next_target(
        self, group: str, inputs: Inputs, reward: np.ndarray, discount: np.ndarray
    ) -> np.ndarray:
        """The update's `bootstrap` on its `next_value` at `inputs`."""
        raise NotImplementedError

    def __call__(self, rows: MultiAgentBatch, weight: Any, count: int) -> dict[str, Rows]:
        """`weight` is a number, or a tensor with one for each drawn item."""
        weights = weight.numpy().reshape(-1, 1) if isinstance(weight, Tensor) else weight
        return {g: self._rows(g, batch, weights, count) for g, batch in rows.groups.items()}

    def _rows(self, group: str, batch: Batch, weight: Any, count: int) -> Rows:
        settings, inputs = self.update.settings, policy_inputs(batch)
        outcome, unit = _outcome(batch, settings.gamma), 1.0
        if settings.normalize_rewards:
            scale = self._scales[group].arrays()
            factor = compiled.kernels.follow_rewards(scale, outcome)
            for array in self._outputs[group].arrays() if factor != 1 else ():
                array *= factor
            unit = scale[-1].item()
        live = outcome[2][0]
        reward, discount, end = empty(len(live)), empty(len(live)), np.empty(len(live), np.int64)
        compiled.kernels.n_step(outcome, unit, reward, discount, end)
        later = map_arrays(partial(_rows_at, torch.from_numpy(end)), inputs)
        target = self.next_target(group, later, reward, discount)

        by_minibatch = live.reshape(count, -1).astype(np.float32)
        share = by_minibatch / np.maximum(by_minibatch.sum(1, keepdims=True), 1)
        now = map_arrays(lambda tensor: tensor[0].flatten(0, 1), inputs)
        return Rows(
            *self.steps.features(group, now),
            mask=None if now.mask is None else as_array(now.mask),
            live=live,
            continuous=_samples(batch.continuous)[: len(live)],
            discrete=_samples(batch.discrete)[: len(live)],
            target=target,
            weight=(share.reshape(batch.live.shape[1:]) * weight).ravel(),
        )


def _rows_at(index: Tensor, tensor: Tensor) -> Tensor:
    return take_rows(tensor, 3, index, (len(index), *tensor.shape[3:]))


def _head(policy: Any, features: Tensor, inputs: Inputs) -> tuple[Any, Any, np.ndarray]:
    mask = None if inputs.mask is None else as_array(inputs.mask)
    return policy.head.dense(as_array(features)), mask, policy.branches.sizes.numpy()


class QTargets(ReplayTargets):
    def next_target(
        self, group: str, inputs: Inputs, reward: np.ndarray, discount: np.ndarray
    ) -> np.ndarray:
        target, online = self.target.policies[group], self.model.policies[group]
        head = chooser = _head(target, target.features(inputs)[0], inputs)
        if self.update.settings.double:
            chooser = _head(online, online.features(inputs)[0], inputs)
        compiled.kernels.best_values(head, chooser[0], value := empty(len(reward)))
        return reward + discount * value


class SoftTargets(ReplayTargets):
    def next_target(
        self, group: str, inputs: Inputs, reward: np.ndarray, discount: np.ndarray
    ) -> np.ndarray:
        policy, critics, count = self.model.policies[group], self.target.critics[group], len(reward)
        features, _ = policy.features(inputs)
        head, noise = _head(policy, features, inputs), torch.randn(count, policy.continuous).numpy()
        action, entropy = np.empty_like(noise), empty(2, count)
        compiled.kernels.squash(head, noise, action, entropy)
        seen = as_array(self.target.critic_features(group, features, inputs.obs))
        x = np.concatenate([seen, action], axis=1)
        q = np.concatenate([critics.first.dense(x), critics.second.dense(x)])
        log_temperature = as_array(self.model.critics[group].log_temperature)
        value, bonus = empty(count), empty(count)
        compiled.kernels.soft_values(head, q, entropy, log_temperature, value, bonus)
        bonus -= (discount * bonus).sum() / max(discount.sum(), 1e-8)
        return reward + discount * (value + bonus)


def compiled_targets(steps: CompiledSteps) -> RolloutTargets | ReplayTargets | None:
    """None unless the features need no weights, and the targets are those of the classes here."""
    update, model = steps.update, steps.model
    if not steps.features_are_fixed or model.team:
        return None
    if isinstance(steps, PPOSteps):
        return RolloutTargets(steps) if update.streams.plain else None
    if not isinstance(steps, QSteps):
        return SoftTargets(steps)
    is_free = all(policy.branches.any_combination for policy in model.policies.values())
    return QTargets(steps) if is_free and update.settings.lam is None else None
