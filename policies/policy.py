"""The network that acts: encoders, then a core, then heads."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from policies import distributions as dist
from policies.branches import ILLEGAL, Branches
from policies.config import ModelConfig
from policies.networks.custom import head
from policies.networks.encoders import CategoryEncoder, Encoder
from policies.networks.normalizer import RewardScale
from policies.networks.recurrent import RecurrentCore
from policies.spec import Spec

LOG_STD_RANGE = (-5.0, 2.0)


class Inputs(NamedTuple):
    """`T` rows of `N` columns, flattened time first to `[T * N, ...]`. Acting has `T = 1`.

    Only a policy with memory reads the last four: where episodes begin, the action before each
    row as executed, and `memory [N, M]` as it was before the first row.
    """

    obs: dict[str, Tensor]
    mask: Tensor | None = None
    first: Tensor | None = None
    previous_continuous: Tensor | None = None
    previous_discrete: Tensor | None = None
    memory: Tensor | None = None


class Output(NamedTuple):
    """`scores [T * N, M]` are logits or Q-values of the `branches`, masked where not `legal`.

    `mean` and `log_std` are `[T * N, C]`. `memory` is what to pass after a single row.
    """

    features: Tensor
    scores: Tensor
    legal: Tensor | None
    mean: Tensor
    log_std: Tensor
    memory: Tensor | None
    branches: Branches


class Policy(nn.Module):
    """One group's network. Critics read its `features`, so images and memory are computed once.

    Plain vectors need no weights to become features, and then policy and critic share none.
    `std` is where a Gaussian's deviation starts, unless the head gives that.
    """

    limits: Tensor
    nothing: Tensor

    def __init__(self, spec: Spec, model_config: ModelConfig, std: float = 1.0) -> None:
        super().__init__()
        self.spec, self.model_config = spec, model_config
        self.choices, self.continuous = sum(spec.branches), spec.continuous
        self.squashed = model_config.family == "sac"
        self.register_buffer("limits", torch.from_numpy(spec.limits.copy()), False)
        self.register_buffer("nothing", torch.zeros(0), False)
        self.branches = Branches(spec.branches)
        self.reward_scale = RewardScale()  # of Q-values
        self.encoder = Encoder(
            spec.inputs, model_config.normalize_observations, model_config.own.encoder
        )
        self.size, self.memory_size = self.encoder.size, 0
        self.core = None
        if model_config.memory != "none":
            self.recall = CategoryEncoder(spec.branches) if spec.branches else None
            recalled = self.continuous + (self.recall.size if self.recall else 0)
            self.core = RecurrentCore(
                model_config.memory, self.size + recalled, model_config.memory_size
            )
            self.size += self.core.size
            self.memory_size = self.core.memory_size
        outputs = self.choices + self.continuous * (1 + self.squashed) + model_config.dueling
        self.head = head(model_config, self.size, outputs, gain=0.01)
        if self.continuous and not self.squashed:
            self.log_std = nn.Parameter(torch.full((self.continuous,), math.log(std)))

    def forward(self, inputs: Inputs) -> Output:
        features, memory = self.features(inputs)
        return self.heads(features, inputs.mask, memory)

    def features(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        features = self.encoder.forward(inputs.obs)
        if (core := self.core) is None:
            return features, None
        _, _, first, continuous, discrete, memory = inputs
        assert first is not None and memory is not None
        assert continuous is not None and discrete is not None
        previous = self.executed(continuous)
        if self.recall is not None:
            previous = torch.cat([previous, self.recall.forward(discrete)], dim=1)
        previous = torch.where(first.unsqueeze(1), 0, previous)
        remembered, memory = core.forward(torch.cat([features, previous], dim=1), first, memory)
        # The heads see the present directly too, and need not wait for the core to relay it.
        return torch.cat([features, remembered], dim=1), memory

    def heads(self, features: Tensor, mask: Tensor | None, memory: Tensor | None = None) -> Output:
        scores = out = self.head.forward(features)
        mean = log_std = self.nothing.expand(out.shape[0], 0)
        if self.model_config.dueling:  # Wang et al. 2016
            advantages, value = out.split([self.choices, 1], dim=1)
            scores = self.branches.centered(advantages) + self.share_of(value)
        elif self.continuous and self.squashed:
            scores, mean, log_std = out.split([self.choices, self.continuous, self.continuous], 1)
            log_std = log_std.clamp(*LOG_STD_RANGE)
        elif self.continuous:
            scores, mean = out.split([self.choices, self.continuous], dim=1)
            log_std = self.log_std.expand_as(mean)
        if mask is not None:
            scores = torch.where(mask, scores, ILLEGAL)
        return Output(features, scores, mask, mean, log_std, memory, self.branches)

    def share_of(self, value: Tensor) -> Tensor:
        """The branches' Q-values are summed, so each takes a share of a state's value."""
        return value if self.branches.count == 1 else value / self.branches.count

    def likeliest(self, output: Output) -> tuple[Tensor, Tensor]:
        """The greedy action: `[N, C]` and `[N, K]`."""
        continuous = output.mean.tanh() if self.squashed else output.mean
        return continuous, self.branches.argmax(output.scores)

    def executed(self, continuous: Tensor) -> Tensor:
        """A continuous action as the environment ran it, on our scale."""
        return continuous.clamp(self.limits[0], self.limits[1])

    def log_prob(self, output: Output, continuous: Tensor, discrete: Tensor) -> tuple[Tensor, ...]:
        """An action's log-probability, and the entropy, for each of its parts: `[N, C + K]`.

        A squashed policy's entropy has no closed form, and is estimated from this one action.
        """
        log_probs, entropies = [], []
        if self.continuous and self.squashed:
            raw = continuous.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
            noise = (raw - output.mean) / output.log_std.exp()
            log_probs.append(dist.squash(output.mean, output.log_std, noise)[1])
            entropies.append(-log_probs[0])
        elif self.continuous:
            noise = (continuous - output.mean) / output.log_std.exp()
            log_probs.append(dist.gaussian_log_prob(noise, output.log_std))
            entropies.append(dist.gaussian_entropy(output.log_std))
        if self.choices:
            all_choices = self.branches.log_softmax(output.scores)
            log_probs.append(self.branches.chosen(all_choices, discrete))
            entropies.append(self.branches.entropy(all_choices))
        if len(log_probs) == 1:
            return log_probs[0], entropies[0]
        return torch.cat(log_probs, dim=1), torch.cat(entropies, dim=1)
