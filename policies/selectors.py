"""Turns a policy's output into actions. Illegal choices are never taken."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from policies import distributions as dist
from policies.policy import Output, Policy

NUMBERS_DRAWN_AHEAD = 2**14


class Action(NamedTuple):
    """`continuous [N, C]`, unclipped, and `discrete [N, K]`.

    `log_prob [N, C + K]` is under the policy's own distribution, where a selector draws from it.
    """

    continuous: Tensor
    discrete: Tensor
    log_prob: Tensor | None = None


class Noise:
    """Random numbers from a stream of their own, drawn many steps ahead, as each call is dear.

    Without a seed they come from torch's global stream, as they are needed.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)
        self._ahead: dict[tuple[str, torch.Size], list[Tensor]] = {}

    def draw(self, kind: Literal["uniform", "normal", "gumbel"], shape: torch.Size) -> Tensor:
        if not (ahead := self._ahead.get((kind, shape))):
            steps = NUMBERS_DRAWN_AHEAD // max(math.prod(shape), 64) if self._generator else 0
            maker = torch.randn if kind == "normal" else torch.rand
            numbers = maker((steps + 1, *shape), generator=self._generator)
            if kind == "gumbel":
                numbers.clamp_(min=1e-20).log_().neg_().log_().neg_()
            ahead = self._ahead[kind, shape] = list(numbers.unbind())
        return ahead.pop()


def greedy(policy: Policy, output: Output) -> Action:
    return Action(output.mean.tanh() if policy.squashed else output.mean, dist.best(output.scores))


def sample(policy: Policy, output: Output, noise: Noise, temperature: float = 1.0) -> Action:
    """A Gaussian for the continuous part, and for each branch a masked softmax (by Gumbel-max)."""
    continuous, log_probs = output.mean, []
    if policy.continuous:
        normal = noise.draw("normal", output.mean.shape)
        if policy.squashed:
            continuous, log_prob = dist.squash(output.mean, output.log_std, normal)
        else:
            continuous = torch.addcmul(output.mean, output.log_std.exp(), normal)
            log_prob = dist.gaussian_log_prob(normal, output.log_std)
        log_probs.append(log_prob)
    if policy.choices:
        logits = output.scores if temperature == 1 else output.scores / temperature
        all_choices = logits.log_softmax(0)
        discrete = dist.best(all_choices + noise.draw("gumbel", all_choices.shape))
        log_probs.append(dist.chosen(all_choices, discrete))
    else:
        discrete = torch.zeros(continuous.shape[0], 0, dtype=torch.long)
    joined = log_probs[0] if len(log_probs) == 1 else torch.cat(log_probs, dim=1)
    return Action(continuous, discrete, joined)


def uniform(output: Output, noise: Noise) -> Action:
    """Any legal action, each as likely as the next."""
    scores = dist.masked(noise.draw("uniform", output.scores.shape), output.legal)
    return Action(noise.draw("uniform", output.mean.shape) * 2 - 1, dist.best(scores))


def epsilon_greedy(output: Output, epsilon: Tensor, noise: Noise) -> Action:
    """The best legal action, or with probability `epsilon [N, 1]` a uniform legal one."""
    explores = noise.draw("uniform", epsilon.shape) < epsilon
    random = dist.masked(noise.draw("uniform", output.scores.shape), output.legal)
    return Action(output.mean, dist.best(torch.where(explores, random, output.scores)))
