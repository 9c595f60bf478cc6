"""An algorithm as a value. Nothing here imports torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from policies.config import CriticKind, Exploration, HeadKind, Team
from rollick.config.schema import Settings

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update
    from policies.networks.critics import Critic
    from policies.policy import Policy

Values = Mapping[str, Any]


@dataclass(frozen=True)
class Defaults:
    """Layers of default settings. Each later one that applies is laid over the earlier ones.

    They apply always, with `device` cuda, with only categories to observe, with a continuous
    action, with a set, with a table's scored rows, with a board, with a small image as a grid, with
    memory, and with large images. `envs` in them is the number of environments over all workers.
    """

    always: Values = field(default_factory=dict)
    categories: Values = field(default_factory=dict)
    continuous: Values = field(default_factory=dict)
    memory: Values = field(default_factory=dict)
    pixels: Values = field(default_factory=dict)
    sets: Values = field(default_factory=dict)
    boards: Values = field(default_factory=dict)
    grids: Values = field(default_factory=dict)
    gpu: Values = field(default_factory=dict)
    tables: Values = field(default_factory=dict)


def _sample(settings: Any) -> Exploration:
    return Exploration(warmup=getattr(settings, "warmup", 0))


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """All that sets one algorithm apart from another. Its settings must suit its `data`."""

    settings: type[Settings]
    update: Callable[["Context", Any], "Update"]
    """Builds the learning rule from a Context and the settings, as a subclass of Update does."""
    data: Literal["rollouts", "replay", "offline", "demonstrations"]
    head: "HeadKind | type[Policy]" = "stochastic"
    critic: "CriticKind | type[Critic]" = "none"
    team: Team = "none"
    for_teams: bool = False
    """A Tuple of spaces is read as several agents, even if they share one reward."""
    exploration: Callable[[Any], Exploration] = _sample
    """How workers choose actions, from the settings. By default they draw from the policy."""
    rounds: bool = False
    """Rollouts are learned from in a fixed order, and not as they arrive, so a seed repeats."""
    one_rollout: bool = False
    """A batch is always one worker's rollout."""
    mixed_strategy: bool = False
    """What it learns is a distribution over actions, so a trained policy is played by sampling."""
    refuses: tuple[Literal["discrete", "continuous", "unbounded"], ...] = ()
    """The kinds of action that it cannot take."""
    instead: str = "ppo"
    """What to advise where it refuses an environment."""
    defaults: Defaults = Defaults()

    @property
    def is_offline(self) -> bool:
        """It learns nothing from its own play, so it needs no environment."""
        return self.data in ("offline", "demonstrations")

    @property
    def allows_training_mode(self) -> bool:
        """On fresh rollouts the learner must compute the very policy that acted."""
        return self.data != "rollouts"
