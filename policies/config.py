"""The shape of the networks, and what travels from the learner to the workers. No torch here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

Family = Literal["actor_critic", "q_learning", "sac", "cloning"]
Activation = Literal["tanh", "relu"]
Memory = Literal["none", "gru", "lstm"]
Team = Literal["none", "critic", "sum", "mixer"]
Precision = Literal["auto", "fp32", "bf16"]

# Images from this side up go through the Nature CNN.
NATURE_SIDE = 36


class CustomModules(NamedTuple):
    """What makes the user's own modules, if any."""

    encoder: Callable[[Any], Any] | None = None
    network: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class ModelConfig:
    """With an EnvSpec, all that is needed to build a Model. Checkpoints hold all but `own`.

    `streams` names the rewards, the environment's first. An actor-critic has a head for each.
    `team` says what judges the agents together: a critic on the global state, the sum of their
    Q-values, or a mixer of them. With `clock`, critics also see the episode's step count.
    """

    family: Family = "actor_critic"
    hidden: tuple[int, ...] = (64, 64)
    activation: Activation = "tanh"
    memory: Memory = "none"
    memory_size: int = 64
    normalize_observations: bool = True
    streams: tuple[str, ...] = ("env",)
    dueling: bool = False
    team: Team = "none"
    clock: bool = False
    own: CustomModules = field(default=CustomModules(), compare=False)

    def to_data(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "own"}

    @property
    def reads_state(self) -> bool:
        """Whether any network sees the environment's global state."""
        return self.team in ("critic", "mixer")

    @property
    def remembered(self) -> int:
        """The numbers that an agent carries from one step to the next."""
        return self.memory_size * {"none": 0, "gru": 1, "lstm": 2}[self.memory]


class OpponentWeights(NamedTuple):
    """A past policy's Elo rating and weights."""

    rating: float
    vector: np.ndarray


class Weights(NamedTuple):
    """Every policy's parameters and normaliser as one float32 vector.

    `version` counts broadcasts, and `steps` is the global step, which schedules follow.
    """

    version: int
    steps: int
    vector: np.ndarray
    opponent: OpponentWeights | None = None
