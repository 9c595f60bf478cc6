"""td3."""

from typing import TYPE_CHECKING

from policies.config import Exploration
from rollick.algorithms.q_learning import PIXELS, REPLAY, SEQUENCES
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.schema import ReplaySettings
from rollick.config.types import Rate, Steps, Weight

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update


class Td3Settings(ReplaySettings):
    """td3"""

    tau: Rate = 0.005
    """Polyak averaging rate: the fraction by which the target networks move towards the online ones
    at each gradient step."""
    action_noise: Weight = 0.1
    """Standard deviation of the noise that workers add to actions, in halves of their range."""
    target_noise: Weight = 0.2
    """Standard deviation of the noise on the next action in a target, in the same unit."""
    target_noise_clip: Weight = 0.5
    """Largest magnitude of that noise."""
    actor_every: Steps = 2
    """Gradient steps of the critics for each one of the actor."""


def _update(context: "Context", settings: Td3Settings) -> "Update":
    from learner.algorithms.td3 import TD3

    return TD3(context, settings)


def _exploration(settings: Td3Settings) -> Exploration:
    return Exploration("gaussian", noise=settings.action_noise, warmup=settings.warmup)


TD3 = Algorithm(
    settings=Td3Settings,
    update=_update,
    data="replay",
    head="deterministic",
    critic="twin_q",
    exploration=_exploration,
    refuses=("discrete", "unbounded"),
    instead="sac or ppo",
    defaults=Defaults(
        always=REPLAY
        | {"envs": 4, "unroll": 8, "workers": 1, "model.hidden": (256, 256), "tau": 0.01}
        | {"updates_per_step": 0.5, "n_step": 1, "replay_size": 1_000_000, "max_grad_norm": 100.0},
        memory=SEQUENCES
        | {"envs": 8, "model.hidden": (128,), "minibatch": 256}
        | {"updates_per_step": 1 / 16, "n_step": 3},
        pixels=PIXELS | {"model.hidden": (256,), "n_step": 3},
    ),
)
