"""nashpg."""

from dataclasses import replace
from typing import TYPE_CHECKING

from rollick.algorithms.actor_critic import PPO, ActorCriticSettings
from rollick.algorithms.spec import Defaults
from rollick.config.types import Steps, Weight

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update


class NashPGSettings(ActorCriticSettings):
    """nashpg"""

    magnet_weight: Weight = 0.5
    """Weight of the KL divergence from the policy to its magnet, a copy of an earlier policy."""
    magnet_every: Steps = 40
    """Batches between copies of the policy to the magnet."""


def _update(context: "Context", settings: NashPGSettings) -> "Update":
    from learner.algorithms.nashpg import NashPG

    return NashPG(context, settings)


# A discount would change the game, and so its equilibrium.
_ALWAYS = {"envs": 64, "unroll": 32, "epochs": 4, "minibatch": 512, "lr": 1e-3, "gamma": 1.0}
# Learning from the play of an older policy, as with `overlap`, widens the circles.
_ALWAYS |= {"entropy_weight": 0.1, "entropy_final": 0.5, "overlap": False}

NASHPG = replace(
    PPO,
    settings=NashPGSettings,
    update=_update,
    mixed_strategy=True,
    defaults=Defaults(
        always=_ALWAYS | {"model.hidden": (128, 128)},
        continuous={"entropy_weight": 0.0},
        boards={"model.hidden": ()},
        pixels=PPO.defaults.pixels,
    ),
)
