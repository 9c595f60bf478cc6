"""bc."""

from typing import TYPE_CHECKING

from policies.config import Exploration
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.schema import BcSettings

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update


def _update(context: "Context", settings: BcSettings) -> "Update":
    from learner.algorithms.cloning import BehavioralCloning

    return BehavioralCloning(context, settings.updates_per_step)


BC = Algorithm(
    settings=BcSettings,
    update=_update,
    data="demonstrations",
    exploration=lambda settings: Exploration("greedy"),
    defaults=Defaults(
        always={"steps": 40_000, "envs": 4, "unroll": 32, "workers": 1, "lr": 2e-3}
        | {"model.hidden": (128, 128), "model.activation": "relu", "max_grad_norm": 10.0},
        memory={"model.hidden": (64,)},
        pixels={"model.hidden": (), "minibatch": 64, "lr": 3e-4},
    ),
)
