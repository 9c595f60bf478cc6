"""All the networks of a run, and the flat vector in which the acting ones travel."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from policies.backends.compiled_normalizer import use_compiled_normalizers
from policies.backends.forms import swap_in_fast_forms
from policies.config import ModelConfig, Precision
from policies.errors import UsageError
from policies.heads import QPolicy, StochasticPolicy, make_policy
from policies.networks.critics import CRITICS, Critic
from policies.networks.encoders import Encoder, ImageEncoder, VectorEncoder
from policies.networks.horizon import HorizonValue
from policies.networks.mlp import MLP
from policies.networks.modes import to_evaluation_mode
from policies.networks.normalizer import ObservationNormalizer, RewardScale
from policies.networks.sets import AnyMLP, mlp_on_features, output_layers
from policies.networks.team import MIXER_SIZE, Mixer, TeamValue
from policies.networks.team_attention import TeamAttention
from policies.parts import Part
from policies.policy import Inputs, Output, Policy
from policies.spec import CLOCK_PART, EnvSpec


class Clock(VectorEncoder):
    """The episode's step count, as one more feature for critics."""

    def __init__(self, legacy: bool) -> None:
        super().__init__(Part(CLOCK_PART, (), "vector", (1,), "float32", legacy=legacy))


class Model(nn.Module):
    """A policy for each group, and the critics that the config asks for.

    Where critics see more than the policy, which is the clock or `privileged` parts, a Q-policy's
    group has a `state_values` network, which adds to its Q-values. A group whose episodes have
    turned out to have a hidden horizon has one of the `horizon_values`, which adds to its values.
    """

    def __init__(self, env_spec: EnvSpec, config: ModelConfig) -> None:
        super().__init__()
        self.env_spec, self.config = env_spec, config
        self.is_compiled = False  # for the networks that are added during a run
        self.policies = {
            group: make_policy(spec, config.of(group)) for group, spec in env_spec.groups.items()
        }
        self.clock = Clock(any(part.legacy for part in env_spec.parts)) if config.clock else None
        self.team: TeamValue | TeamAttention | None = (
            TeamValue(env_spec, config) if config.team == "critic" else None
        )
        self.mixer = Mixer(env_spec, config) if config.team == "mixer" else None
        self.critics: dict[str, Critic] = {}
        self.state_values: dict[str, AnyMLP] = {}
        self.privileged: dict[str, Encoder] = {}
        self.horizon_values: dict[str, HorizonValue] = {}
        self.horizons: dict[str, int] = {}
        for group, policy in self.policies.items():
            config = policy.config
            make, spec = config.custom.critic or CRITICS.get(config.critic), policy.spec
            size = policy.size + config.clock
            if spec.privileged and (make or policy.has_q_values or config.team == "attention"):
                self.privileged[group] = Encoder(spec.privileged, config.normalize_observations)
                size += self.privileged[group].size
            if make:
                self.critics[group] = make(size, spec, config)
            elif policy.has_q_values and size > policy.size:
                self.state_values[group] = mlp_on_features(
                    config.for_critics(), spec, size, 1, 0.01
                )
        if config.team == "attention":
            sizes = {group: self._whole_size(group) + config.clock for group in self.policies}
            self.team = TeamAttention(self.policies, sizes, self.config)
        # The plain dicts above keep their types and are quick to read; these register them.
        self.policy = nn.ModuleDict(self.policies)
        self.critic = nn.ModuleDict(self.critics | self.state_values)
        self.critic_encoder = nn.ModuleDict(self.privileged)
        self.horizon = nn.ModuleDict()
        to_evaluation_mode(self)

    def set_horizon(self, group: str, horizon: int) -> None:
        if group not in self.horizon_values:
            network = HorizonValue(self._whole_size(group)).to(self.policies[group].limits.device)
            if self.is_compiled:
                use_kernels(network)
            self.horizon[group] = self.horizon_values[group] = network
        self.horizons[group] = horizon
        self.horizon_values[group].horizon.fill_(horizon)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for group in self.policies:
            if (horizon := state.get(f"{prefix}horizon.{group}.horizon")) is not None:
                self.set_horizon(group, int(horizon))
        super()._load_from_state_dict(state, prefix, *rest)

    def _whole_size(self, group: str) -> int:
        """The number of `whole_features`, without the clock."""
        policy, privileged = self.policies[group], self.privileged.get(group)
        return policy.size - policy.encoder.item_size + (privileged.size if privileged else 0)

    def whole_features(self, group: str, inputs: Inputs) -> Tensor:
        """What the critics read, without the features of single items."""
        return self.features(group, inputs)[:, self.policies[group].encoder.item_size :]

    def horizon_value(self, group: str, inputs: Inputs) -> Tensor | float:
        """`[N]` in reward units: what a hidden horizon has taken from the value since step 0."""
        if group not in self.horizon_values or CLOCK_PART not in inputs.obs:
            return 0.0
        features = self.whole_features(group, inputs)
        return self.horizon_values[group].forward(features, inputs.obs[CLOCK_PART])

    def observe(self, group: str, obs: Mapping[str, Tensor], counts: Tensor) -> None:
        """Adds the rows of a group's `obs` where `counts [N]` is true to the normalisers."""
        self.policies[group].encoder.observe(obs, counts)
        if group in self.privileged:
            self.privileged[group].observe(obs, counts)
        if self.clock:
            self.clock.observe(obs[CLOCK_PART], counts)

    def set_deviation(self, deviation: float) -> None:
        """Sets the Gaussians whose deviation is a parameter of its own."""
        for policy in self.policies.values():
            if isinstance(policy, StochasticPolicy) and policy.continuous:
                policy.log_std.data.fill_(math.log(deviation))

    def for_critic(self, group: str, inputs: Inputs) -> Output:
        """The policy's output, with the `features` that the group's critic takes."""
        output = self.policies[group].forward(inputs)
        return output._replace(features=self.critic_features(group, output.features, inputs.obs))

    def features(self, group: str, inputs: Inputs) -> Tensor:
        """Those features alone, without the cost of the policy's head."""
        return self.critic_features(group, self.policies[group].features(inputs)[0], inputs.obs)

    def critic_features(self, group: str, features: Tensor, obs: Mapping[str, Tensor]) -> Tensor:
        """A policy's features, and after them what only the group's critic sees."""
        if group in self.privileged:
            features = torch.cat([features, self.privileged[group].forward(obs)], dim=1)
        return self._with_clock(features, obs)

    def _with_clock(self, features: Tensor, obs: Mapping[str, Tensor]) -> Tensor:
        if self.clock is None:
            return features
        return torch.cat([features, self.clock.forward(obs[CLOCK_PART])], dim=1)

    @property
    def state_reader(self) -> TeamValue | Mixer | None:
        """The network that reads the global state, if there is one."""
        return self.team if isinstance(self.team, TeamValue) else self.mixer

    def state_features(self, state: Mapping[str, Tensor]) -> Tensor:
        """What a team's critic or mixer sees of the global state."""
        reader = self.state_reader
        assert reader is not None
        return self._with_clock(reader.encoder.forward(state), state)

    def team_features(self, inputs: Mapping[str, Inputs], there: Tensor) -> Tensor:
        """What a critic with attention sees of the agents that are `there [N, A]`.

        `inputs` are by group, `[N * A, ...]`, in the order of those agents.
        """
        assert isinstance(self.team, TeamAttention)
        features = {group: self.whole_features(group, own) for group, own in inputs.items()}
        return self.team.value_features(self.team.tokens(features, len(there)), there)

    def q_values(self, group: str, inputs: Inputs) -> Tensor:
        """`[N, M]`. What only critics see adds the same to every choice, so acting needs none."""
        if group not in self.state_values:
            return self.policies[group].forward(inputs).scores
        output = self.for_critic(group, inputs)
        return output.scores + output.branches.share(
            self.state_values[group].forward(output.features)
        )

    def has_value(self, group: str) -> bool:
        return group in self.critics or self.policies[group].has_q_values

    def value(self, group: str, inputs: Inputs) -> Tensor:
        """`[N, streams]` in reward units: the critic's value, or else the best legal Q."""
        if critic := self.critics.get(group):
            value = critic.value(self.for_critic(group, inputs))
            value = value.view(len(value), -1) * critic.reward_scale.unit
        else:
            policy = self.policies[group]
            best = policy.branches.max(self.q_values(group, inputs))
            value = best.sum(1, keepdim=True) * policy.reward_scale.unit
        value[:, 0] += self.horizon_value(group, inputs)
        return value

    def q_scale(self, group: str) -> RewardScale:
        """The unit of the Q-values that learn from this group's rewards."""
        policy = self.policies[group]
        owner = policy if policy.has_q_values else self.critics.get(group, policy)
        return (self.mixer or owner).reward_scale

    def q_layers(self, group: str) -> list[nn.Linear]:
        """The layers that give those Q-values."""
        if self.mixer:
            return [self.mixer.rest.last]
        policy, critic = self.policies[group], self.critics.get(group)
        layers = critic.output_layers() if critic else []
        if isinstance(policy, QPolicy):
            layers += output_layers(*filter(None, (policy.head, self.state_values.get(group))))
        return layers

    @torch.no_grad()
    def rescale_q(self, group: str, factor: Tensor) -> None:
        """Multiplies those Q-values by `factor`, so that they mean the same in a new unit."""
        outputs = slice(MIXER_SIZE if self.mixer else 0, None)  # not its hidden layer's biases
        for layer in self.q_layers(group):
            layer.weight[outputs].mul_(factor)
            layer.bias[outputs].mul_(factor)


def make_policies(
    env_spec: EnvSpec, config: ModelConfig, precision: Precision, compiled: bool = False
) -> dict[str, Policy]:
    """For acting only. `unpack` gives them their weights."""
    policies = {g: make_policy(spec, config.of(g)) for g, spec in env_spec.groups.items()}
    together = nn.ModuleDict(policies)
    to_evaluation_mode(together)
    set_precision(together, precision, torch.device("cpu"))
    if compiled:
        use_kernels(together)
    return policies


def set_precision(module: nn.Module, precision: Precision, device: torch.device) -> None:
    """Weights, losses and outputs stay fp32. Without hardware for it, bf16 is far slower."""
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
        torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
        torch.backends.cudnn.allow_tf32 = precision != "fp32"
    else:
        fast = torch.cpu._is_avx512_bf16_supported()
    for part in module.modules():
        if isinstance(part, ImageEncoder):
            part.bf16 = fast and (precision == "bf16" or (precision == "auto" and part.large))
        elif isinstance(part, MLP):
            part.bf16 = fast and precision == "bf16"


def use_kernels(module: nn.Module) -> None:
    """From now on the compiled back end computes the parts of `module` that it has a form for."""
    swap_in_fast_forms(module)
    use_compiled_normalizers(module)
    if isinstance(module, Model):
        module.is_compiled = True


def to_arrays(module: nn.Module) -> dict[str, np.ndarray]:
    return {name: t.cpu().numpy().copy() for name, t in module.state_dict().items()}


def load_arrays(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    try:
        module.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
    except RuntimeError as error:
        raise UsageError(
            "A network cannot change once a run has saved it. Put back its settings or its code, "
            f"or train a new run. {error}"
        ) from None


def acting_tensors(policies: Collection[Policy]) -> list[Tensor]:
    """What a worker needs of the policies, in the order of the flat vector."""
    tensors: list[Tensor] = []
    for policy in policies:
        tensors += policy.parameters()
        for module in policy.modules():
            if isinstance(module, ObservationNormalizer):
                tensors += module.acting_tensors()
            elif not type(module).__module__.startswith("policies."):
                tensors += module.buffers(recurse=False)  # such as a batch norm's statistics
    return tensors + [policy.reward_scale.unit for policy in policies]


def from_version_1(vector: np.ndarray, policies: Collection[Policy]) -> np.ndarray:
    """Such a vector has `-center * scale` in place of each centre, and no limits or reward units.

    Those are taken from `policies`, which must come from the same checkpoint.
    """
    modules = [module for policy in policies for module in policy.modules()]
    normalizers = [module for module in modules if isinstance(module, ObservationNormalizer)]
    centers = {id(normalizer.center) for normalizer in normalizers}
    absent = {id(n.limit) for n in normalizers} | {id(p.reward_scale.unit) for p in policies}
    pieces: list[np.ndarray] = []
    for tensor in acting_tensors(policies):
        if id(tensor) in absent:
            pieces.append(pack([tensor]))
            continue
        piece, vector = np.split(vector, [tensor.numel()])
        pieces.append(-piece / pieces[-1] if id(tensor) in centers else piece)
    return np.concatenate(pieces)


@torch.no_grad()
def pack(tensors: list[Tensor]) -> np.ndarray:
    return torch.cat([tensor.flatten().float() for tensor in tensors]).cpu().numpy()


def unpack(vector: np.ndarray, tensors: list[Tensor]) -> None:
    start = 0
    for tensor in tensors:
        array = tensor.detach().numpy()
        array[...] = vector[start : (start := start + array.size)].reshape(array.shape)
