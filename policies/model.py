"""All the networks of a run, and the flat vector in which the acting ones travel."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from policies.config import ModelConfig, Precision
from policies.errors import UsageError
from policies.networks.critics import MIXER_SIZE, Clock, Mixer, StateValue, TeamValue, TwinCritics
from policies.networks.custom import CustomMLP, CustomModule, head
from policies.networks.encoders import ImageEncoder, VectorEncoder
from policies.networks.mlp import MLP
from policies.networks.normalizer import ObservationNormalizer, RewardScale
from policies.policy import Inputs, Policy
from policies.spec import CLOCK_PART, EnvSpec

VALUE_DRAWS = 16


class Model(nn.Module):
    """A policy for each group, and the critics that the design asks for."""

    def __init__(self, env_spec: EnvSpec, model_config: ModelConfig, std: float = 1.0) -> None:
        super().__init__()
        self.env_spec, self.model_config = env_spec, model_config
        self.policies = {
            group: Policy(spec, model_config, std) for group, spec in env_spec.groups.items()
        }
        self.values: dict[str, StateValue] = {}
        self.twin_critics: dict[str, TwinCritics] = {}
        self.timed_values: dict[str, MLP | CustomMLP] = {}
        self.clock = Clock() if model_config.clock else None
        self.team = TeamValue(env_spec, model_config) if model_config.team == "critic" else None
        self.mixer = Mixer(env_spec, model_config) if model_config.team == "mixer" else None
        for group, policy in self.policies.items():
            if model_config.family == "sac":
                self.twin_critics[group] = TwinCritics(policy, model_config)
            elif model_config.family == "actor_critic" and self.team is None:
                self.values[group] = StateValue(policy.size, model_config)
            elif model_config.family == "q_learning" and model_config.clock:
                self.timed_values[group] = head(model_config, policy.size + 1, 1, gain=0.01)
        # The plain dicts above keep their types and are quick to read; these register them.
        self.policy = nn.ModuleDict(self.policies)
        self.critic = nn.ModuleDict(self.values | self.twin_critics | self.timed_values)

    def critic_features(self, features: Tensor, obs: Mapping[str, Tensor]) -> Tensor:
        """A policy's features, with the step count if the critics see it."""
        if self.clock is None:
            return features
        return torch.cat([features, self.clock.forward(obs[CLOCK_PART])], dim=1)

    def state_features(self, state: Mapping[str, Tensor]) -> Tensor:
        """What a team's critic or mixer sees of the global state."""
        reader = self.team or self.mixer
        assert reader is not None
        return self.critic_features(reader.encoder.forward(state), state)

    def q_values(self, group: str, inputs: Inputs) -> Tensor:
        """`[N, M]`. The step count adds the same to every choice, so acting does without it."""
        policy = self.policies[group]
        output = policy.forward(inputs)
        if group not in self.timed_values:
            return output.scores
        value = self.timed_values[group].forward(self.critic_features(output.features, inputs.obs))
        return output.scores + policy.share_of(value)

    def value(self, group: str, inputs: Inputs) -> Tensor:
        """`[N, streams]` in reward units: a critic's value, SAC's soft one, or the best legal Q."""
        policy = self.policies[group]
        if self.model_config.family == "q_learning":
            best = policy.branches.max(self.q_values(group, inputs))
            return best.sum(1, keepdim=True) * policy.reward_scale.unit
        output = policy.forward(inputs)
        output = output._replace(features=self.critic_features(output.features, inputs.obs))
        if group in self.values:
            return self.values[group].in_reward_units(output.features)
        twin_critics = self.twin_critics[group]
        # The same draws each time, and for each row, so that a value repeats.
        generator = torch.Generator().manual_seed(0)
        half = torch.randn(VALUE_DRAWS // 2, 1, output.mean.shape[1], generator=generator)
        noises = torch.cat([half, -half]) if half.numel() else half[:1]
        draws = [
            twin_critics.soft_value(output, twin_critics.log_temperature, x)[0] for x in noises
        ]
        return torch.stack(draws).mean(0).unsqueeze(1) * twin_critics.reward_scale.unit

    def q_scale(self, group: str) -> RewardScale:
        """The unit of the Q-values that learn from this group's rewards."""
        return (self.mixer or self.twin_critics.get(group) or self.policies[group]).reward_scale

    @torch.no_grad()
    def rescale_q(self, group: str, factor: Tensor) -> None:
        """Multiplies those Q-values by `factor`, so that they mean the same in a new unit."""
        if self.mixer:
            layers = [self.mixer.rest.last]
        elif twin_critics := self.twin_critics.get(group):
            layers = [twin_critics.first.last, twin_critics.second.last]
        else:
            heads = self.policies[group].head, self.timed_values.get(group)
            layers = [one.last for one in heads if one]
        outputs = slice(MIXER_SIZE if self.mixer else 0, None)  # not its hidden layer's biases
        for layer in layers:
            layer.weight[outputs].mul_(factor)
            layer.bias[outputs].mul_(factor)


def make_policies(
    env_spec: EnvSpec, model_config: ModelConfig, precision: Precision
) -> dict[str, Policy]:
    """For acting only. `unpack` gives them their weights."""
    policies = {group: Policy(spec, model_config) for group, spec in env_spec.groups.items()}
    together = nn.ModuleDict(policies)
    set_precision(together, precision, torch.device("cpu"))
    for part in together.modules():
        if isinstance(part, MLP | VectorEncoder):
            part.only_acts()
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
            elif isinstance(module, CustomModule):
                tensors += module.buffers()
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
