"""Views of a batch of tensors as the networks take them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policies import data_parallel
from policies.policy import Inputs
from policies.spec import AGENT_PART, CLOCK_PART
from rollout.batch import Batch, MultiAgentBatch, leaves, map_arrays

# A batch is valued and shuffled in chunks of this size, so that no whole copy of it is made.
MOST_NUMBERS_AT_ONCE = 2**22


def policy_inputs(batch: Batch) -> Inputs:
    """All `T + 1` rows, still as `[T + 1, B, A, ...]`. `flat` makes them fit for a policy."""
    obs = batch.obs
    if (agents := batch.first.shape[2]) > 1:
        ids = torch.arange(agents, device=batch.first.device).expand(batch.first.shape)
        obs = obs | {AGENT_PART: ids.unsqueeze(3)}
    if not batch.memory.shape[-1]:
        return Inputs(obs, batch.mask, waits=batch.waits)
    continuous = torch.cat([batch.previous_continuous, batch.continuous])
    discrete = torch.cat([batch.previous_discrete, batch.discrete])
    return Inputs(obs, batch.mask, batch.first, continuous, discrete, batch.memory, batch.waits)


def as_samples(tensor: Tensor) -> Tensor:
    """`[T, B, A, ...]` as `[T * B * A, ...]`."""
    return tensor.flatten(0, 2)


def flat(inputs: Inputs) -> Inputs:
    return map_arrays(as_samples, inputs)


def global_state(rows: MultiAgentBatch) -> dict[str, Tensor]:
    """`[T + 1, B, 1, ...]`, with the parts that `policies.networks.team.state_parts` names."""
    state = dict(rows.state)
    if state.keys() <= {CLOCK_PART}:
        for group, batch in rows.groups.items():
            parts = {name: part for name, part in batch.obs.items() if name != CLOCK_PART}
            state |= {f"{group}/{name}": part.flatten(2, 3) for name, part in parts.items()}
    return {name: part.unsqueeze(2) for name, part in state.items()}


class Outcome(NamedTuple):
    """What came of each row, `[T, B, A]`. A team counts as one agent."""

    reward: Tensor
    discount: Tensor
    live: Tensor


def own_outcome(batch: Batch, gamma: float) -> Outcome:
    return Outcome(batch.reward, torch.where(batch.terminated, 0, gamma), batch.live)


def team_outcome(rows: MultiAgentBatch, gamma: float) -> Outcome:
    """A team's reward is the sum over its agents, and it lasts as long as the episode."""
    reward = torch.stack([batch.reward.sum(2) for batch in rows.groups.values()]).sum(0)
    outcome = Outcome(reward, torch.where(rows.terminated, 0, gamma), rows.live)
    return map_arrays(lambda tensor: tensor.unsqueeze(2), outcome)


def in_play(batch: Batch) -> Tensor:
    """Of a team's rows, `[T, B, A]`, those in which an agent chose or its last action went on."""
    return batch.live if batch.waits is None else batch.live | batch.waits[:-1]


def who_is_there(batch: Batch) -> Tensor:
    """Of a team's rows, `[T + 1, B, A]`, those in which an agent counts in the team's value.

    It does if it is still there, or was when a truncation came.
    """
    playing = in_play(batch)
    return torch.cat([playing[:1], batch.first[1:] | (playing & ~batch.terminated)])


def mean_where(live: Tensor, values: Tensor) -> Tensor:
    return torch.where(live, values, 0).sum() / live.sum().clamp(min=1)


def batch_mean(live: Tensor, values: Tensor) -> Tensor:
    """The mean of `values` where `live`, over the samples of all learners. It has no gradient.

    All learners get the same number, and all must ask for it.
    """
    sums = torch.where(live, values.detach(), 0).sum(), live.sum()
    total, count = data_parallel.total("a mean over the batch", *sums)
    return total / count.clamp(min=1)


def sum_of_means(means: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Adds up losses, each given with the `live` of the samples that it is the mean over.

    Among several learners each is weighted by its share of the live samples, so that the learners'
    gradients add up to that of one learner with all their samples.
    """
    terms = [mean for mean, _ in means]
    if data_parallel.current():
        shares = data_parallel.shares(torch.stack([live.sum() for _, live in means]))
        terms = [term * share for term, share in zip(terms, shares, strict=True)]
    return sum(terms[1:], terms[0])


def in_chunks(function: Callable[..., list[Tensor]], *trees: Any) -> list[Tensor]:
    """`function` of samples `[N, ...]`, over `[T, B, A, ...]`, a few columns at a time."""
    tensors = [tensor for tree in trees for tensor in leaves(tree)]
    length, envs, agents = tensors[0].shape[:3]
    size, results = columns_at_once(tensors), []
    for start in range(0, envs, size):
        columns = partial(_samples_of, slice(start, start + size))
        found = function(*(map_arrays(columns, tree) for tree in trees))
        results.append([x.view(length, -1, agents, x.shape[1]) for x in found])
    return [torch.cat(chunks, dim=1) for chunks in zip(*results, strict=True)]


def _samples_of(columns: slice, tensor: Tensor) -> Tensor:
    return as_samples(tensor[:, columns])


def columns_at_once(tensors: list[Tensor]) -> int:
    """How many columns of these `[T, B, ...]` tensors make one chunk."""
    return max(MOST_NUMBERS_AT_ONCE // sum(t.numel() // t.shape[1] for t in tensors), 1)


def split_columns(tensor: Tensor, count: int) -> Tensor:
    """`[T, B, A, ...]` as `[count, N, ...]`: its columns as `count` minibatches."""
    return tensor.unflatten(1, (count, tensor.shape[1] // count)).transpose(0, 1).flatten(1, 3)


def take_rows(tensor: Tensor, axes: int, index: Tensor, shape: Sequence[int]) -> Tensor:
    """The rows at `index` of the first `axes` taken as one, in the given `shape`.

    On a CPU, numpy is several times faster at this.
    """
    if not tensor.is_cpu:
        return tensor.flatten(0, axes - 1).index_select(0, index.flatten()).view(shape)
    array = tensor.numpy()
    array = array.reshape(math.prod(array.shape[:axes]), *array.shape[axes:])
    return torch.from_numpy(array.take(index.numpy(), axis=0).reshape(shape))


def unbind_tree(tree: Any, count: int) -> Sequence[Any]:
    """Tensors `[count, ...]` in tuples and dicts, as `count` such trees."""
    if isinstance(tree, Tensor):
        return tree.unbind()
    if not tree:
        return [tree] * count
    children = tree.values() if isinstance(tree, dict) else tree
    rows = zip(*(unbind_tree(child, count) for child in children), strict=True)
    return [
        dict(zip(tree, r, strict=True)) if isinstance(tree, dict) else tree._make(r) for r in rows
    ]
