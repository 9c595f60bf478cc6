"""Turns a policy's output into actions. Illegal choices are never taken.

Call these under `torch.no_grad`. Most work in numpy: on a few dozen rows the cost is in the calls,
and numpy's are several times cheaper than torch's.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from policies import distributions as dist
from policies.branches import ILLEGAL
from policies.policy import Output, Policy

NUMBERS_DRAWN_AHEAD = 2**14

Kind = Literal["uniform", "normal", "gumbel"]


class Choice(NamedTuple):
    """`continuous [N, C]`, unclipped, and `discrete [N, K]`.

    `log_prob [N, C + K]` is there if the choice was drawn from the policy.
    """

    continuous: np.ndarray
    discrete: np.ndarray
    log_prob: np.ndarray | None = None


class Noise:
    """Random numbers from a stream of their own, drawn many steps ahead, as each call is expensive.

    Without a seed they come from torch's global stream, as they are needed.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)
        self._ahead: dict[tuple[str, tuple[int, ...]], list[np.ndarray]] = {}

    def draw(self, kind: Kind, shape: tuple[int, ...]) -> np.ndarray:
        if not (ahead := self._ahead.get((kind, shape))):
            steps = NUMBERS_DRAWN_AHEAD // max(math.prod(shape), 64) if self._generator else 0
            maker = torch.randn if kind == "normal" else torch.rand
            numbers = maker(
                (steps + 1, *shape), generator=self._generator, dtype=torch.float32, device="cpu"
            )
            if kind == "gumbel":
                numbers.clamp_(min=1e-20).log_().neg_().log_().neg_()
            ahead = self._ahead[kind, shape] = list(numbers.numpy())
        return ahead.pop()

    def like(self, kind: Kind, tensor: Tensor) -> Tensor:
        return torch.from_numpy(self.draw(kind, tuple(tensor.shape)))


def _noise_like(kind: Kind, tensor: Tensor) -> Tensor:
    if kind == "normal":
        return torch.randn_like(tensor)
    uniform = torch.rand_like(tensor)
    # At 0 or 1 the Gumbel noise would be infinite.
    return uniform if kind == "uniform" else -(-uniform.clamp(1e-20, 1 - 2**-24).log()).log()


def greedy(policy: Policy, output: Output) -> Choice:
    continuous, discrete = policy.greedy(output)
    return Choice(continuous.numpy(), discrete.numpy())


def sample(
    policy: Policy,
    output: Output,
    noise: Noise,
    temperature: float = 1.0,
    with_log_prob: bool = True,
) -> Choice:
    """A Gaussian for the continuous part, and for each branch a masked softmax (by Gumbel-max).

    Over Q-values, `temperature` is in the environment's reward units. Without `with_log_prob`, a
    squashed action's log-probability, which is expensive, is left out.
    """
    custom = policy.sample(output)
    if custom is None and not policy.branches.any_combination:
        custom = sample_in_torch(policy, output, noise.like)
    if custom is not None:
        return _with_log_prob(policy, output, custom[0].numpy(), custom[1].numpy())
    count, log_probs = output.mean.shape[0], []
    continuous, discrete = _no_actions(count)
    if policy.continuous:
        mean, log_std = output.mean.numpy(), output.log_std.numpy()
        normal = noise.draw("normal", mean.shape)
        continuous = mean + np.exp(log_std) * normal
        log_probs.append(dist.gaussian_log_prob(normal, log_std))
    if policy.choices:
        if policy.has_q_values:
            temperature /= policy.reward_scale.unit.item()
        blocks = output.branches.array_blocks(output.scores)
        if len(blocks) == 1:
            discrete, log_prob = _draw(blocks[0], noise, temperature)
        else:
            drawn = zip(*(_draw(block, noise, temperature) for block in blocks), strict=True)
            discrete, log_prob = (_by_branch(output, arrays) for arrays in drawn)
        log_probs.append(log_prob)
    if policy.squashed and policy.continuous:
        if not with_log_prob:
            return Choice(np.tanh(continuous), discrete)
        return _with_log_prob(policy, output, np.tanh(continuous), discrete)
    joined = log_probs[0] if len(log_probs) == 1 else np.concatenate(log_probs, axis=1)
    return Choice(continuous, discrete, joined)


def sample_in_torch(
    policy: Policy, output: Output, noise: Callable[[Kind, Tensor], Tensor] = _noise_like
) -> tuple[Tensor, Tensor]:
    """What `sample` draws at a temperature of 1, in a form that can be exported.

    Where only some combinations of choices are allowed, it draws among those.
    """
    if (custom := policy.sample(output)) is not None:
        return custom
    continuous, discrete = policy.greedy(output)
    if policy.continuous:
        continuous = output.mean + output.log_std.exp() * noise("normal", output.mean)
        continuous = continuous.tanh() if policy.squashed else continuous
    if policy.choices:
        branches, logits = policy.branches, output.scores
        if policy.has_q_values:
            logits = torch.where(logits == ILLEGAL, ILLEGAL, logits * policy.reward_scale.unit)
        if branches.any_combination:
            return continuous, branches.argmax(logits + noise("gumbel", logits))
        joint = logits[:, branches.combinations + branches.starts].sum(2)
        best, index = (joint + noise("gumbel", joint)).max(1)
        is_legal = best.unsqueeze(1) > ILLEGAL / 2  # a mask may leave none of them
        discrete = torch.where(is_legal, branches.combinations[index], discrete)
    return continuous, discrete


def _with_log_prob(
    policy: Policy, output: Output, continuous: np.ndarray, discrete: np.ndarray
) -> Choice:
    if not policy.has_log_prob:
        return Choice(continuous, discrete)
    log_prob, _ = policy.log_prob(output, torch.from_numpy(continuous), torch.from_numpy(discrete))
    return Choice(continuous, discrete, log_prob.numpy())


def noisy(policy: Policy, output: Output, noise: Noise, deviation: float) -> Choice:
    """The greedy action, with Gaussian noise on its continuous part, cut to the bounds."""
    continuous, discrete, _ = greedy(policy, output)
    continuous = continuous + deviation * noise.draw("normal", continuous.shape)
    return Choice(continuous.clip(*policy.spec.limits), discrete)


def _draw(scores: np.ndarray, noise: Noise, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    """From one block of branches, the choices and their log-probabilities."""
    logits = scores.copy()  # contiguous, which makes the reductions quicker
    logits -= np.maximum.reduce(logits)
    if temperature != 1:
        with np.errstate(over="ignore"):  # an illegal choice may become -inf
            logits /= temperature
    discrete = (logits + noise.draw("gumbel", logits.shape)).argmax(0)
    chosen = logits[discrete, *_every_place(discrete.shape)]
    return discrete, chosen - np.log(np.add.reduce(np.exp(logits)))


def uniform(output: Output, noise: Noise) -> Choice:
    """Any legal action, each as likely as the next."""
    blocks = output.branches.array_blocks(output.scores)
    discrete = _any_legal(output, blocks, noise)
    return Choice(noise.draw("uniform", output.mean.shape) * 2 - 1, discrete)


def epsilon_greedy(policy: Policy, output: Output, epsilon: np.ndarray, noise: Noise) -> Choice:
    """The best legal action, or with probability `epsilon [N, 1]` a uniform legal one."""
    explores = noise.draw("uniform", epsilon.shape) < epsilon
    blocks = output.branches.array_blocks(output.scores)
    best = _by_branch(output, [block.argmax(0) for block in blocks])
    discrete = np.where(explores, _any_legal(output, blocks, noise), best)
    if policy.continuous:
        return Choice(greedy(policy, output).continuous, discrete)
    return Choice(_no_actions(len(best))[0], discrete)


def _any_legal(output: Output, blocks: Sequence[np.ndarray], noise: Noise) -> np.ndarray:
    draws = [noise.draw("uniform", block.shape) for block in blocks]
    if output.legal is not None or not output.branches.even:
        draws = [np.where(b == ILLEGAL, -1, draw) for b, draw in zip(blocks, draws, strict=True)]
    return _by_branch(output, [draw.argmax(0) for draw in draws])


def _by_branch(output: Output, blocks: Sequence[np.ndarray]) -> np.ndarray:
    """A result for each block as one array, `[N, K]`."""
    if len(blocks) == 1:
        return blocks[0]
    return np.concatenate(blocks, axis=1)[:, output.branches.order.numpy()]


@functools.lru_cache(16)
def _no_actions(count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.empty((count, 0), np.float32), np.empty((count, 0), np.int64)


@functools.lru_cache(16)
def _every_place(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    return tuple(np.indices(shape))
