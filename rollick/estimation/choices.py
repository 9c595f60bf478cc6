"""What a run's policy or a script would have chosen at each logged step."""

from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from policies import action_selection
from policies.branches import Branches, uniform_logits
from policies.networks.encoders import Encoder
from policies.policy import Inputs, Output, Policy
from rollick.demos.observations import as_given
from rollick.demos.table_scripts import runner_of
from rollick.estimation.logs import SMALLEST_HALF, Logs
from rollout.batch import map_arrays
from rollout.scripts import Script

ROWS_AT_ONCE = 4096


class Choices(NamedTuple):
    """For each row: `features` to fit values on, the action chosen, and the `probability` of
    choosing the logged discrete action.

    Where only one draw of the action is to be had, that is 1 or 0, and right on average.
    """

    features: Tensor
    continuous: Tensor
    discrete: Tensor
    probability: Tensor

    def with_action(self, logs: Logs, continuous: Tensor, discrete: Tensor) -> Tensor:
        """What a Q-function reads: the features, joined with an action for each row.

        An amount beyond all that were logged is read as the nearest of those.
        """
        centre, half = logs.amounts
        amounts = ((continuous - centre) / half).clamp(-1, 1) * (half > SMALLEST_HALF)
        pairs = zip(discrete.T, logs.spec.branches, strict=True)
        one_hot = [torch.nn.functional.one_hot(choice, count) for choice, count in pairs]
        return torch.cat([self.features, amounts, *one_hot], dim=1)


@torch.no_grad()
def of_policy(policy: Policy, logs: Logs, greedy: bool) -> Choices:
    """Its memory follows the logged actions."""
    rows = logs.rows
    previous = rows.continuous.roll(1, 0), rows.discrete.roll(1, 0)
    whole = Inputs(rows.obs, rows.mask, rows.first, *previous)
    # With memory, the episodes run side by side, a step at a time.
    turns = logs.by_step if policy.memory_size else (torch.arange(len(rows.live)),)
    memory, found = torch.zeros(len(logs.starts), policy.memory_size), []
    for some in (some for turn in turns for some in turn.split(ROWS_AT_ONCE)):
        inputs = map_arrays(itemgetter(some), whole)
        output = policy.forward(inputs._replace(memory=memory[logs.episode[some]]))
        if output.memory is not None:
            memory[logs.episode[some]] = output.memory
        found.append(_chosen(policy, output, rows.discrete[some], greedy))
    as_logged = torch.cat(turns).argsort()
    return Choices(*(torch.cat(column)[as_logged] for column in zip(*found, strict=True)))


def _chosen(policy: Policy, output: Output, logged: Tensor, greedy: bool) -> Choices:
    choice = (action_selection.greedy if greedy else action_selection.sample)(policy, output)
    probability = (choice.discrete == logged).all(1).float()
    if policy.choices and not greedy and policy.sample(output) is None:
        probability = policy.branches.probability(action_selection.logits(policy, output), logged)
    return Choices(
        output.features, policy.executed(choice.continuous), choice.discrete, probability
    )


@torch.no_grad()
def of_script(script: Script, logs: Logs, seed: int) -> Choices:
    """It is asked about each episode's rows in turn, and about a final one where values go on."""
    spec, arrays, rows = logs.spec, logs.arrays, logs.rows
    runner = runner_of(script, spec, (seed,))
    continuous, discrete = np.zeros_like(arrays.continuous), np.zeros_like(arrays.discrete)
    is_asked = arrays.live | np.roll(arrays.followed & ~arrays.terminated, 1)
    for row in np.flatnonzero(is_asked).tolist():
        mask = None if arrays.mask is None else arrays.mask[row]
        if script.policy is None:
            continuous[row], discrete[row] = runner.random(mask)
            continue
        if arrays.first[row]:
            instance = runner.begin(spec.agents[0])
        stored = {name: part[row, None] for name, part in arrays.obs.items()}
        (obs,) = as_given(spec, stored, None if mask is None else mask[None])
        continuous[row], discrete[row] = runner.ask(instance, obs, mask)
    probability = torch.from_numpy((discrete == arrays.discrete).all(1)).float()
    chosen = torch.from_numpy(discrete)
    if script.policy is None and spec.branches:
        legal = torch.ones(1, sum(spec.branches), dtype=torch.bool)
        legal = legal.expand(len(rows.live), -1) if rows.mask is None else rows.mask
        alike = uniform_logits(legal)
        branches = Branches(spec.branches, spec.table.combinations if spec.table else ())
        probability = branches.probability(alike, rows.discrete)
        if not branches.any_combination:
            chosen = branches.argmax(alike, torch.rand_like)
    return Choices(_plain_features(logs), torch.from_numpy(continuous), chosen, probability)


def _plain_features(logs: Logs) -> Tensor:
    """Standardised numbers and one-hot categories. Images and sets get an untrained encoder."""
    encoder, rows = Encoder(logs.spec.inputs, normalize=True), logs.rows
    encoder.observe(rows.obs, rows.live)
    chunks = torch.arange(len(rows.live)).split(ROWS_AT_ONCE)
    return torch.cat([encoder.forward(map_arrays(itemgetter(some), rows.obs)) for some in chunks])
