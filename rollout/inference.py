"""Runs one group's policy step by step, and keeps its agents' memory."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch

from policies.action_selection import Choice
from policies.config import WORTH_THREADS
from policies.policy import Inputs, Output, Policy
from policies.spec import AGENT_PART
from rollout.envs.base import GroupStep

Select = Callable[[Policy, Output], Choice]


class RecurrentState(NamedTuple):
    """What `N` agents carry from one decision to the next."""

    memory: np.ndarray
    continuous: np.ndarray
    discrete: np.ndarray

    @classmethod
    def blank(cls, policy: Policy, count: int) -> "RecurrentState":
        return cls(
            np.zeros((count, policy.memory_size), np.float32),
            np.zeros((count, policy.continuous), np.float32),
            np.zeros((count, policy.branches.count), np.int64),
        )


def to_inputs(
    obs: dict[str, np.ndarray], mask: np.ndarray | None, first: np.ndarray, state: RecurrentState
) -> Inputs:
    """One row of `N` columns."""
    tensors = {name: torch.from_numpy(array) for name, array in obs.items()}
    legal = None if mask is None else torch.from_numpy(mask)
    if not state.memory.size:
        return Inputs(tensors, legal)
    memory, continuous, discrete = map(torch.from_numpy, state)
    return Inputs(tensors, legal, torch.from_numpy(first), continuous, discrete, memory)


def acting_threads(policies: Iterable[Policy]) -> int:
    """torch's present number of threads, or one for networks too small to gain from more."""
    size = sum(weights.numel() for policy in policies for weights in policy.parameters())
    return torch.get_num_threads() if size >= WORTH_THREADS else 1


class PolicyRunner:
    def __init__(self, policy: Policy, envs: int) -> None:
        agents = len(policy.spec.agents)
        self.policy = policy
        self.forward: Callable[[Inputs], Output] = policy.forward
        self.state = RecurrentState.blank(policy, envs * agents)
        ids = np.tile(np.arange(agents, dtype=np.int32), envs)[:, None]
        self.identity = {AGENT_PART: ids} if agents > 1 else {}

    def choose(self, group_step: GroupStep, select: Select) -> Choice:
        """Call under `torch.no_grad`."""
        inputs = to_inputs(
            group_step.obs | self.identity, group_step.mask, group_step.first, self.state
        )
        output = self.forward(inputs)
        choice = select(self.policy, output)
        if output.memory is not None:
            state = RecurrentState(output.memory.numpy(), choice.continuous, choice.discrete)
            if group_step.present is not None:  # memory advances only on an agent's own turn
                pairs = zip(state, self.state, strict=True)
                state = RecurrentState(
                    *(np.where(group_step.live[:, None], new, old) for new, old in pairs)
                )
            self.state = state
        return choice
