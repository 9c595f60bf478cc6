"""xqc."""

from typing import TYPE_CHECKING

from rollick.algorithms.q_learning import PIXELS, REPLAY, SEQUENCES
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.schema import ReplaySettings
from rollick.config.types import Bins, Positive, Rate, Steps

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update


class XqcSettings(ReplaySettings):
    """xqc"""

    tau: Rate = 0.005
    """Polyak averaging rate: the fraction by which the target networks move towards the online ones
    at each gradient step."""
    entropy_weight: Positive = 0.01
    """Initial value of the entropy temperature (alpha). It is then learned."""
    actor_every: Steps = 3
    """Gradient steps of the critics for each one of the actor and the temperature."""
    bins: Bins = 101
    """Number of bins of a categorical value."""


def _update(context: "Context", settings: XqcSettings) -> "Update":
    from learner.algorithms.xqc import XQC

    return XQC(context, settings)


XQC = Algorithm(
    settings=XqcSettings,
    update=_update,
    data="replay",
    head="squashed",
    critic="categorical_q",
    refuses=("discrete", "unbounded"),
    instead="sac or ppo",
    defaults=Defaults(
        always=REPLAY
        | {"envs": 4, "unroll": 8, "workers": 1, "replay_size": 1_000_000, "max_grad_norm": 100.0}
        | {"model.hidden": (128, 128), "model.critic_hidden": (128, 128, 128), "minibatch": 128}
        | {"updates_per_step": 1.0, "n_step": 1, "tau": 0.01, "warmup": 2000},
        gpu={"model.hidden": (256,) * 4, "model.critic_hidden": (512,) * 4, "minibatch": 256}
        | {"updates_per_step": 2.0, "tau": 0.005, "lr": 3e-4, "warmup": 5000},
        memory=SEQUENCES | {"envs": 8, "minibatch": 256, "updates_per_step": 1 / 16, "n_step": 3},
        pixels=PIXELS | {"model.hidden": (256,), "n_step": 3},
    ),
)
