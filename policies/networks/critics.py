"""The networks that judge. Workers never hold them."""

import dataclasses

import torch
from torch import Tensor, nn

from policies import distributions as dist
from policies.config import ModelConfig
from policies.networks.custom import head
from policies.networks.encoders import Encoder, VectorEncoder
from policies.networks.mlp import MLP
from policies.networks.normalizer import Normalizer, RewardScale
from policies.policy import Output, Policy
from policies.spec import CLOCK_PART, EnvSpec, Part

# Returns that hardly vary are not blown up into noise.
SMALLEST_RETURN_VARIANCE = 1e-4
MIXER_SIZE = 32
HYPERNETWORK = (64,)


class Clock(VectorEncoder):
    """The episode's step count, as one more feature for critics."""

    def __init__(self) -> None:
        super().__init__(Part(CLOCK_PART, (), "vector", (1,), "float32"))


class StateValue(nn.Module):
    """`[N, size]` features to `[N, streams]` values, in deviations from the mean return.

    `returns` restores them to the unit of `reward_scale`.
    """

    def __init__(self, size: int, model_config: ModelConfig) -> None:
        super().__init__()
        self.tower = head(
            model_config, size + model_config.clock, len(model_config.streams), gain=1.0
        )
        self.reward_scale = RewardScale(len(model_config.streams))
        self.returns = Normalizer(len(model_config.streams), floor=SMALLEST_RETURN_VARIANCE)

    def forward(self, features: Tensor) -> Tensor:
        return self.tower.forward(features)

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
        self.returns.update(returns, counts)
        last.weight.mul_(torch.where(fitted, self.returns.scale / scale, 1).unsqueeze(1))
        last.bias.copy_(torch.where(fitted, self.returns.forward(bias), last.bias))


class TwinCritics(nn.Module):
    """SAC's two critics. Each takes the continuous action and scores every discrete choice."""

    def __init__(self, policy: Policy, model_config: ModelConfig) -> None:
        super().__init__()
        self.reward_scale = RewardScale()
        sizes = policy.size + model_config.clock + policy.continuous, max(policy.choices, 1)
        self.first, self.second = (
            head(model_config, *sizes, gain=1.0),
            head(model_config, *sizes, gain=1.0),
        )
        # One temperature for the continuous part, if there is one, then one for each branch.
        parts = bool(policy.continuous) + len(policy.spec.branches)
        self.log_temperature = nn.Parameter(torch.zeros(parts))

    def forward(self, features: Tensor, continuous: Tensor, frozen: bool = False) -> Tensor:
        """`[2, N, M]`. With no branches there is one choice."""
        x = torch.cat([features, continuous], dim=1)
        towers = self.first, self.second
        return torch.stack([tower.forward(x, frozen) for tower in towers])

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


class TeamValue(nn.Module):
    """MAPPO's critic: the value of the global state."""

    def __init__(self, env_spec: EnvSpec, model_config: ModelConfig) -> None:
        super().__init__()
        self.encoder = Encoder(state_parts(env_spec), model_config.normalize_observations)
        self.critic = StateValue(self.encoder.size, model_config)


class Mixer(nn.Module):
    """QMIX (Rashid et al. 2018): a team value that never falls when an agent's value rises."""

    def __init__(self, env_spec: EnvSpec, model_config: ModelConfig) -> None:
        super().__init__()
        self.encoder = Encoder(state_parts(env_spec), model_config.normalize_observations)
        self.reward_scale = RewardScale()
        size, agents = self.encoder.size + model_config.clock, len(env_spec.agents)
        self.first = MLP(size, HYPERNETWORK, agents * MIXER_SIZE, "relu", gain=0.3)
        self.rest = MLP(size, HYPERNETWORK, 2 * MIXER_SIZE + 1, "relu", gain=0.1)
        # It starts near the plain sum. At zero, `abs` would pass no gradient for a constant state.
        nn.init.uniform_(self.first.last.bias, 0, 0.5)
        nn.init.constant_(self.rest.last.bias[MIXER_SIZE:-1], 4 / MIXER_SIZE)

    def forward(self, q: Tensor, features: Tensor) -> Tensor:
        """The agents' values `[N, A]` and the state's features to the team's value, `[N]`."""
        first = self.first.forward(features).abs().view(*q.shape, MIXER_SIZE)
        bias, second, value = self.rest.forward(features).split([MIXER_SIZE, MIXER_SIZE, 1], dim=1)
        hidden = nn.functional.elu((q.unsqueeze(2) * first).sum(1) + bias)
        return (hidden * second.abs()).sum(1) + value.squeeze(1)


def state_parts(env_spec: EnvSpec) -> tuple[Part, ...]:
    """The parts of `env.state()`, or else of all the agents' observations side by side."""
    return env_spec.state or tuple(
        dataclasses.replace(
            part,
            name=f"{group}/{part.name}",
            shape=(len(spec.agents) * part.stored_shape[0], *part.stored_shape[1:]),
            sizes=part.sizes * len(spec.agents),
            channels_last=False,
        )
        for group, spec in env_spec.groups.items()
        for part in spec.parts
    )
