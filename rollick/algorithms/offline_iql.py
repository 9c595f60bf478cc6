"""offline_iql."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from rollick.algorithms.cloning import (
    OFFLINE,
    OFFLINE_PIXELS,
    OFFLINE_SEQUENCES,
    CautiousSettings,
    greedy,
)
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.types import Rate, Real, Weight

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update


class ImplicitSettings(CautiousSettings):
    """offline_iql"""

    tau: Rate = 0.005
    """Polyak averaging rate: the fraction by which the target networks move towards the online ones
    at each gradient step."""
    expectile: Annotated[Real, Field(ge=0.5, lt=1)] = 0.7
    """A state's value is this expectile of its logged actions' values. 0.5 is their mean, and near
    1 is the best of them."""
    advantage_weight: Weight = 3.0
    """A logged action is cloned with the weight exp(this x its advantage). 0 is plain cloning."""


def _update(context: "Context", settings: ImplicitSettings) -> "Update":
    from learner.algorithms.offline_iql import ImplicitQLearning

    return ImplicitQLearning(context, settings)


OFFLINE_IQL = Algorithm(
    settings=ImplicitSettings,
    update=_update,
    data="offline",
    critic="twin_q",
    exploration=greedy,
    defaults=Defaults(
        always=OFFLINE | {"lr": 1e-3, "tau": 0.01}, memory=OFFLINE_SEQUENCES, pixels=OFFLINE_PIXELS
    ),
)
