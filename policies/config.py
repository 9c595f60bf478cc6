"""Plain descriptions of the networks, of exploration, and of the weights. No torch here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

HeadKind = Literal["stochastic", "squashed", "deterministic", "q", "categorical_q"]
CriticKind = Literal["none", "value", "twin", "twin_q", "categorical_q"]
Activation = Literal["tanh", "relu"]
Memory = Literal["none", "gru", "lstm", "attention", "custom"]
Team = Literal["none", "critic", "attention", "sum", "mixer"]
Backend = Literal["auto", "torch", "compiled"]
Precision = Literal["auto", "fp32", "bf16"]

# Images from this side up go through the Nature CNN.
NATURE_SIDE = 36
# Images from the first side up are convolved, and up to the second as grids, without a stride.
SMALL_SIDE, GRID_SIDE = 10, 16
# The numbers that stand for each item of a set, and the layers of attention between items.
SET_WIDTH, SET_LAYERS = 32, 2
# Below this many parameters a second thread costs more than it saves.
WORTH_THREADS = 100_000


# The user's modules that the `model` settings name. The others come from their algorithm.
NAMED_MODULES = "encoder", "network", "memory"
BUILT_IN_MEMORIES = "none", "gru", "lstm", "attention"
# A checkpoint of version 1 names a family, which stands for a head and a critic.
FAMILIES = {
    "actor_critic": ("stochastic", "value"),
    "q_learning": ("q", "none"),
    "sac": ("squashed", "twin"),
    "cloning": ("stochastic", "none"),
}


class CustomModules(NamedTuple):
    """What makes the user's own modules, if any."""

    encoder: Callable[[Any], Any] | None = None
    network: Callable[[Any], Any] | None = None
    head: Callable[..., Any] | None = None
    critic: Callable[..., Any] | None = None
    memory: Callable[[int, int], Any] | None = None


@dataclass(frozen=True)
class ModelConfig:
    """With an EnvSpec, all that is needed to build a Model. Checkpoints hold all but `custom`.

    `streams` names the rewards, the environment's first. A "value" critic has an output for each.
    `team` says how the agents are valued together: by a critic on the global state, by one with
    attention over the agents, by the sum of their Q-values, or by a mixer of them. With
    `team_encoder`, the user's encoder reads that state.
    With `clock`, critics also see the episode's step count. Categorical values have `bins`.
    `groups` has, for each group whose networks differ, the fields that do.
    """

    head: HeadKind | Literal["custom"] = "stochastic"
    critic: CriticKind | Literal["custom"] = "value"
    hidden: tuple[int, ...] = (64, 64)
    activation: Activation = "tanh"
    memory: Memory = "none"
    memory_size: int = 64
    memory_window: int = 64
    normalize_observations: bool = True
    streams: tuple[str, ...] = ("env",)
    dueling: bool = False
    team: Team = "none"
    clock: bool = False
    team_encoder: bool = False
    critic_hidden: tuple[int, ...] | None = None
    layer_norm: bool = False
    weight_noise: float = 0.0
    bins: int = 101
    groups: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    custom: CustomModules = field(default=CustomModules(), compare=False)

    def to_data(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "custom"}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "ModelConfig":
        fields = dict(data)
        if "family" in fields:
            fields["head"], critic = FAMILIES[fields.pop("family")]
            fields["critic"] = "none" if fields["team"] == "critic" else critic
        return cls(**fields)

    def of(self, group: str) -> "ModelConfig":
        return replace(self, groups={}, **self.groups.get(group, {}))

    def for_critics(self) -> "ModelConfig":
        hidden = self.hidden if self.critic_hidden is None else self.critic_hidden
        return replace(self, hidden=hidden, weight_noise=0.0)

    @property
    def is_categorical(self) -> bool:
        return "categorical_q" in (self.head, self.critic)

    @property
    def reads_state(self) -> bool:
        """Whether any network sees the environment's global state."""
        return self.team in ("critic", "mixer")

    @property
    def has_memory(self) -> bool:
        return self.memory != "none"


@dataclass(frozen=True)
class Exploration:
    """How workers choose actions. Until the global step reaches `warmup`, they choose uniformly.

    `softmax` draws from the policy, at `temperature`. `epsilon` is epsilon-greedy on a schedule,
    and `ladder` with a fixed epsilon for each environment. `gaussian` adds noise of the deviation
    `noise`, in halves of the range, to the greedy continuous action. `greedy` does not explore.
    """

    kind: Literal["softmax", "epsilon", "ladder", "gaussian", "greedy"] = "softmax"
    temperature: float = 1.0
    epsilon_start: float = 1.0
    epsilon_end: float = 0.05
    epsilon_steps: int = 1
    noise: float = 0.1
    warmup: int = 0

    def __post_init__(self) -> None:
        if self.kind not in (kinds := get_args(self.__annotations__["kind"])):
            raise ValueError(f"An Exploration is one of {kinds}, not {self.kind!r}.")

    def epsilons(self, steps: int, places: np.ndarray) -> np.ndarray:
        """The epsilon of the environments at `places` on the ladder, from 0 to 1."""
        if self.kind == "ladder":  # Horgan et al. 2018
            return 0.4 ** (1 + 7 * places)
        epsilon = np.interp(steps, [0, self.epsilon_steps], [self.epsilon_start, self.epsilon_end])
        return np.full(len(places), epsilon)


class OpponentWeights(NamedTuple):
    """A past policy's Elo rating and weights. `number` tells it from the others."""

    rating: float
    vector: np.ndarray
    number: int = 0


class Game(NamedTuple):
    """Our `result` against the past policy with this `rating` and `number`: 1, a half, or 0."""

    rating: float
    result: float
    number: int = 0


class Weights(NamedTuple):
    """Every policy's parameters and normaliser as one float32 vector.

    `version` counts broadcasts, and `steps` is the global step, which schedules follow.
    """

    version: int
    steps: int
    vector: np.ndarray
    opponent: OpponentWeights | None = None
