"""The gradients of the built-in losses by the C kernels, without autograd.

Each class computes what the `loss` of its update defines, and tests hold it to that. An encoder or
a memory with weights of its own gets its part from autograd, through the gradient of the features.
A call into torch costs as much as a small layer, so a whole stack of minibatches is turned into
numpy arrays at once.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from learner.algorithms.base import TEAM, Minibatch, Update
from learner.algorithms.ppo import PPO
from learner.algorithms.q_learning import QLearning
from learner.algorithms.sac import SAC
from learner.inputs import unbind_tree
from learner.optimizer import MAIN, Adam, Optimizer
from learner.schedules import linear
from learner.statistics import Stats
from policies.backends import compiled
from policies.backends.compiled import Dense, Pass, as_array, empty
from policies.networks.mlp import MLP
from rollout.batch import map_arrays

NO_CLIP = -1.0


class Features(NamedTuple):
    """What a head or a critic reads. `source` is the same as a tensor, if it needs a gradient."""

    array: np.ndarray
    source: Tensor | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Features":
        return cls(as_array(tensor), tensor if tensor.requires_grad else None)


class Rows(NamedTuple):
    """One entry of one minibatch as arrays. `stats [statistics, N]` receives its statistics."""

    mask: Any
    live: Any
    continuous: Any
    discrete: Any
    target: Any
    weight: Any
    advantage: Any
    log_prob: Any
    value: Any
    stats: Any


# Writes the gradient of one entry of one minibatch, and returns its loss.
Gradient = Callable[[Rows, Features, Features], float]


class CompiledGradient:
    """It writes gradients into `flat`, which is laid out as the weights of `adam` are."""

    def __init__(self, update: Any, adam: Adam) -> None:
        self.update, self.model = update, update.model
        self.flat = torch.zeros_like(adam.flat)
        self._views = dict(zip(adam.parameters.values(), adam.views(self.flat), strict=True))
        self._arrays = {parameter: view.numpy() for parameter, view in self._views.items()}
        denses = [module.dense for module in self.model.modules() if isinstance(module, MLP)]
        self._layers = {d: tuple(self._arrays[t] for t in d.tensors) for d in denses if d}
        encoders = [*self.model.privileged.values(), self.model.team and self.model.team.encoder]
        for policy in self.model.policies.values():
            encoders += [policy.encoder, policy.core, getattr(policy, "recall", None)]
        found = dict.fromkeys(p for module in encoders if module for p in module.parameters())
        self._encoder_weights = [parameter for parameter in found if parameter in self._views]
        self._features_are_fixed = not (found or self.model.config.custom.encoder)
        self._by_features: list[tuple[Tensor, Tensor]] = []

    def each(self, stack: Minibatch, count: int) -> Iterator[float]:
        """Writes the gradient of each minibatch of `stack [count, N, ...]`, and yields its loss."""
        self._stats: dict[str, np.ndarray] = {}
        entries = [self._losses(group, samples, count) for group, samples in stack.items()]
        for losses in zip(*entries, strict=True):
            if self._by_features:
                self._through_encoders()
            yield sum(losses)

    def statistics(self) -> dict[str, Stats]:
        """Of the last stack, by entry: `[count * N]`."""
        found: dict[str, Stats] = {}
        for group, stats in self._stats.items():
            by_name = stats.transpose(1, 0, 2).reshape(stats.shape[1], -1)
            pairs = zip(self.names(group), by_name, strict=True)
            found[group] = {name: torch.from_numpy(values) for name, values in pairs if name}
        return found

    def names(self, group: str) -> Sequence[str | None]:
        """The rows of an entry's `stats`. Those named None are not reported."""
        raise NotImplementedError

    def gradient(self, group: str) -> Gradient:
        raise NotImplementedError

    def _losses(self, group: str, samples: Any, count: int) -> Iterator[float]:
        inputs, gradient = samples.state if group == TEAM else samples.inputs, self.gradient(group)
        tensors = [getattr(samples, name, None) for name in Rows._fields[1:-1]]
        tensors.insert(0, None if group == TEAM else inputs.mask)
        columns = [[None] * count if tensor is None else as_array(tensor) for tensor in tensors]
        stats = self._stats[group] = empty(count, len(self.names(group)), samples.live.shape[1])
        each_rows = map(Rows, *columns, stats)
        if self._features_are_fixed:
            whole = self._features(group, map_arrays(lambda tensor: tensor.flatten(0, 1), inputs))
            arrays = (f.array.reshape(count, -1, f.array.shape[1]) for f in whole)
            yield from map(gradient, each_rows, *(map(Features, array) for array in arrays))
        else:
            for rows, own in zip(each_rows, unbind_tree(inputs, count), strict=True):
                yield gradient(rows, *self._features(group, own))

    def _features(self, group: str, inputs: Any) -> tuple[Features, Features]:
        """The head's, and the critic's."""
        if group == TEAM:
            return (state := Features.of(self.model.state_features(inputs))), state
        features, _ = self.model.policies[group].features(inputs)
        own = Features.of(features)
        seen = self.model.critic_features(group, features, inputs.obs)
        return own, own if seen is features else Features.of(seen)

    def backward(self, dense: Dense, done: Pass, by_output: np.ndarray, source: Any = None) -> None:
        """Into the layers' gradients, and on to the features `source` that began their input."""
        by_input = dense.backward(done, by_output, self._layers[dense], source is not None)
        if source is not None:
            self._by_features.append((source, torch.from_numpy(by_input)[:, : source.shape[1]]))

    def _through_encoders(self) -> None:
        features, by_features = zip(*self._by_features, strict=True)
        weights, self._by_features = self._encoder_weights, []
        found = torch.autograd.grad(features, weights, by_features, allow_unused=True)
        for parameter, gradient in zip(weights, found, strict=True):
            self._views[parameter][...] = 0 if gradient is None else gradient


class PPOGradient(CompiledGradient):
    POLICY_STATS = "approx_kl", "clip_fraction", "policy_gain", "entropy", "action_std"

    def names(self, group: str) -> Sequence[str | None]:
        names: list[str | None] = []
        if policy := self.model.policies.get(group):
            names = [*self.POLICY_STATS] if policy.continuous else [*self.POLICY_STATS[:-1], None]
        has_critic = group == TEAM or group in self.model.critics
        return names + self.update.value_loss_names if has_critic else names

    def gradient(self, group: str) -> Gradient:
        settings, progress = self.update.settings, self.update.progress
        critic = self.model.team.critic if group == TEAM else self.model.critics.get(group)
        value = critic and partial(
            self._value, critic.tower.dense, self.update.streams.active.numpy()
        )
        if group == TEAM:
            return lambda rows, _, state: value(rows, state, rows.stats)

        policy, first_value = self.model.policies[group], len(self.POLICY_STATS)
        dense, sizes = policy.head.dense, policy.branches.sizes.numpy()
        log_std = by_log_std = empty(0)
        if policy.continuous:
            log_std, by_log_std = as_array(policy.log_std), self._arrays[policy.log_std]
        clip = NO_CLIP
        if settings.clip is not None:
            clip = linear(settings.clip, settings.clip_final, progress)
        entropy_weight = linear(settings.entropy_weight, settings.entropy_final, progress)

        def gradient(rows: Rows, features: Features, critic_features: Features) -> float:
            done = dense.forward(features.array)
            loss = compiled.kernels.policy_loss(
                (done.output, rows.mask, sizes), log_std, rows.live, rows.continuous, rows.discrete,
                rows.log_prob, rows.advantage, clip, settings.clip_each_part, entropy_weight,
                by_raw := np.empty_like(done.output), by_log_std, rows.stats[:first_value],
            )  # fmt: skip
            self.backward(dense, done, by_raw, features.source)
            del done  # so that the critic gets the same memory, which is in the cache
            return loss + value(rows, critic_features, rows.stats[first_value:]) if value else loss

        return gradient

    def _value(
        self, dense: Dense, active: np.ndarray, rows: Rows, features: Features, stats: np.ndarray
    ) -> float:
        done, clip = dense.forward(features.array), self.update.settings.value_clip
        loss = compiled.kernels.value_loss(
            done.output, rows.live, rows.target, rows.value, active,
            NO_CLIP if clip is None else clip, self.update.settings.value_weight,
            by_value := np.empty_like(done.output), stats,
        )  # fmt: skip
        self.backward(dense, done, by_value, features.source)
        return loss


class QGradient(CompiledGradient):
    def names(self, group: str) -> Sequence[str | None]:
        return "q_loss", "q_mean", "td_error"

    def gradient(self, group: str) -> Gradient:
        policy, huber = self.model.policies[group], self.update.settings.huber
        dense, sizes = policy.head.dense, policy.branches.sizes.numpy()

        def gradient(rows: Rows, features: Features, _: Features) -> float:
            done = dense.forward(features.array)
            head, by_raw = (done.output, rows.mask, sizes), np.empty_like(done.output)
            replayed = rows.live, rows.discrete, rows.target, rows.weight
            loss = compiled.kernels.td_loss(head, replayed, huber, by_raw, rows.stats)
            self.backward(dense, done, by_raw, features.source)
            return loss

        return gradient


class SACGradient(CompiledGradient):
    def names(self, group: str) -> Sequence[str | None]:
        deviation = "action_std" if self.model.policies[group].continuous else None
        return "q_loss", "td_error", "q_mean", "entropy", "temperature", None, deviation

    def gradient(self, group: str) -> Gradient:
        kernels, policy, critics = (
            compiled.kernels,
            self.model.policies[group],
            self.model.critics[group],
        )
        dense, sizes, dims = policy.head.dense, policy.branches.sizes.numpy(), policy.continuous
        first, second = critics.first.dense, critics.second.dense
        log_temperature, entropy_share = (
            as_array(critics.log_temperature),
            self.update.settings.entropy_share,
        )
        by_log_temperature = self._arrays[critics.log_temperature]

        def gradient(rows: Rows, features: Features, critic_features: Features) -> float:
            count, stats, done = len(rows.live), rows.stats, dense.forward(features.array)
            head, by_raw = (done.output, rows.mask, sizes), np.empty_like(done.output)
            q, by_q = empty(2, count, first.outputs), empty(2, count, first.outputs)

            x = np.concatenate([critic_features.array, rows.continuous], axis=1)
            one, two = first.forward(x, q[0]), second.forward(x, q[1])
            replayed = rows.live, rows.discrete, rows.target, rows.weight
            loss = kernels.soft_q_loss(head, replayed, q, by_q, stats[:2])
            self.backward(first, one, by_q[0], critic_features.source)
            self.backward(second, two, by_q[1], critic_features.source)

            noise, action = torch.randn(count, dims).numpy(), empty(count, dims)
            kernels.squash(head, noise, action, entropy := stats[5:])
            if dims:  # otherwise the critics have scored every action already
                x[:, -dims:] = action
                del one, two  # so that their memory, which is in the cache, is used again
                one, two = first.forward(x, q[0]), second.forward(x, q[1])
            loss += kernels.soft_policy_loss(
                head, rows.live, q, entropy, log_temperature, entropy_share,
                by_q, by_raw, by_log_temperature, stats[2:5],
            )  # fmt: skip
            if dims:
                by_one = first.backward(one, by_q[0], None, to_input=True)
                by_two = second.backward(two, by_q[1], None, to_input=True)
                by_action, temperature = by_one[:, -dims:] + by_two[:, -dims:], stats[4, 0]
                kernels.squash_backward(
                    head, rows.live, noise, action, by_action, temperature, by_raw
                )
            self.backward(dense, done, by_raw)
            return loss

        return gradient


# By the update's class: its gradient, and the head and the critic that this is written for.
GRADIENTS: dict[type, tuple[type[CompiledGradient], str, str]] = {
    PPO: (PPOGradient, "stochastic", "value"),
    QLearning: (QGradient, "q", "none"),
    SAC: (SACGradient, "squashed", "twin"),
}


def compiled_gradient(update: Update, optimizer: Optimizer) -> CompiledGradient | None:
    """None unless the update and its networks are just those that the kernels were written for."""
    if type(update) not in GRADIENTS:
        return None
    (make, head, critic), model = GRADIENTS[type(update)], update.model
    mlps = [module for module in model.modules() if isinstance(module, MLP)]
    fits = (
        model.config.head == head
        and model.config.critic == ("none" if model.team else critic)
        and not (model.config.custom.network or model.state_values or model.mixer)
        and not (model.config.layer_norm or model.config.weight_noise)
        and not any(policy.items for policy in model.policies.values())
        and list(optimizer.groups) == [MAIN]
        and all(mlp.dense and all(t.requires_grad for t in mlp.dense.tensors) for mlp in mlps)
    )
    return make(update, optimizer.groups[MAIN]) if fits else None
