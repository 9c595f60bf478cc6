"""cql."""

from typing import TYPE_CHECKING

from rollick.algorithms.cloning import (
    OFFLINE,
    OFFLINE_PIXELS,
    OFFLINE_SEQUENCES,
    CautiousSettings,
    greedy,
)
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.types import Steps, Weight

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update


class CqlSettings(CautiousSettings):
    """cql"""

    target_every: Steps = 100
    """Gradient steps between copies of the online network to the target network."""
    conservative_weight: Weight = 1.0
    """Weight of the term that holds down the values of choices that were not logged. 0 is double
    DQN. It multiplies the caution that `prior_steps` sets."""


def _update(context: "Context", settings: CqlSettings) -> "Update":
    from learner.algorithms.cql import CQL

    return CQL(context, settings)


CQL = Algorithm(
    settings=CqlSettings,
    update=_update,
    data="offline",
    head="q",
    exploration=greedy,
    refuses=("continuous",),
    instead="offline_iql",
    defaults=Defaults(
        always=OFFLINE | {"lr": 3e-4}, memory=OFFLINE_SEQUENCES, pixels=OFFLINE_PIXELS
    ),
)
