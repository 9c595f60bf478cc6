"""Copies of a worker's policies on its device, and the choice of actions there."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from policies.branches import ILLEGAL
from policies.config import Exploration, ModelConfig, Precision
from policies.errors import UsageError
from policies.heads import make_policy
from policies.model import acting_tensors, set_precision
from policies.networks.modes import to_evaluation_mode
from policies.policy import Inputs, Output, Policy
from policies.spec import EnvSpec
from rollout.batch import map_arrays
from rollout.envs.base import Envs
from rollout.envs.batched import BatchedEnvs

# `meta` tensors have no values, so tests use them to show that none is read.
DEVICE_TYPES = "cuda", "meta"
# Gives `continuous [N, C]` and `discrete [N, K]`.
Select = Callable[[Policy, Output], tuple[Tensor, Tensor]]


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
        self,
        env_spec: EnvSpec,
        config: ModelConfig,
        precision: Precision,
        device: torch.device,
        seed: int,
    ) -> None:
        self.device = device
        self.policies = {
            group: make_policy(spec, config) for group, spec in env_spec.groups.items()
        }
        together = nn.ModuleDict(self.policies).to(device)
        to_evaluation_mode(together)
        set_precision(together, precision, device)
        self._tensors = acting_tensors(self.policies.values())
        self._generator = torch.Generator(device if device.type == "cuda" else "cpu")
        self._generator.manual_seed(seed)

    @torch.no_grad()
    def load(self, vector: np.ndarray) -> None:
        sizes = [tensor.numel() for tensor in self._tensors]
        pieces = torch.tensor(vector).to(self.device).split(sizes)
        for tensor, piece in zip(self._tensors, pieces, strict=True):
            tensor.copy_(piece.view(tensor.shape))

    def forward_for_host(self, group: str, twin: Policy, inputs: Inputs) -> Output:
        """What `twin`, the same policy on the CPU, would compute."""
        output = self.policies[group].forward(map_arrays(lambda t: t.to(self.device), inputs))
        output = map_arrays(lambda t: t.cpu(), output._replace(branches=None))  # type: ignore[arg-type]
        return output._replace(branches=twin.branches)

    def selector(self, exploration: Exploration, steps: int, places: np.ndarray) -> Select:
        """It draws from the same distribution as `rollout.exploration.selector`."""
        if steps < exploration.warmup:
            return self._uniform
        if exploration.kind == "greedy":
            return lambda policy, output: policy.greedy(output)
        if exploration.kind == "gaussian":
            return partial(self._noisy, exploration.noise)
        if exploration.kind == "softmax":
            return partial(self._sample, exploration.temperature)
        epsilon = torch.from_numpy(exploration.epsilons(steps, places).astype(np.float32)[:, None])
        return partial(self._epsilon_greedy, epsilon.to(self.device))

    def _draw(self, make: Callable[..., Tensor], like: Tensor) -> Tensor:
        return make(like.shape, generator=self._generator, device=self.device)

    def _sample(self, temperature: float, policy: Policy, output: Output) -> tuple[Tensor, Tensor]:
        if (custom := policy.sample(output)) is not None:
            return custom
        continuous = output.mean + output.log_std.exp() * self._draw(torch.randn, output.mean)
        logits = output.scores / temperature
        if policy.has_q_values:
            logits = logits * policy.reward_scale.unit
        gumbel = -(-self._draw(torch.rand, logits).clamp(min=1e-20).log()).log()
        drawn = torch.where(output.scores == ILLEGAL, -torch.inf, logits + gumbel)
        return continuous.tanh() if policy.squashed else continuous, policy.branches.argmax(drawn)

    def _uniform(self, policy: Policy, output: Output) -> tuple[Tensor, Tensor]:
        drawn = torch.where(output.scores == ILLEGAL, -1, self._draw(torch.rand, output.scores))
        return self._draw(torch.rand, output.mean) * 2 - 1, policy.branches.argmax(drawn)

    def _noisy(self, deviation: float, policy: Policy, output: Output) -> tuple[Tensor, Tensor]:
        continuous, discrete = policy.greedy(output)
        noise = deviation * self._draw(torch.randn, continuous)
        return policy.executed(continuous + noise), discrete

    def _epsilon_greedy(
        self, epsilon: Tensor, policy: Policy, output: Output
    ) -> tuple[Tensor, Tensor]:
        continuous, best = policy.greedy(output)
        explores = self._draw(torch.rand, epsilon) < epsilon
        return continuous, torch.where(explores, self._uniform(policy, output)[1], best)


def log_prob_of(
    policy: Policy, output: Output, continuous: Tensor, discrete: Tensor, temperature: float
) -> Tensor:
    """`[N, C + K]`, of an action that was drawn at `temperature`."""
    if temperature != 1:
        scores = torch.where(output.scores == ILLEGAL, ILLEGAL, output.scores / temperature)
        output = output._replace(scores=scores)
    return policy.log_prob(output, continuous, discrete)[0]
