"""Copies of a worker's policies on its device."""

import numpy as np
import torch
from torch import nn

from policies.config import ModelConfig, Precision
from policies.errors import UsageError
from policies.heads import make_policy
from policies.model import acting_tensors, set_precision
from policies.networks.modes import to_evaluation_mode
from policies.spec import EnvSpec
from rollout.envs.base import Envs
from rollout.envs.batched import BatchedEnvs

# `meta` tensors have no values, so tests use them to show that none is read.
DEVICE_TYPES = "cuda", "meta"


def acting_device(asked: str, envs: Envs) -> torch.device | None:
    """None for the CPU. `asked` is the setting `worker_device`."""
    own = envs.simulator.device if isinstance(envs, BatchedEnvs) else None
    if asked != "cpu" and own is not None and own.type in DEVICE_TYPES:
        return torch.device(own)
    if asked == "cuda" and not torch.cuda.is_available():
        raise UsageError(
            "`worker_device` is cuda, but a worker finds no GPU. Set it to auto, or on a cluster "
            "give each worker a share, as with `worker_resources.GPU` 0.25."
        )
    return torch.device("cuda") if asked == "cuda" else None


class DevicePolicies:
    def __init__(
        self, env_spec: EnvSpec, config: ModelConfig, precision: Precision, device: torch.device
    ) -> None:
        self.device = device
        self.policies = {
            group: make_policy(spec, config) for group, spec in env_spec.groups.items()
        }
        together = nn.ModuleDict(self.policies).to(device)
        to_evaluation_mode(together)
        set_precision(together, precision, device)
        self._tensors = acting_tensors(self.policies.values())

    @torch.no_grad()
    def load(self, vector: np.ndarray) -> None:
        sizes = [tensor.numel() for tensor in self._tensors]
        pieces = torch.tensor(vector).to(self.device).split(sizes)
        for tensor, piece in zip(self._tensors, pieces, strict=True):
            tensor.copy_(piece.view(tensor.shape))
