"""bc, and what the other algorithms that learn from logs share with it."""

from typing import TYPE_CHECKING, Any

from policies.config import Exploration
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.schema import BcSettings, OfflineSettings, Settings
from rollick.config.types import Maybe, Positive

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update


class CautiousSettings(OfflineSettings):
    """cql and offline_iql"""

    prior_steps: Maybe[Positive] = 10.0
    """An action that n similar steps show must be better by this many typical rewards, over n, to
    be preferred. With none, caution follows only how often an action was taken."""


def _update(context: "Context", settings: BcSettings) -> "Update":
    from learner.algorithms.cloning import BehavioralCloning

    return BehavioralCloning(context, settings.updates_per_step)


def greedy(settings: Settings) -> Exploration:
    return Exploration("greedy")


OFFLINE: dict[str, Any] = {
    "steps": 50_000,
    "envs": 4,
    "unroll": 32,
    "workers": 1,
    "updates_per_step": 1.0,
    "model.hidden": (128, 128),
    "model.activation": "relu",
    "max_grad_norm": 100.0,
    "n_step": 1,
}
OFFLINE_SEQUENCES = {"unroll": 16, "burn_in": 16, "model.hidden": (64,)}
OFFLINE_PIXELS = {"model.hidden": (256,), "minibatch": 64, "lr": 2e-4}

BC = Algorithm(
    settings=BcSettings,
    update=_update,
    data="demonstrations",
    exploration=greedy,
    defaults=Defaults(
        always={"steps": 40_000, "envs": 4, "unroll": 32, "workers": 1, "lr": 2e-3}
        | {"model.hidden": (128, 128), "model.activation": "relu", "max_grad_norm": 10.0},
        memory={"model.hidden": (64,)},
        pixels={"model.hidden": (), "minibatch": 64, "lr": 3e-4},
    ),
)
