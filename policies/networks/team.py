"""The networks that value a whole team from the global state. Only the learner holds them."""

import dataclasses
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from policies.config import ModelConfig
from policies.errors import UsageError
from policies.networks.critics import StateValue
from policies.networks.encoders import Encoder
from policies.networks.mlp import MLP
from policies.networks.normalizer import RewardScale
from policies.parts import Part
from policies.spec import AGENT_PART, EnvSpec, Spec

MIXER_SIZE = 32
HYPERNETWORK = (64,)


class AgentEncoders(nn.Module):
    """Encodes each agent's observation on its own, and joins their features."""

    def __init__(self, env_spec: EnvSpec, config: ModelConfig) -> None:
        super().__init__()
        self.specs, normalize = env_spec.groups, config.normalize_observations
        self.encoders = {
            group: Encoder(_whole_view(spec), normalize, config.custom.encoder)
            for group, spec in self.specs.items()
        }
        self.groups = nn.ModuleDict(self.encoders)
        self.size = sum(len(self.specs[g].agents) * one.size for g, one in self.encoders.items())

    def forward(self, state: Mapping[str, Tensor]) -> Tensor:
        features = []
        for group, encoder in self.encoders.items():
            own = encoder.forward(self._by_agent(group, state))
            features.append(own.reshape(-1, len(self.specs[group].agents) * encoder.size))
        return torch.cat(features, dim=1)

    def observe(self, state: Mapping[str, Tensor], counts: Tensor) -> None:
        for group, encoder in self.encoders.items():
            agents = len(self.specs[group].agents)
            encoder.observe(self._by_agent(group, state), counts.repeat_interleave(agents))

    def _by_agent(self, group: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The group's observations side by side, `[N, A * size, ...]`, as `[N * A, size, ...]`."""
        spec = self.specs[group]
        obs = {p.name: state[f"{group}/{p.name}"].reshape(-1, *p.stored_shape) for p in spec.parts}
        some = obs[spec.parts[0].name]
        ids = torch.arange(len(some), device=some.device) % len(spec.agents)
        return obs | {AGENT_PART: ids.unsqueeze(1)}


def _whole_view(spec: Spec) -> list[Part]:
    """All that a critic sees of one agent. It picks nothing."""
    parts = dict.fromkeys([*spec.inputs, *spec.privileged])
    return [dataclasses.replace(part, picked=False, places=0) for part in parts]


def state_encoder(env_spec: EnvSpec, config: ModelConfig) -> Encoder | AgentEncoders:
    """With `team_encoder`, the user's encoder reads `env.state()`, or else each agent's view."""
    has_sets = any(part.kind == "set" for part in env_spec.parts)
    if (config.team_encoder or has_sets) and not env_spec.state:
        return AgentEncoders(env_spec, config)
    if config.team_encoder:
        try:
            return Encoder(env_spec.state, config.normalize_observations, config.custom.encoder)
        except UsageError as error:
            message = f"The team's critic reads env.state() with the built-in encoder: {error}"
            warnings.warn(message, stacklevel=2)
    return Encoder(state_parts(env_spec), config.normalize_observations)


class TeamValue(nn.Module):
    """MAPPO's critic: the value of the global state."""

    def __init__(self, env_spec: EnvSpec, config: ModelConfig) -> None:
        super().__init__()
        self.encoder = state_encoder(env_spec, config)
        spec = dataclasses.replace(
            next(iter(env_spec.groups.values())), parts=state_parts(env_spec)
        )
        self.critic = StateValue(self.encoder.size + config.clock, spec, config)


class Mixer(nn.Module):
    """QMIX (Rashid et al. 2018): a team value that never falls when an agent's value rises."""

    def __init__(self, env_spec: EnvSpec, config: ModelConfig) -> None:
        super().__init__()
        self.encoder = state_encoder(env_spec, config)
        self.reward_scale = RewardScale()
        size, agents = self.encoder.size + config.clock, len(env_spec.agents)
        self.first = MLP(size, HYPERNETWORK, agents * MIXER_SIZE, "relu", gain=1.2)
        self.rest = MLP(size, HYPERNETWORK, 2 * MIXER_SIZE + 1, "relu", gain=0.1)
        # It starts near the plain sum. At zero, `abs` would pass no gradient for a constant state.
        # Values are of about one unit, and smaller first weights would not reach the ELU's bend.
        nn.init.uniform_(self.first.last.bias, 0, 2)
        nn.init.constant_(self.rest.last.bias[MIXER_SIZE:-1], 1 / MIXER_SIZE)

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
            picked=False,
            places=0,
        )
        for group, spec in env_spec.groups.items()
        for part in spec.parts
    )
