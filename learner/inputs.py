"""Views of a batch of tensors as the networks take them."""

import torch
from torch import Tensor

from policies.policy import Inputs
from policies.spec import AGENT_PART
from rollout.batch import Batch, Rows, map_arrays


def policy_inputs(batch: Batch) -> Inputs:
    """All `T + 1` rows, still as `[T + 1, B, A, ...]`. `flat` makes them fit for a policy."""
    obs = batch.obs
    if (agents := batch.first.shape[2]) > 1:
        ids = torch.arange(agents, device=batch.first.device).expand(batch.first.shape)
        obs = obs | {AGENT_PART: ids.unsqueeze(3)}
    if not batch.memory.shape[-1]:
        return Inputs(obs, batch.mask)
    continuous = torch.cat([batch.previous_continuous, batch.continuous])
    discrete = torch.cat([batch.previous_discrete, batch.discrete])
    return Inputs(obs, batch.mask, batch.first, continuous, discrete, batch.memory)


def flat(inputs: Inputs) -> Inputs:
    return map_arrays(lambda tensor: tensor.flatten(0, 2), inputs)


def global_state(rows: Rows) -> dict[str, Tensor]:
    """`[T + 1, B, ...]`, with the parts that `policies.critics.state_parts` names."""
    return rows.state or {
        f"{group}/{name}": part.flatten(2, 3)
        for group, batch in rows.groups.items()
        for name, part in batch.obs.items()
    }


def team_reward(rows: Rows) -> Tensor:
    """`[T, B]`: the sum over all agents."""
    return torch.stack([batch.reward.sum(2) for batch in rows.groups.values()]).sum(0)


def mean_where(live: Tensor, values: Tensor) -> Tensor:
    return torch.where(live, values, 0).sum() / live.sum().clamp(min=1)
