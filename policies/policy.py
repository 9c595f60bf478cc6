"""The network that acts: encoders, then a recurrent core, then a head."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from policies.branches import ILLEGAL, Branches
from policies.config import ModelConfig
from policies.errors import UsageError
from policies.networks.encoders import CategoryEncoder, Encoder
from policies.networks.normalizer import RewardScale
from policies.networks.recurrent import Core, CustomCore, RecurrentCore
from policies.networks.sets import ITEM_SIZE, mlp_on_features
from policies.networks.window import AttentionCore
from policies.spec import Spec


class Inputs(NamedTuple):
    """`T` rows of `N` columns, flattened time first to `[T * N, ...]`. Acting has `T = 1`.

    Only a policy with memory reads the fields after `mask`: where episodes begin, the action before
    each row as executed, `memory [N, M]` as it was before the first row, and the rows in which the
    agent `waits`, and so keeps its memory as it is.
    """

    obs: dict[str, Tensor]
    mask: Tensor | None = None
    first: Tensor | None = None
    previous_continuous: Tensor | None = None
    previous_discrete: Tensor | None = None
    memory: Tensor | None = None
    waits: Tensor | None = None


class Output(NamedTuple):
    """What a policy computes for `N` samples. `raw` is its head's last layer.

    `scores [N, M]` are the logits or Q-values of all `branches`, and hugely negative where not
    `legal`. `mean` and `log_std` are `[N, C]`. `memory` is what to pass after a single row.
    """

    features: Tensor
    raw: Tensor
    scores: Tensor
    legal: Tensor | None
    mean: Tensor
    log_std: Tensor
    memory: Tensor | None
    branches: Branches


def make_core(config: ModelConfig, inputs: int) -> Core:
    if (config.memory == "custom") != bool(config.custom.memory):
        raise UsageError("`model.memory` cannot change once a run has saved it. Put it back.")
    if config.custom.memory:
        return CustomCore(config.custom.memory, inputs, config.memory_size)
    if config.memory == "attention":
        return AttentionCore(inputs, config.memory_size, config.memory_window)
    return RecurrentCore(config.memory, inputs, config.memory_size)


class Policy(nn.Module):
    """One group's network. A subclass says what the outputs of its head mean.

    Critics read its `features`, so images and memory are computed once. Plain vectors need no
    weights to become features, and then policy and critic share none.
    """

    squashed = False  # whether a continuous action is the tanh of the Gaussian's draw
    has_log_prob = False
    has_q_values = False

    limits: Tensor
    nothing: Tensor

    def __init__(self, spec: Spec, config: ModelConfig) -> None:
        super().__init__()
        self.spec, self.config = spec, config
        self.choices, self.continuous = sum(spec.branches), spec.continuous
        self.register_buffer("limits", torch.from_numpy(spec.limits.copy()), False)
        self.register_buffer("nothing", torch.zeros(0), False)
        self.branches = Branches(spec.branches, spec.table.combinations if spec.table else ())
        self.reward_scale = RewardScale()  # of Q-values
        self.encoder = Encoder(
            spec.inputs, config.normalize_observations, config.custom.encoder, config.layer_norm
        )
        self.size, self.memory_size = self.encoder.size, 0
        self.items, self.core = spec.items, None
        self.action_sizes = sizes = list(spec.branches)  # of what `without_pick` gives
        self._picks_alike = bool(self.items) and self.encoder.table is None
        if self._picks_alike:
            sizes[0] -= self.items - 1
        if config.memory != "none":
            self.recall = CategoryEncoder(sizes) if sizes else None
            inputs = self.size - self.encoder.item_size + self.continuous
            inputs += self.recall.size if self.recall else 0
            self.core = make_core(config, inputs)
            self.size += self.core.size
            self.memory_size = self.core.memory_size
        ends = self.size, self.output_size()
        self.head = mlp_on_features(config, spec, *ends, 0.01, self.outputs_per_choice())

    def outputs_per_choice(self) -> int:
        return 1

    def output_size(self) -> int:
        """The width of the head's last layer."""
        return self.choices + self.continuous

    def split(self, raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The head's last layer as unmasked `scores [N, M]`, `mean [N, C]` and `log_std [N, C]`."""
        raise NotImplementedError(f"{type(self).__name__} needs a method split(self, raw).")

    def greedy(self, output: Output) -> tuple[Tensor, Tensor]:
        """The likeliest action: `continuous [N, C]` and `discrete [N, K]`."""
        continuous = output.mean.tanh() if self.squashed else output.mean
        return continuous, self.branches.argmax(output.scores)

    def sample(self, output: Output) -> tuple[Tensor, Tensor] | None:
        """A drawn action, or None for a Gaussian and a softmax."""
        return None

    def extras(self, output: Output) -> dict[str, Tensor]:
        """Named values, `[N, ...]`, that a worker keeps with each step for the update."""
        return {}

    def log_prob(self, output: Output, continuous: Tensor, discrete: Tensor) -> tuple[Tensor, ...]:
        """An action's log-probability, and the entropy, for each of its parts: `[N, C + K]`."""
        parts = [self.continuous_log_prob(output, continuous)] if self.continuous else []
        if self.choices:
            log_probs = self.branches.log_softmax(output.scores)
            chosen = self.branches.chosen(log_probs, discrete)
            parts.append((chosen, self.branches.entropy(log_probs)))
        if len(parts) == 1:
            return parts[0]
        return tuple(torch.cat(pair, dim=1) for pair in zip(*parts, strict=True))

    def continuous_log_prob(self, output: Output, action: Tensor) -> tuple[Tensor, Tensor]:
        """The log-density and the entropy of each continuous dimension, both `[N, C]`."""
        raise NotImplementedError(f"{type(self).__name__} has no density of continuous actions.")

    def forward(self, inputs: Inputs) -> Output:
        features, memory = self.features(inputs)
        return self.heads(features, inputs.mask, memory)

    def features(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """What the head and the critics read, `[N, size]`, and the memory after it."""
        features = self.encoder.forward(inputs.obs, inputs.mask if self.spec.mask else None)
        if (core := self.core) is None:
            return features, None
        _, _, first, continuous, discrete, memory, waits = inputs
        assert first is not None and memory is not None
        assert continuous is not None and discrete is not None
        previous = self.executed(continuous)
        whole = features[:, self.encoder.item_size :] if self.items else features
        if self.recall is not None:
            chosen = self.recall.forward(self.without_pick(discrete))
            previous = torch.cat([previous, chosen], dim=1)
        previous = torch.where(first.unsqueeze(1), 0, previous)
        remembered, memory = core.forward(torch.cat([whole, previous], dim=1), first, memory, waits)
        # The head sees the present directly too, and need not wait for the core to relay it.
        return torch.cat([features, remembered], dim=1), memory

    def without_pick(self, discrete: Tensor) -> Tensor:
        """Items are reordered between steps, so as an input an action says only that one was
        picked. A table's rows stay in place.
        """
        if not self._picks_alike:
            return discrete
        further = (discrete[:, :1] - self.items + 1).clamp(min=0)
        return torch.cat([further, discrete[:, 1:]], dim=1)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.encoder.shapes

    def normalized(self, obs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The parts that it sees as floats, `[N, *shape]`: normalised, one-hot or embedded."""
        return dict(zip(self.shapes, self.encoder.prepare(obs), strict=True))

    def heads(self, features: Tensor, mask: Tensor | None, memory: Tensor | None = None) -> Output:
        raw = self.head.forward(features)
        scores, mean, log_std = self.split(raw)
        if self.items:
            mask = self._without_absent(features, mask)
        if mask is not None:
            scores = torch.where(mask, scores, ILLEGAL)
        return Output(features, raw, scores, mask, mean, log_std, memory, self.branches)

    def _without_absent(self, features: Tensor, mask: Tensor | None) -> Tensor:
        """An absent row cannot be picked, unless that would leave its branch no choice."""
        flags = features[:, ITEM_SIZE - 1 : self.encoder.item_size : ITEM_SIZE]
        there = nn.functional.pad(flags, (0, self.choices - self.items), value=1.0) > 0
        legal = there if mask is None else there & mask
        stuck = ~legal[:, : self.spec.branches[0]].any(1, keepdim=True)
        return legal | stuck if mask is None else legal | (stuck & mask)

    @torch.no_grad()
    def example_extras(self) -> dict[str, Tensor]:
        """The extras of one row of zeros, which show their shapes and types."""
        if type(self).extras is Policy.extras:
            return {}
        features = self.nothing.new_zeros(1, self.size)
        memory = features.new_zeros(1, self.memory_size) if self.memory_size else None
        return self.extras(self.heads(features, None, memory))

    def empty(self, like: Tensor) -> Tensor:
        """`[N, 0]`, for a part that the action does not have."""
        return self.nothing.expand(like.shape[0], 0)

    def executed(self, continuous: Tensor) -> Tensor:
        """A continuous action as the environment ran it, on our scale."""
        return continuous.clamp(self.limits[0], self.limits[1])
