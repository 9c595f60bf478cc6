"""MA-POCA's critic: attention over the agents that are there. Only the learner holds it."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from policies.config import ModelConfig
from policies.networks.critics import StateValue
from policies.networks.encoders import CategoryEncoder
from policies.networks.mlp import MLP
from policies.networks.sets import UNSEEN
from policies.policy import Policy

HEADS = 4
# Where the critics have no hidden layer to take the width from.
WIDTH = 64


class Embedding(nn.Module):
    """One group's agents as the critic's tokens, with or without their action."""

    def __init__(self, policy: Policy, size: int, width: int) -> None:
        super().__init__()
        sizes, activation = policy.action_sizes, policy.config.activation
        self.choices = CategoryEncoder(sizes) if sizes else None
        action_size = policy.continuous + (self.choices.size if self.choices else 0)
        self.observing = MLP(size, (width,), width, activation, gain=1.0)
        self.acting = MLP(size + action_size, (width,), width, activation, gain=1.0)

    def with_action(self, features: Tensor, continuous: Tensor, discrete: Tensor) -> Tensor:
        chosen = [self.choices.forward(discrete)] if self.choices else []
        return self.acting.forward(torch.cat([features, continuous, *chosen], dim=1))


class TeamAttention(nn.Module):
    """No weight depends on the number of agents or on their order (Cohen et al. 2022).

    Each agent attends to the others, which gives its view of the team. The team's value reads the
    mean of all views, and an agent's baseline its own view, in which the others' tokens have their
    actions. So all baselines take one pass, where a pass for each would cost `A` times as much.

    Tokens are `[N, A, width]`, with all groups side by side, and `there [N, A]` says which count.
    """

    def __init__(
        self, policies: Mapping[str, Policy], sizes: Mapping[str, int], config: ModelConfig
    ) -> None:
        """`sizes` has by group the number of an agent's features."""
        super().__init__()
        width = max(config.for_critics().hidden, default=WIDTH)
        self.width = width = width + -width % HEADS
        self.embeddings = {g: Embedding(policy, sizes[g], width) for g, policy in policies.items()}
        self.groups = nn.ModuleDict(self.embeddings)
        self.query = MLP(width, (), width, config.activation, gain=1.0)
        self.key_value = MLP(width, (), 2 * width, config.activation, gain=1.0)
        self.view = MLP(2 * width, (width,), width, config.activation, gain=1.0)
        nothing_to_pick = dataclasses.replace(next(iter(policies.values())).spec, parts=())
        self.critic = StateValue(width + 1, nothing_to_pick, config)

    def tokens(self, features: Mapping[str, Tensor], rows: int) -> Tensor:
        """From each group's `features [N * A, size]`, where `N` is `rows`."""
        found = [self.embeddings[group].observing.forward(x) for group, x in features.items()]
        return self.side_by_side(found, rows)

    def side_by_side(self, tokens: list[Tensor], rows: int) -> Tensor:
        return torch.cat([one.view(rows, -1, self.width) for one in tokens], dim=1)

    def value_features(self, tokens: Tensor, there: Tensor) -> Tensor:
        """What `critic` takes to give the team's value, `[N, size]`."""
        views = torch.where(there.unsqueeze(2), self._views(tokens, tokens, there), 0)
        count = there.sum(1, keepdim=True).to(views.dtype)
        return torch.cat([views.sum(1) / count.clamp(min=1), count.log1p()], dim=1)

    def baseline_features(self, tokens: Tensor, acting: Tensor, there: Tensor) -> Tensor:
        """What it takes to give each agent's baseline, `[N * A, size]`."""
        views = self._views(tokens, acting, there)
        count = there.sum(1, keepdim=True).to(views.dtype).expand_as(there)
        return torch.cat([views, count.log1p().unsqueeze(2)], dim=2).flatten(0, 1)

    def _views(self, own: Tensor, others: Tensor, there: Tensor) -> Tensor:
        """An agent's view has its token in `own`, and never its token in `others`."""
        rows, agents, width = own.shape
        sees = there.unsqueeze(1) & ~torch.eye(agents, dtype=torch.bool, device=there.device)
        query = self.query.forward(own.flatten(0, 1)).view(rows, agents, HEADS, -1).transpose(1, 2)
        both = self.key_value.forward(others.flatten(0, 1)).view(rows, agents, 2, HEADS, -1)
        key, value = both.permute(2, 0, 3, 1, 4).unbind()
        bias = torch.where(sees, 0, UNSEEN).unsqueeze(1)
        seen = nn.functional.scaled_dot_product_attention(query, key, value, bias)
        seen = torch.where(sees.any(2, keepdim=True), seen.transpose(1, 2).flatten(2), 0)
        joined = torch.cat([own, seen], dim=2).flatten(0, 1)
        return own + self.view.forward(joined).view(rows, agents, width)
