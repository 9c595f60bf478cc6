"""All the networks of a run, and the flat vector in which the acting ones travel."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from policies.critics import Mixer, StateValue, TeamValue, TwinQ
from policies.design import Design, Precision
from policies.encoders import ImageEncoder, VectorEncoder
from policies.errors import UsageError
from policies.layers import Tower
from policies.normalizer import Normalizer
from policies.own import OwnModule
from policies.policy import Output, Policy
from policies.spec import World

VALUE_DRAWS = 16


class Model(nn.Module):
    """A policy for each group, and the critics that the design asks for."""

    def __init__(self, world: World, design: Design, std: float = 1.0) -> None:
        super().__init__()
        self.world, self.design = world, design
        self.policies = {group: Policy(spec, design, std) for group, spec in world.groups.items()}
        self.values: dict[str, StateValue] = {}
        self.twins: dict[str, TwinQ] = {}
        self.team = TeamValue(world, design) if design.team == "critic" else None
        self.mixer = Mixer(world, design) if design.team == "mixer" else None
        for group, policy in self.policies.items():
            if design.family == "sac":
                self.twins[group] = TwinQ(policy, design)
            elif design.family == "actor_critic" and self.team is None:
                self.values[group] = StateValue(policy.size, design)
        # The plain dicts above keep their types and are quick to read; these register them.
        self.policy = nn.ModuleDict(self.policies)
        self.critic = nn.ModuleDict(self.values | self.twins)

    def value(self, group: str, output: Output) -> Tensor:
        """`[N, streams]` in reward units: a critic's value, SAC's soft one, or the best legal Q."""
        if group in self.values:
            return self.values[group].in_reward_units(output.features)
        if group in self.twins:
            twins = self.twins[group]
            # The same draws each time, and for each row, so that a value repeats.
            generator = torch.Generator().manual_seed(0)
            half = torch.randn(VALUE_DRAWS // 2, 1, output.mean.shape[1], generator=generator)
            noises = torch.cat([half, -half]) if half.numel() else half[:1]
            draws = [twins.soft_value(output, twins.log_temperature, x)[0] for x in noises]
            return torch.stack(draws).mean(0).unsqueeze(1)
        return output.scores.amax(0).sum(1, keepdim=True)


def make_policies(world: World, design: Design, precision: Precision) -> dict[str, Policy]:
    """For acting only. `unpack` gives them their weights."""
    policies = {group: Policy(spec, design) for group, spec in world.groups.items()}
    together = nn.ModuleDict(policies)
    set_precision(together, precision, torch.device("cpu"))
    for part in together.modules():
        if isinstance(part, Tower | VectorEncoder):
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
        elif isinstance(part, Tower):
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


def acting_tensors(policies: Iterable[Policy]) -> list[Tensor]:
    """What a worker needs of the policies, in the order of the flat vector."""
    tensors: list[Tensor] = []
    for policy in policies:
        tensors += policy.parameters()
        for module in policy.modules():
            if isinstance(module, Normalizer):
                tensors += [module.scale, module.shift]
            elif isinstance(module, OwnModule):
                tensors += module.buffers()
    return tensors


@torch.no_grad()
def pack(tensors: list[Tensor]) -> np.ndarray:
    return torch.cat([tensor.flatten().float() for tensor in tensors]).cpu().numpy()


def unpack(vector: np.ndarray, tensors: list[Tensor]) -> None:
    start = 0
    for tensor in tensors:
        array = tensor.detach().numpy()
        array[...] = vector[start : (start := start + array.size)].reshape(array.shape)
