"""Turns a policy's output into actions, on any device. Illegal choices are never taken.

Call these under `torch.no_grad`. They define the choice, and `rollout.compiled_inference` makes it
fast on a CPU.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from policies.branches import ILLEGAL, uniform_logits
from policies.config import Exploration
from policies.policy import Output, Policy

NUMBERS_DRAWN_AHEAD = 2**14

Kind = Literal["uniform", "normal", "gumbel"]
# Random numbers of a kind, with the shape and the device of a tensor.
Draw = Callable[[Kind, Tensor], Tensor]


class Choice(NamedTuple):
    """`continuous [N, C]`, unclipped, and `discrete [N, K]`, as tensors or as numpy arrays.

    `log_prob [N, C + K]` is there if the choice was drawn from the policy, and `extras` if the
    policy has any.
    """

    continuous: Any
    discrete: Any
    log_prob: Any = None
    extras: dict[str, Any] | None = None


Select = Callable[[Policy, Output], Choice]


def global_noise(kind: Kind, like: Tensor) -> Tensor:
    """From torch's global stream, in a form that can be exported."""
    if kind == "normal":
        return torch.randn_like(like)
    uniform = torch.rand_like(like)
    return uniform if kind == "uniform" else _gumbel(uniform)


def _gumbel(uniform: Tensor) -> Tensor:
    """At 0 or 1 it would be infinite."""
    return -(-uniform.clamp(1e-20, 1 - 2**-24).log()).log()


class Noise:
    """Random numbers from a stream of their own.

    On a CPU they are drawn many steps ahead, as each call is expensive.
    """

    def __init__(self, seed: int, device: torch.device | None = None) -> None:
        on_gpu = device is not None and device.type == "cuda"
        self._generator = torch.Generator(device if on_gpu else "cpu").manual_seed(seed)
        self._ahead: dict[tuple[str, tuple[int, ...]], list[np.ndarray]] = {}

    def __call__(self, kind: Kind, like: Tensor) -> Tensor:
        if like.is_cpu:
            return torch.from_numpy(self.array(kind, tuple(like.shape)))
        return self._draw(kind, tuple(like.shape), like.device)

    def array(self, kind: Kind, shape: tuple[int, ...]) -> np.ndarray:
        if not (ahead := self._ahead.get((kind, shape))):
            steps = NUMBERS_DRAWN_AHEAD // max(math.prod(shape), 64) + 1
            numbers = self._draw(kind, (steps, *shape), torch.device("cpu"))
            ahead = self._ahead[kind, shape] = list(numbers.numpy())
        return ahead.pop()

    def _draw(self, kind: Kind, shape: tuple[int, ...], device: torch.device) -> Tensor:
        make = torch.randn if kind == "normal" else torch.rand
        numbers = make(shape, generator=self._generator, dtype=torch.float32, device=device)
        return _gumbel(numbers) if kind == "gumbel" else numbers


def selector(
    exploration: Exploration, steps: int, epsilon: Tensor, noise: Draw, with_log_prob: bool
) -> Select:
    """How to choose at the global step `steps`. `epsilon [N, 1]` is each agent's own."""
    if steps < exploration.warmup:
        return partial(uniform, noise=noise)
    if exploration.kind == "greedy":
        return greedy
    if exploration.kind == "gaussian":
        return partial(noisy, noise=noise, deviation=exploration.noise)
    if exploration.kind == "softmax":
        temperature = exploration.temperature
        return partial(sample, noise=noise, temperature=temperature, with_log_prob=with_log_prob)
    return partial(epsilon_greedy, epsilon=epsilon, noise=noise)


def greedy(policy: Policy, output: Output) -> Choice:
    return Choice(*policy.greedy(output))


def sample(
    policy: Policy,
    output: Output,
    noise: Draw = global_noise,
    temperature: float = 1.0,
    with_log_prob: bool = False,
) -> Choice:
    """A Gaussian for the continuous part, and for each branch a masked softmax (by Gumbel-max).

    Over Q-values, `temperature` is in the environment's reward units.
    """
    if (action := policy.sample(output)) is None:
        if policy.has_q_values or temperature != 1:
            output = output._replace(scores=logits(policy, output, temperature))
        continuous = output.mean
        if policy.continuous:
            continuous = continuous + output.log_std.exp() * noise("normal", continuous)
        if policy.squashed:
            continuous = continuous.tanh()
        action = continuous, policy.branches.argmax(output.scores, partial(noise, "gumbel"))
    if with_log_prob and policy.has_log_prob:
        return Choice(*action, policy.log_prob(output, *action)[0])
    return Choice(*action)


def logits(policy: Policy, output: Output, temperature: float = 1.0) -> Tensor:
    """Of the softmax that `sample` draws from. `Branches.probability` takes them."""
    scale = (policy.reward_scale.unit if policy.has_q_values else 1) / temperature
    return torch.where(output.scores == ILLEGAL, ILLEGAL, output.scores * scale)


def noisy(policy: Policy, output: Output, noise: Draw, deviation: float) -> Choice:
    """The greedy action, with Gaussian noise on its continuous part, cut to the bounds."""
    continuous, discrete = policy.greedy(output)
    return Choice(policy.executed(continuous + deviation * noise("normal", continuous)), discrete)


def uniform(policy: Policy, output: Output, noise: Draw) -> Choice:
    """Any legal action, each as likely as the next."""
    discrete = _any_legal(output, noise)
    return Choice(noise("uniform", output.mean) * 2 - 1, discrete)


def epsilon_greedy(policy: Policy, output: Output, epsilon: Tensor, noise: Draw) -> Choice:
    """The best legal action, or with probability `epsilon [N, 1]` a uniform legal one."""
    explores = noise("uniform", epsilon) < epsilon
    continuous, best = policy.greedy(output)
    return Choice(continuous, torch.where(explores, _any_legal(output, noise), best))


def _any_legal(output: Output, noise: Draw) -> Tensor:
    alike = uniform_logits(output.scores != ILLEGAL)
    return output.branches.argmax(alike, partial(noise, "uniform"))
