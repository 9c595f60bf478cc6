"""dqn, apex, r2d2, iql, vdn and qmix."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from policies.config import Exploration
from policies.spec import EnvSpec
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.schema import ReplaySettings, RewardedSettings, Unused
from rollick.config.types import Choice, Maybe, Positive, Proportion, Steps

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update


class EpsilonSettings(RewardedSettings):
    """Algorithms that act epsilon-greedily"""

    epsilon_start: Proportion = 1.0
    """Probability of a random action at the first step."""
    epsilon_end: Proportion = 0.05
    """Probability of a random action from `epsilon_steps` on."""
    epsilon_steps: Steps = 1
    """Environment steps over which epsilon falls from `epsilon_start` to `epsilon_end`."""

    def derived_defaults(self) -> dict[str, Any]:
        return super().derived_defaults() | {"epsilon_steps": max(self.steps // 10, 1)}


class QSettings(EpsilonSettings, ReplaySettings):
    """dqn, apex, r2d2, iql, vdn and qmix"""

    double: bool = True
    """Double Q-learning: the online network chooses the next action, and the target network values
    it."""
    dueling: bool = True
    """Dueling network: separate outputs for the state's value and the actions' advantages."""
    huber: bool = False
    """Use the Huber loss in place of the squared error. It gives less weight to rare large errors,
    such as those at an episode's end."""
    lam: Maybe[Proportion] = None
    """Lambda of TD(lambda) targets, over the sequence or, without memory, over `n_step` steps.
    `null` gives n-step targets."""
    target_every: Steps = 200
    """Gradient steps between copies of the online network to the target network."""
    exploration: Choice[Literal["epsilon", "ladder", "softmax"]] = "epsilon"
    """How workers explore. `epsilon` is epsilon-greedy on a schedule. `ladder` gives each
    environment a fixed epsilon, from 0.4 down to 0.4^8. `softmax` samples from a softmax over the
    legal Q-values."""
    temperature: Positive = 1.0
    """Temperature of `softmax` exploration, in the environment's reward units."""

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        why = f"with `exploration` {self.exploration}"
        if self.exploration != "epsilon":
            yield "epsilon_start epsilon_end epsilon_steps", why
        if self.exploration != "softmax":
            yield "temperature", why


def _update(context: "Context", settings: QSettings) -> "Update":
    from learner.algorithms.q_learning import QLearning

    return QLearning(context, settings)


def _team_update(context: "Context", settings: QSettings) -> "Update":
    from learner.algorithms.q_learning import TeamQLearning

    return TeamQLearning(context, settings)


def _exploration(settings: QSettings) -> Exploration:
    return Exploration(
        settings.exploration,
        temperature=settings.temperature,
        epsilon_start=settings.epsilon_start,
        epsilon_end=settings.epsilon_end,
        epsilon_steps=settings.epsilon_steps,
        warmup=settings.warmup,
    )


REPLAY = {"model.activation": "relu", "max_grad_norm": 10.0, "lr_final": 0.1}
SEQUENCES = {"unroll": 16, "burn_in": 4, "minibatch": 512, "updates_per_step": 1 / 64}
PIXELS = {"replay_size": 100_000, "minibatch": 64, "updates_per_step": 1 / 16, "lr": 2e-4}
PIXELS |= {"unroll": 32}  # each block of the replay repeats a stack's older frames

_DQN = Defaults(
    always=REPLAY | {"envs": 16, "unroll": 16, "minibatch": 128, "model.hidden": (128, 128)},
    memory=SEQUENCES | {"envs": 32, "model.hidden": (64,), "target_every": 50},
    pixels=PIXELS | {"model.hidden": (), "target_every": 500, "warmup": 10_000},
)
DQN = Algorithm(
    settings=QSettings,
    update=_update,
    data="replay",
    head="q",
    exploration=_exploration,
    refuses=("continuous",),
    instead="sac or ppo",
    defaults=_DQN,
)

_APEX = {**_DQN.always, "prioritized": True, "exploration": "ladder"}
APEX = replace(DQN, defaults=replace(_DQN, always=_APEX))
R2D2 = replace(DQN, defaults=replace(_DQN, always=_APEX | {"model.memory": "gru"}))

IQL = replace(
    DQN,
    for_teams=True,
    defaults=replace(
        _DQN,
        always={**_DQN.always, "model.memory": "gru", "replay_size": 250_000},
        memory={**_DQN.memory, "burn_in": 0, "minibatch": 256, "updates_per_step": 1 / 32},
    ),
)
VDN = replace(IQL, update=_team_update, team="sum", instead="mappo or sac")
# The mixer amplifies the agents' errors. With a quicker target, they feed back and grow.
_MIXED = replace(VDN.defaults, memory={**VDN.defaults.memory, "target_every": 200})
QMIX = replace(VDN, team="mixer", defaults=_MIXED)
