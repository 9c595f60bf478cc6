"""Arguments of an environment that are drawn afresh for each episode: domain randomisation."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


class Draw:
    def draw(self, rng: np.random.Generator) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Uniform(Draw):
    low: float
    high: float

    def __post_init__(self) -> None:
        numbers = all(type(x) in (int, float) and math.isfinite(x) for x in (self.low, self.high))
        if not numbers or self.low > self.high:
            raise ValueError("a range is two numbers, as [lowest, highest]")

    def draw(self, rng: np.random.Generator) -> Any:
        return rng.uniform(self.low, self.high)


class LogUniform(Uniform):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low <= 0:
            raise ValueError("a logarithmic range lies above 0")

    def draw(self, rng: np.random.Generator) -> Any:
        return math.exp(rng.uniform(math.log(self.low), math.log(self.high)))


class Integers(Uniform):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low % 1 or self.high % 1:
            raise ValueError("a range of integers has whole numbers as its ends")

    def draw(self, rng: np.random.Generator) -> Any:
        return int(rng.integers(int(self.low), int(self.high), endpoint=True))


@dataclass(frozen=True)
class OneOf(Draw):
    values: list[Any]

    def __post_init__(self) -> None:
        if type(self.values) is not list or not self.values:
            raise ValueError("a choice is a list of values, as [a, b]")

    def draw(self, rng: np.random.Generator) -> Any:
        return self.values[rng.integers(len(self.values))]


def has_draws(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return any(map(has_draws, value.values() if type(value) is dict else value))
    return isinstance(value, Draw)


def drawn(args: dict[str, Any]) -> dict[str, Any]:
    """The draws follow from numpy's global generator, which a Pool seeds for each environment."""
    if not has_draws(args):
        return args
    # An environment that uses the global generator must not get these numbers again.
    return _drawn(args, np.random.default_rng(np.random.randint(2**31)))


def _drawn(value: Any, rng: np.random.Generator) -> Any:
    if type(value) is dict:
        return {key: _drawn(item, rng) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_drawn(item, rng) for item in value)
    return _drawn(value.draw(rng), rng) if isinstance(value, Draw) else value
