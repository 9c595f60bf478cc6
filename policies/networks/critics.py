"""The critics of one group of agents. Only the learner holds them."""

import torch
from torch import Tensor, nn

from policies import distributions as dist
from policies.branches import Branches
from policies.config import ModelConfig
from policies.networks.bins import Bins
from policies.networks.mlp import MLP
from policies.networks.normalizer import Normalizer, RewardScale
from policies.networks.sets import AnyMLP, mlp_on_features, output_layers
from policies.policy import Output
from policies.spec import Spec

# Returns that hardly vary are not blown up into noise.
SMALLEST_RETURN_VARIANCE = 1e-4
VALUE_DRAWS = 16


class Critic(nn.Module):
    """Estimates returns from `size` features: the policy's, then those that only critics see.

    It learns in the unit of its `reward_scale`.
    """

    def __init__(self, size: int, spec: Spec, config: ModelConfig) -> None:
        super().__init__()
        self.config, self._spec, self.size = config.for_critics(), spec, size
        self.reward_scale = RewardScale()

    def mlp(self, inputs: int, outputs: int, gain: float = 1.0, scores: bool = False) -> AnyMLP:
        """A new network as the `model` settings describe it. Its output layer is `last`.

        Its inputs begin with the features. With `scores`, its outputs are the discrete choices'.
        """
        return mlp_on_features(self.config, self._spec, inputs, outputs, gain, scores)

    def value(self, output: Output) -> Tensor:
        """The value of the policy that gave `output`, `[N]`. `agent.value` reports it."""
        raise NotImplementedError(f"{type(self).__name__} needs a method value(self, output).")

    def output_layers(self) -> list[nn.Linear]:
        """The layers to multiply when the unit changes, so that every value keeps its meaning."""
        return []


class StateValue(Critic):
    """`[N, size]` features to `[N, streams]` values, in deviations from the mean return.

    `returns` restores them to the unit of `reward_scale`.
    """

    def __init__(self, size: int, spec: Spec, config: ModelConfig) -> None:
        super().__init__(size, spec, config)
        self.tower = self.mlp(size, len(config.streams))  # checkpoints know it by this name
        self.reward_scale = RewardScale(len(config.streams))
        self.returns = Normalizer(len(config.streams), floor=SMALLEST_RETURN_VARIANCE)

    def forward(self, features: Tensor) -> Tensor:
        return self.tower.forward(features)

    def value(self, output: Output) -> Tensor:
        """This critic has one for each stream: `[N, streams]`."""
        return self.returns.restore(self.forward(output.features))

    def in_reward_units(self, features: Tensor) -> Tensor:
        return self.returns.restore(self.forward(features)) * self.reward_scale.unit

    @torch.no_grad()
    def lift(self, amount: Tensor) -> Tensor:
        """Adds `amount [streams]` to every restored value from now on, and returns it."""
        self.tower.last.bias.add_(amount * self.returns.scale)
        return amount

    @torch.no_grad()
    def observe(self, returns: Tensor, counts: Tensor) -> None:
        """Follows the scale of the returns, and keeps every prediction as it was.

        This is PopArt (van Hasselt et al. 2016).
        """
        last, scale = self.tower.last, self.returns.scale.clone()
        bias = self.returns.restore(last.bias)
        fitted = self.returns.count > 1  # before that, the predictions are not worth keeping
        self.returns.pool(returns, counts)
        last.weight.mul_(torch.where(fitted, self.returns.scale / scale, 1).unsqueeze(1))
        last.bias.copy_(torch.where(fitted, self.returns.forward(bias), last.bias))


class TwinQ(Critic):
    """Two critics. Each takes the continuous action and scores every discrete choice."""

    limits: Tensor

    def __init__(self, size: int, spec: Spec, config: ModelConfig) -> None:
        super().__init__(size, spec, config)
        sizes = size + spec.continuous, max(sum(spec.branches), 1)
        self.first, self.second = self.mlp(*sizes, scores=True), self.mlp(*sizes, scores=True)
        self.branches, self.squashed = Branches(spec.branches), config.head != "stochastic"
        self.register_buffer("limits", torch.from_numpy(spec.limits.copy()), False)

    def forward(self, features: Tensor, continuous: Tensor, frozen: bool = False) -> Tensor:
        """`[2, N, M]`. With no branches there is one choice."""
        x = torch.cat([features, continuous], dim=1)
        return torch.stack([self.first.forward(x, frozen), self.second.forward(x, frozen)])

    def q(self, features: Tensor, continuous: Tensor, discrete: Tensor) -> Tensor:
        """Both critics' values of an action, `[2, N]`."""
        q = self.forward(features, continuous)
        if self.branches.count:
            q = q.gather(2, (discrete + self.branches.starts).expand(2, -1, -1))
        return q.sum(2)

    def value(self, output: Output) -> Tensor:
        """The lesser value of the greedy action."""
        continuous = output.mean.tanh() if self.squashed else output.mean.clamp(*self.limits)
        return self.q(output.features, continuous, output.branches.argmax(output.scores)).amin(0)

    def output_layers(self) -> list[nn.Linear]:
        return output_layers(self.first, self.second)


class TwinCritics(TwinQ):
    """SAC's: with a temperature for the continuous part, if there is one, and for each branch."""

    def __init__(self, size: int, spec: Spec, config: ModelConfig) -> None:
        super().__init__(size, spec, config)
        self.log_temperature = nn.Parameter(torch.zeros(bool(spec.continuous) + len(spec.branches)))

    def soft_value(
        self, output: Output, log_temperature: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The lesser critic's expected Q plus the entropy bonuses, `[N]`, and the entropies.

        The continuous part is drawn with `noise`; the expectation over each branch is exact.
        Gradients reach the policy's `output`, and not the critics.
        """
        continuous, entropies = output.mean, []
        if continuous.shape[1]:
            continuous, log_prob = dist.squash(output.mean, output.log_std, noise)
            entropies.append(-log_prob.sum(1, keepdim=True))
        q = self.forward(output.features, continuous, frozen=True)
        if output.branches.count:
            log_probs = output.branches.log_softmax(output.scores)
            entropies.append(output.branches.entropy(log_probs))
            q = q * log_probs.exp()
        entropy = torch.cat(entropies, dim=1)
        return q.sum(2).amin(0) + entropy @ log_temperature.detach().exp(), entropy

    def value(self, output: Output) -> Tensor:
        """The soft value. The draws are the same each time and for each row, so that it repeats."""
        generator = torch.Generator().manual_seed(0)
        half = torch.randn(VALUE_DRAWS // 2, 1, output.mean.shape[1], generator=generator)
        noises = torch.cat([half, -half]) if half.numel() else half[:1]
        draws = [self.soft_value(output, self.log_temperature, noise)[0] for noise in noises]
        return torch.stack(draws).mean(0)


class CategoricalTwinQ(Critic):
    """Two distributions of the return of a continuous action, from networks with batch norm."""

    def __init__(self, size: int, spec: Spec, config: ModelConfig) -> None:
        super().__init__(size, spec, config)
        sizes = size + spec.continuous, self.config.hidden, config.bins
        self.first = MLP(*sizes, config.activation, gain=1.0, norm="batch")
        self.second = MLP(*sizes, config.activation, gain=1.0, norm="batch")
        self.bins = Bins(config.bins)
        self.normalize_weights()

    def forward(
        self, features: Tensor, continuous: Tensor, frozen: bool = False, live: Tensor | None = None
    ) -> Tensor:
        """Logits, `[2, N, bins]`. With `live`, batch norm takes its statistics from those rows."""
        x = torch.cat([features, continuous], dim=1)
        return torch.stack([net.forward(x, frozen, live) for net in (self.first, self.second)])

    def value(self, output: Output) -> Tensor:
        """The lesser value of the greedy action."""
        return self.bins.mean(self.forward(output.features, output.mean.tanh())).amin(0)

    def normalize_weights(self) -> None:
        self.first.normalize_weights()
        self.second.normalize_weights()


CRITICS: dict[str, type[Critic]] = {
    "value": StateValue,
    "twin": TwinCritics,
    "twin_q": TwinQ,
    "categorical_q": CategoricalTwinQ,
}
