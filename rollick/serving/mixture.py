"""Mixes a proposed action with exploration, and gives the probability of the result."""

import math
import random
from typing import NamedTuple

import numpy as np
import torch

from policies import action_selection
from policies.action_selection import Choice, Noise
from policies.branches import ILLEGAL
from policies.policy import Output, Policy


class Chance:
    """The service's random numbers, and the `share` of decisions that explore."""

    def __init__(self, share: float, seed: int | None) -> None:
        self.share, self._random = share, random.Random(seed)
        self.noise = Noise(self._random.getrandbits(63))

    def explores(self) -> bool:
        return self._random.random() < self.share


class Proposal(NamedTuple):
    """One row's choice as arrays, and the `logits` that it was drawn from.

    Without those it was certain, unless its probability `is_unknown`.
    """

    choice: Choice
    logits: torch.Tensor | None = None
    is_unknown: bool = False


def propose(policy: Policy, output: Output, greedy: bool, chance: Chance) -> Proposal:
    if greedy:
        return Proposal(_in_arrays(action_selection.greedy(policy, output)))
    if (own := policy.sample(output)) is not None:  # such as by noisy weights
        return Proposal(_in_arrays(Choice(*own)), is_unknown=True)
    choice = action_selection.sample(policy, output, chance.noise)
    return Proposal(_in_arrays(choice), action_selection.logits(policy, output))


def propose_any(policy: Policy, output: Output, chance: Chance) -> Proposal:
    """Each legal action is as likely as the next."""
    choice = action_selection.uniform(policy, output, chance.noise)
    return Proposal(_in_arrays(choice), _equal_logits(output))


def mix(
    policy: Policy, output: Output, proposal: Proposal, chance: Chance
) -> tuple[Choice, float | None, bool]:
    """The action to answer, its probability by either way, and whether it explored."""
    explored, share = chance.explores(), chance.share
    choice = propose_any(policy, output, chance).choice if explored else proposal.choice
    if policy.continuous or proposal.is_unknown:
        return choice, None, explored
    if proposal.logits is None:
        proposed = float(choice.discrete.tolist() == proposal.choice.discrete.tolist())
    else:
        proposed = _probability(output, proposal.logits, choice.discrete)
    if not share:
        return choice, proposed, explored
    if output.legal is None and output.branches.any_combination:
        uniform = 1 / math.prod(policy.spec.branches)
    else:
        uniform = _probability(output, _equal_logits(output), choice.discrete)
    return choice, min((1 - share) * proposed + share * uniform, 1.0), explored


def _probability(output: Output, logits: torch.Tensor, discrete: np.ndarray) -> float:
    return output.branches.probability(logits.double(), torch.from_numpy(discrete)).item()


def _equal_logits(output: Output) -> torch.Tensor:
    return torch.where(output.scores == ILLEGAL, ILLEGAL, 0.0)


def _in_arrays(choice: Choice) -> Choice:
    return Choice(choice.continuous.numpy(), choice.discrete.numpy())
