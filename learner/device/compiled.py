"""Gradient steps on the built-in losses by the C kernels, without autograd.

Each class computes what the `loss` of its update defines, and tests hold it to that. A whole stack
of minibatches, with Adam's steps, is one call. An encoder or a memory with weights of its own gets
its part from autograd, through the gradient of the features, and then each minibatch is a call.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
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
from learner.statistics import NO_GROUP, Stats
from policies import data_parallel
from policies.backends import compiled
from policies.backends.compiled import Dense, as_array, empty
from policies.networks.mlp import MLP
from rollout.batch import map_arrays

POLICY, VALUE, TD, SOFT_Q, SOFT_POLICY = range(5)  # `TermKind` of the kernels
NO_CLIP = -1.0
NO_BRANCHES = np.zeros(0, np.int64)


class Features(NamedTuple):
    """What a head or a critic reads. `source` is the same as a tensor, if it needs a gradient."""

    array: np.ndarray
    source: Tensor | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Features":
        return cls(as_array(tensor), tensor if tensor.requires_grad else None)


class Rows(NamedTuple):
    """One entry of some minibatches, one after another. The arrays are those of Samples."""

    features: Features
    critic_features: Features
    mask: Any
    live: Any
    continuous: Any = None
    discrete: Any = None
    target: Any = None
    weight: Any = None
    advantage: Any = None
    log_prob: Any = None
    value: Any = None


class Term(NamedTuple):
    """One network's part of a loss. `fields` are what the kernels read and write.

    `names` are those of its `sums`, and `each` that of the statistic that it gives for every row.
    What is named None is not reported.
    """

    fields: dict[str, Any]
    names: Sequence[str | None]
    each: str | None
    source: Tensor | None


# The terms of each entry of the minibatches.
Terms = dict[str, list[Term]]


class CompiledSteps:
    """It writes gradients into `flat`, which is laid out as the weights of `adam` are."""

    def __init__(self, update: Any, adam: Adam) -> None:
        self.update, self.model, self.adam = update, update.model, adam
        self.flat = torch.zeros_like(adam.flat)
        self._gradient = self.flat.numpy()
        self._views = dict(zip(adam.parameters.values(), adam.views(self.flat), strict=True))
        self._arrays = {parameter: view.numpy() for parameter, view in self._views.items()}
        denses = [module.dense for module in self.model.modules() if isinstance(module, MLP)]
        self._layers = {d: tuple(self._arrays[t] for t in d.tensors) for d in denses if d}
        encoders = [*self.model.privileged.values(), self.model.team and self.model.team.encoder]
        for policy in self.model.policies.values():
            encoders += [policy.encoder, policy.core, getattr(policy, "recall", None)]
        found = dict.fromkeys(p for module in encoders if module for p in module.parameters())
        self._encoder_weights = [parameter for parameter in found if parameter in self._views]
        self.features_are_fixed = not (found or self.model.config.custom.encoder)

    def terms(self, entries: Mapping[str, Rows], count: int) -> Terms:
        raise NotImplementedError

    def learn_each(self, stack: Minibatch, count: int, lr: float) -> dict[str, Stats]:
        """A step on each minibatch of `stack [count, N, ...]`. Several learners step on the sum of
        their gradients.
        """
        peers = data_parallel.current()
        if self.features_are_fixed and not peers:
            joined = map_arrays(lambda tensor: tensor.flatten(0, 1), stack)
            return self.learn_rows(self.rows_of(joined), count, lr)
        shares = [1.0] * count
        if peers:
            (samples,) = stack.values()
            shares = data_parallel.shares(samples.live.sum(1)).tolist()
        done, norms = [], 0.0
        for minibatch, share in zip(unbind_tree(stack, count), shares, strict=True):
            loss, terms = self.gradient(minibatch)
            if peers:
                peers.add_up_gradient(self.flat.mul_(share), loss)
            norms += self.adam.compiled_step(self._gradient, lr, loss)
            done.append(terms)
        return self._report(done, norms, count)

    def learn_rows(self, entries: Mapping[str, Rows], count: int, lr: float) -> dict[str, Stats]:
        """The same in one call, for one learner and features that need no gradient."""
        terms = self.terms(entries, count)
        adam = self.adam.for_kernels(self._gradient, lr)
        norms = compiled.kernels.steps(_fields(terms), count, adam, torch.get_num_threads())
        return self._report([terms], norms, count)

    def gradient(self, minibatch: Minibatch) -> tuple[float, Terms]:
        """Writes it into `flat`, and returns the loss."""
        terms = self.terms(self.rows_of(minibatch), 1)
        loss = compiled.kernels.steps(_fields(terms), 1, None, torch.get_num_threads())
        sources, by_sources = [], []
        for fields, _, _, source in (term for own in terms.values() for term in own):
            if source is not None:  # it began the network's input
                sources.append(source)
                by_sources.append(torch.from_numpy(fields["by_features"][:, : source.shape[1]]))
        if sources:
            weights = self._encoder_weights
            found = torch.autograd.grad(sources, weights, by_sources, allow_unused=True)
            for parameter, gradient in zip(weights, found, strict=True):
                self._views[parameter][...] = 0 if gradient is None else gradient
        # Without their inputs, which would keep each minibatch's graph alive.
        return loss, {key: list(map(_results, own)) for key, own in terms.items()}

    def rows_of(self, minibatch: Minibatch) -> dict[str, Rows]:
        entries = {}
        for key, samples in minibatch.items():
            if key == TEAM:
                state = Features.of(self.model.state_features(samples.state))
                features, mask = (state, state), None
            else:
                features, mask = self.features(key, samples.inputs), samples.inputs.mask
            tensors = mask, *(getattr(samples, name, None) for name in Rows._fields[3:])
            entries[key] = Rows(*features, *(None if t is None else as_array(t) for t in tensors))
        return entries

    def features(self, group: str, inputs: Any) -> tuple[Features, Features]:
        """The head's, and the critic's."""
        features, _ = self.model.policies[group].features(inputs)
        own = Features.of(features)
        seen = self.model.critic_features(group, features, inputs.obs)
        return own, own if seen is features else Features.of(seen)

    def term(
        self,
        dense: Dense,
        features: Features,
        rows: Rows,
        names: Sequence[str | None],
        each: str | None = None,
        **fields: Any,
    ) -> Term:
        """`fields` are those of its kind, beside the arrays of `rows`."""
        array, source = features
        common = {
            "layers": dense.arrays(),
            "tanh": dense.is_tanh,
            "by_layers": self._layers[dense],
            "features": array,
            "by_features": None if source is None else np.empty_like(array),
            "sums": np.zeros(len(names)),
            "each": empty(len(array)),
        }
        return Term(rows._asdict() | common | fields, names, each, source)

    def _report(self, done: Sequence[Terms], norms: float, count: int) -> dict[str, Stats]:
        """Adds to the metrics, and returns by entry `live` and the statistics of every row."""
        statistics = self.update.statistics
        found: dict[str, Stats] = {}
        statistics.add_sums(NO_GROUP, {"grad_norm": norms}, count)
        for key in done[0]:
            sums, by_row = sums_of([terms[key] for terms in done])
            statistics.add_sums(key, sums, int(np.count_nonzero(by_row["live"])))
            found[key] = {name: torch.from_numpy(array) for name, array in by_row.items()}
        return found


def sums_of(done: Sequence[list[Term]]) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Of one entry's terms in several calls: its statistics' sums, and what it has for each row."""
    sums: dict[str, float] = defaultdict(float)
    pieces = defaultdict(list)
    for terms in done:
        pieces["live"].append(terms[0].fields["live"])
        for fields, names, each, _ in terms:
            for name, total in zip(names, fields["sums"].tolist(), strict=True):
                if name:
                    sums[name] += total
            if each:
                pieces[each].append(fields["each"])
    return sums, {name: np.concatenate(arrays) for name, arrays in pieces.items()}


def _fields(terms: Terms) -> list[dict[str, Any]]:
    return [term.fields for own in terms.values() for term in own]


def _results(term: Term) -> Term:
    kept = {name: term.fields[name] for name in ("live", "sums", "each")}
    return Term(kept, term.names, term.each, None)


class PPOSteps(CompiledSteps):
    def terms(self, entries: Mapping[str, Rows], count: int) -> Terms:
        terms: Terms = {}
        for key, rows in entries.items():
            terms[key] = [] if key == TEAM else [self._policy_term(key, rows)]
            if critic := self.model.team.critic if key == TEAM else self.model.critics.get(key):
                terms[key].append(self._value_term(critic.tower.dense, rows))
        return terms

    def _policy_term(self, group: str, rows: Rows) -> Term:
        policy, settings = self.model.policies[group], self.update.settings
        progress, clip = self.update.progress, NO_CLIP
        if settings.clip is not None:
            clip = linear(settings.clip, settings.clip_final, progress)
        log_std = by_log_std = empty(0)
        if policy.continuous:
            log_std, by_log_std = as_array(policy.log_std), self._arrays[policy.log_std]
        deviation = "action_std" if policy.continuous else None
        return self.term(
            policy.head.dense,
            rows.features,
            rows,
            names=["approx_kl", "clip_fraction", "policy_gain", "entropy", deviation],
            each="approx_kl",
            kind=POLICY,
            sizes=policy.branches.sizes.numpy(),
            learned=log_std,
            by_learned=by_log_std,
            clip=clip,
            clip_each_part=settings.clip_each_part,
            entropy_weight=linear(settings.entropy_weight, settings.entropy_final, progress),
        )

    def _value_term(self, dense: Dense, rows: Rows) -> Term:
        settings = self.update.settings
        return self.term(
            dense,
            rows.critic_features,
            rows,
            names=self.update.value_loss_names,
            kind=VALUE,
            sizes=NO_BRANCHES,
            mask=None,
            active=self.update.streams.active.numpy(),
            clip=NO_CLIP if settings.value_clip is None else settings.value_clip,
            value_weight=settings.value_weight,
        )


class QSteps(CompiledSteps):
    def terms(self, entries: Mapping[str, Rows], count: int) -> Terms:
        return {group: [self._term(group, rows)] for group, rows in entries.items()}

    def _term(self, group: str, rows: Rows) -> Term:
        policy = self.model.policies[group]
        return self.term(
            policy.head.dense,
            rows.features,
            rows,
            names=["q_loss", "q_mean", "td_error"],
            each="td_error",
            kind=TD,
            sizes=policy.branches.sizes.numpy(),
            huber=self.update.settings.huber,
        )


class SACSteps(CompiledSteps):
    def terms(self, entries: Mapping[str, Rows], count: int) -> Terms:
        shapes = [(len(r.live) // count, r.continuous.shape[1]) for r in entries.values()]
        drawn = [[torch.randn(shape) for shape in shapes] for _ in range(count)]  # as `loss` does
        noises = [torch.cat(own).numpy() for own in zip(*drawn, strict=True)]
        pairs = zip(entries.items(), noises, strict=True)
        return {group: self._terms(group, rows, noise) for (group, rows), noise in pairs}

    def _terms(self, group: str, rows: Rows, noise: np.ndarray) -> list[Term]:
        policy, critics = self.model.policies[group], self.model.critics[group]
        first, second = critics.first.dense, critics.second.dense
        sizes, (features, source) = policy.branches.sizes.numpy(), rows.critic_features
        inputs = Features(np.concatenate([features, rows.continuous], axis=1), source)
        actor = self.term(
            policy.head.dense,
            Features(rows.features.array),  # only the critics train the encoder
            rows,
            names=["q_mean", "entropy", "temperature", "action_std" if policy.continuous else None],
            kind=SOFT_POLICY,
            sizes=sizes,
            first=first.arrays(),
            second=second.arrays(),
            critics_tanh=first.is_tanh,
            critic_inputs=inputs.array,
            noise=noise,
            learned=as_array(critics.log_temperature),
            by_learned=self._arrays[critics.log_temperature],
            entropy_share=self.update.settings.entropy_share,
        )
        names, critic = ["q_loss", "td_error"], {"kind": SOFT_Q, "sizes": sizes}
        return [
            actor,
            self.term(first, inputs, rows, names, "td_error", **critic),
            self.term(second, inputs, rows, ["q_loss", None], None, **critic),
        ]


# By the update's class: its steps, and the head and the critic that these are written for.
STEPS: dict[type, tuple[type[CompiledSteps], str, str]] = {
    PPO: (PPOSteps, "stochastic", "value"),
    QLearning: (QSteps, "q", "none"),
    SAC: (SACSteps, "squashed", "twin"),
}


def compiled_steps(update: Update, optimizer: Optimizer) -> CompiledSteps | None:
    """None unless the update and its networks are just those that the kernels were written for."""
    if type(update) not in STEPS:
        return None
    (make, head, critic), model = STEPS[type(update)], update.model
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
