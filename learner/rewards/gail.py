"""GAIL (Ho and Ermon 2016), and its variational form VAIL (Peng et al. 2019).

A discriminator D learns the chance that a step is the demonstrator's, and the reward rises with D.

Such a reward would pay for staying alive, or for ending. So an episode that terminates is taken to
stay at its last step for ever, and to be paid for that (after Kostrikov et al. 2019).
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import softplus

from learner.inputs import batch_mean, mean_where
from learner.replay.dataset import Dataset
from learner.rewards.signal import RewardSignal, Transitions, action_size, action_vector
from policies.networks.layers import initialized
from policies.networks.mlp import MLP
from policies.spec import Spec

BOTTLENECK = 32
MOST_INFORMATION = 0.5
MULTIPLIER_RATE = 5e-4
# The share of the policy's steps that terminate is a mean over about this many minibatches.
ENDS_REMEMBERED = 30
# The least such share that is believed, and the range of the demonstrator's over the policy's.
RAREST_END, END_ODDS = 1e-4, (1e-3, 10.0)
LONGEST_STAY = 1000


@dataclass(frozen=True)
class GailConfig:
    hidden: tuple[int, ...]
    actions: bool
    vail: bool
    form: Literal["positive", "logit"]
    penalty: float
    gamma: float


class Gail(RewardSignal):
    multiplier: Tensor
    own_ends: Tensor

    def __init__(self, spec: Spec, data: Dataset, group: str, config: GailConfig) -> None:
        super().__init__(spec)
        self.data, self.group, self.config, self.read = data, group, config, self.encoder()
        size = self.read.size + action_size(spec) * config.actions
        outputs = 2 * BOTTLENECK if config.vail else 1
        self.tower = MLP(size, config.hidden, outputs, "tanh", gain=0.1)
        shown = data.tensors[group]
        self.shown_ends = mean_where(shown.live, shown.terminated.float())
        self.register_buffer("own_ends", self.shown_ends.clone())
        if config.vail:
            self.judge = initialized(nn.Linear(BOTTLENECK, 1), gain=1.0)
            self.register_buffer("multiplier", torch.zeros(()))

    def reward(self, steps: Transitions) -> Tensor:
        """An end's odds are those of its last step, times how much more often the demonstrator's
        steps terminate than the policy's.
        """
        logit, _ = self._logit(self._inputs(steps.obs, steps.continuous, steps.discrete), False)
        odds = (self.shown_ends / self.own_ends.clamp(min=RAREST_END)).clamp(*END_ODDS)
        stay = self.config.gamma / max(1 - self.config.gamma, 1 / LONGEST_STAY)
        return self._paid(logit) + steps.terminated * stay * self._paid(logit + odds.log())

    def _paid(self, logit: Tensor) -> Tensor:
        """-log(1 - D), or the logit of D."""
        return softplus(logit) if self.config.form == "positive" else logit

    def losses(self, steps: Transitions) -> dict[str, Tensor]:
        change = batch_mean(steps.live, steps.terminated.float() - self.own_ends)
        self.own_ends.add_(change, alpha=1 / ENDS_REMEMBERED)
        shown = self.data.steps(self.group, len(steps.live))
        own = self._inputs(steps.obs, steps.continuous, steps.discrete)
        expert = self._inputs(shown.obs, shown.continuous, shown.discrete)
        logit, kl = self._logit([torch.cat(pair) for pair in zip(own, expert, strict=True)], True)
        own_logit, expert_logit = logit.chunk(2)
        losses = {"discriminator": softplus(own_logit) + softplus(-expert_logit)}
        if self.config.penalty:
            losses["penalty"] = self.config.penalty * self._slope(own, expert)
        if kl is not None:
            excess = kl.view(2, -1).mean(0) - MOST_INFORMATION
            losses["bottleneck"] = self.multiplier.clone() * excess
            rise = batch_mean(steps.live, excess).nan_to_num(0, 0, 0)
            self.multiplier.add_(rise, alpha=MULTIPLIER_RATE).clamp_(min=0)
        return losses

    def _inputs(self, obs: dict[str, Tensor], continuous: Tensor, discrete: Tensor) -> list[Tensor]:
        """Every input as floats, so that two samples can be mixed."""
        action = [action_vector(self.spec, continuous, discrete)] if self.config.actions else []
        return [*self.read.prepare(obs), *action]

    def _logit(
        self, inputs: list[Tensor], noisy: bool, twice: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """With the bottleneck's KL from a unit Gaussian. `twice` allows a second derivative."""
        parts = len(self.read.parts)
        x = torch.cat([self.read.features(inputs[:parts]), *inputs[parts:]], dim=1)
        x = self.tower.plain(x) if twice else self.tower.forward(x)
        if not self.config.vail:
            return x.squeeze(1), None
        mean, log_std = x.chunk(2, dim=1)
        std = log_std.exp()
        code = torch.addcmul(mean, std, torch.randn_like(mean)) if noisy else mean
        kl = (0.5 * (mean.square() + std.square() - 1) - log_std).sum(1)
        return self.judge(code).squeeze(1), kl

    def _slope(self, own: list[Tensor], expert: list[Tensor]) -> Tensor:
        """The squared gradient of the logit over all inputs, between the two samples."""
        share = torch.rand(len(own[0]), device=own[0].device)
        mixes = [
            torch.lerp(a, b, share.view(-1, *[1] * (a.dim() - 1))).detach().requires_grad_()
            for a, b in zip(own, expert, strict=True)
        ]
        with sdpa_kernel(SDPBackend.MATH):  # the fused attention has no second derivative
            logit, _ = self._logit(mixes, noisy=False, twice=True)
        slopes = torch.autograd.grad(logit.sum(), mixes, create_graph=True)
        return torch.cat([slope.flatten(1) for slope in slopes], dim=1).square().sum(1)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        state.setdefault(f"{prefix}own_ends", self.own_ends)  # new in version 3
        super()._load_from_state_dict(state, prefix, *rest)
