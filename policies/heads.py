"""The built-in kinds of policy. They differ in what the outputs of the head mean."""

import torch
from torch import Tensor, nn

from policies import distributions as dist
from policies.config import ModelConfig
from policies.networks.bins import Bins
from policies.networks.layers import noisy_weights
from policies.policy import Output, Policy
from policies.spec import Spec

LOG_STD_RANGE = (-5.0, 2.0)


class StochasticPolicy(Policy):
    """A softmax over each branch, and a Gaussian whose deviation does not depend on the state."""

    has_log_prob = True

    def __init__(self, spec: Spec, config: ModelConfig) -> None:
        super().__init__(spec, config)
        if self.continuous:
            self.log_std = nn.Parameter(torch.zeros(self.continuous))

    def split(self, raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self.continuous:
            return raw, (empty := self.empty(raw)), empty
        scores, mean = raw.split([self.choices, self.continuous], dim=1)
        return scores, mean, self.log_std.expand_as(mean)

    def continuous_log_prob(self, output: Output, action: Tensor) -> tuple[Tensor, Tensor]:
        noise = (action - output.mean) / output.log_std.exp()
        return dist.gaussian_log_prob(noise, output.log_std), dist.gaussian_entropy(output.log_std)


class SquashedPolicy(Policy):
    """A softmax over each branch, and the tanh of a Gaussian whose deviation the head gives."""

    squashed = has_log_prob = True

    def output_size(self) -> int:
        return self.choices + 2 * self.continuous

    def split(self, raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self.continuous:
            return raw, (empty := self.empty(raw)), empty
        scores, mean, log_std = raw.split([self.choices, self.continuous, self.continuous], dim=1)
        return scores, mean, log_std.clamp(*LOG_STD_RANGE)

    def continuous_log_prob(self, output: Output, action: Tensor) -> tuple[Tensor, Tensor]:
        """The entropy has no closed form, and is estimated from this one action."""
        noise = (action.clamp(-1 + 1e-6, 1 - 1e-6).atanh() - output.mean) / output.log_std.exp()
        _, log_prob = dist.squash(output.mean, output.log_std, noise)
        return log_prob, -log_prob


class DeterministicPolicy(Policy):
    """The continuous action is the tanh of `mean`, with no noise of its own."""

    squashed = True

    def split(self, raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores, mean = raw.split([self.choices, self.continuous], dim=1)
        return scores, mean, torch.full_like(mean, -torch.inf)


class QPolicy(Policy):
    """A Q-value for each choice. An action's value is the sum over its branches."""

    has_q_values = True

    def output_size(self) -> int:
        return self.choices + self.config.dueling

    def split(self, raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        empty = self.empty(raw)
        if not self.config.dueling:
            return raw, empty, empty
        advantages, value = raw.split([self.choices, 1], dim=1)  # Wang et al. 2016
        if not self.items:  # a mean over a set's rows would depend on its padding
            advantages = self.branches.centered(advantages)
        return advantages + self.branches.share(value), empty, empty


class CategoricalQPolicy(Policy):
    """A distribution of the return for each choice. An action's value is the mean over its
    branches. It samples by drawing the head's noisy weights, and taking the best choice.
    """

    has_q_values = True

    def __init__(self, spec: Spec, config: ModelConfig) -> None:
        super().__init__(spec, config)
        self.bins = Bins(config.bins)

    def outputs_per_choice(self) -> int:
        return self.config.bins

    def output_size(self) -> int:
        return (self.choices + self.config.dueling) * self.config.bins

    def logits(self, raw: Tensor) -> Tensor:
        """`[N, M, bins]`"""
        logits = raw.unflatten(1, (-1, self.config.bins))
        if not self.config.dueling:
            return logits
        advantages, value = logits.split([self.choices, 1], dim=1)
        return advantages + (value if self.items else value - advantages.mean(1, keepdim=True))

    def chosen_logits(self, raw: Tensor, discrete: Tensor) -> Tensor:
        """`[N, K, bins]`, of the choices `discrete [N, K]`."""
        index = (discrete + self.branches.starts).unsqueeze(2)
        return self.logits(raw).gather(1, index.expand(-1, -1, self.config.bins))

    def split(self, raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        empty = self.empty(raw)
        return self.branches.share(self.bins.mean(self.logits(raw))), empty, empty

    def sample(self, output: Output) -> tuple[Tensor, Tensor] | None:
        if not self.config.weight_noise:
            return None
        with noisy_weights():
            return self.greedy(self.heads(output.features, output.legal))


HEADS: dict[str, type[Policy]] = {
    "stochastic": StochasticPolicy,
    "squashed": SquashedPolicy,
    "deterministic": DeterministicPolicy,
    "q": QPolicy,
    "categorical_q": CategoricalQPolicy,
}


def make_policy(spec: Spec, config: ModelConfig) -> Policy:
    return (config.custom.head or HEADS[config.head])(spec, config)
