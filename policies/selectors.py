"""Turns a policy's output into actions. Illegal choices are never taken."""

from typing import NamedTuple

import torch
from torch import Tensor

from policies import distributions as dist
from policies.policy import Output, Policy


class Action(NamedTuple):
    """`continuous [N, C]`, unclipped, and `discrete [N, K]`.

    `log_prob [N, C + K]` is under the policy's own distribution, where a selector draws from it.
    """

    continuous: Tensor
    discrete: Tensor
    log_prob: Tensor | None = None


def greedy(policy: Policy, output: Output) -> Action:
    return Action(output.mean.tanh() if policy.squashed else output.mean, dist.best(output.scores))


def sample(
    policy: Policy, output: Output, generator: torch.Generator | None, temperature: float = 1.0
) -> Action:
    """A Gaussian for the continuous part, and a masked softmax for each branch."""
    continuous, log_probs = output.mean, []
    if policy.continuous:
        noise = torch.randn(output.mean.shape, generator=generator)
        if policy.squashed:
            continuous, log_prob = dist.squash(output.mean, output.log_std, noise)
        else:
            continuous = torch.addcmul(output.mean, output.log_std.exp(), noise)
            log_prob = dist.gaussian_log_prob(noise, output.log_std)
        log_probs.append(log_prob)
    if policy.choices:
        logits = output.scores if temperature == 1 else output.scores / temperature
        all_choices = logits.log_softmax(0)
        discrete = dist.draw(all_choices, generator)
        log_probs.append(dist.chosen(all_choices, discrete))
    else:
        discrete = torch.zeros(len(continuous), 0, dtype=torch.long)
    joined = log_probs[0] if len(log_probs) == 1 else torch.cat(log_probs, dim=1)
    return Action(continuous, discrete, joined)


def uniform(output: Output, generator: torch.Generator | None) -> Action:
    """Any legal action, each as likely as the next."""
    scores = dist.masked(torch.rand(output.scores.shape, generator=generator), output.legal)
    return Action(torch.rand(output.mean.shape, generator=generator) * 2 - 1, dist.best(scores))


def epsilon_greedy(output: Output, epsilon: Tensor, generator: torch.Generator | None) -> Action:
    """The best legal action, or with probability `epsilon [N, 1]` a uniform legal one."""
    explores = torch.rand(epsilon.shape, generator=generator) < epsilon
    noise = dist.masked(torch.rand(output.scores.shape, generator=generator), output.legal)
    return Action(output.mean, dist.best(torch.where(explores, noise, output.scores)))
