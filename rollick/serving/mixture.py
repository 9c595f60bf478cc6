"""Mixes a proposed action with exploration, and gives the probability of the result."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from policies import action_selection
from policies.action_selection import Choice, Noise
from policies.branches import ILLEGAL, uniform_logits
from policies.policy import Output, Policy


class Chance:
    """The service's random numbers, and the `share` of decisions that explore."""

    def __init__(self, share: float, seed: int | None) -> None:
        self.share, self._random = share, random.Random(seed)
        self.noise = Noise(self._random.getrandbits(63))

    def explores(self) -> bool:
        return self._random.random() < self.share


class Proposal(NamedTuple):
    """Each row's choice as arrays, and the `logits` that it was drawn from.

    Without those it was certain, unless its probability `is_unknown`.
    """

    choice: Choice
    logits: torch.Tensor | None = None
    is_unknown: bool = False


class Mixed(NamedTuple):
    """For each row: the action to answer, its probability by either way, and if it explored."""

    choice: Choice
    propensities: Sequence[float | None]
    explored: Sequence[bool]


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
    return Proposal(_in_arrays(choice), uniform_logits(output.scores != ILLEGAL))


def mix(policy: Policy, output: Output, proposal: Proposal, chance: Chance) -> Mixed:
    choice, share = proposal.choice, chance.share
    explored = [chance.explores() for _ in range(len(choice.discrete))]
    if any(explored):
        drawn, rows = propose_any(policy, output, chance).choice, np.array(explored)[:, None]
        choice = Choice(
            np.where(rows, drawn.continuous, choice.continuous),
            np.where(rows, drawn.discrete, choice.discrete),
        )
    if policy.continuous or proposal.is_unknown:
        return Mixed(choice, [None] * len(explored), explored)
    if proposal.logits is None:
        pairs = zip(choice.discrete.tolist(), proposal.choice.discrete.tolist(), strict=True)
        proposed = [float(answered == own) for answered, own in pairs]
    else:
        proposed = _probabilities(output, proposal.logits, choice.discrete)
    if not share:
        return Mixed(choice, proposed, explored)
    if output.legal is None and output.branches.any_combination:
        uniform = [1 / math.prod(policy.spec.branches)] * len(explored)
    else:
        uniform = _probabilities(output, uniform_logits(output.scores != ILLEGAL), choice.discrete)
    both = zip(proposed, uniform, strict=True)
    return Mixed(choice, [min((1 - share) * p + share * u, 1.0) for p, u in both], explored)


def _probabilities(output: Output, logits: torch.Tensor, discrete: np.ndarray) -> list[float]:
    return output.branches.probability(logits.double(), torch.from_numpy(discrete)).tolist()


def _in_arrays(choice: Choice) -> Choice:
    return Choice(choice.continuous.numpy(), choice.discrete.numpy())
