"""sac."""

from typing import TYPE_CHECKING

from rollick.algorithms.q_learning import PIXELS, REPLAY, SEQUENCES
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.schema import SacSettings

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update


def _update(context: "Context", settings: SacSettings) -> "Update":
    from learner.algorithms.sac import SAC

    return SAC(context, settings)


SAC = Algorithm(
    settings=SacSettings,
    update=_update,
    data="replay",
    head="squashed",
    critic="twin",
    refuses=("unbounded",),
    defaults=Defaults(
        always=REPLAY
        | {"envs": 8, "unroll": 16, "workers": 1, "model.hidden": (128, 128), "tau": 0.02}
        | {"replay_size": 1_000_000, "max_grad_norm": 100.0},
        continuous={"envs": 4, "unroll": 8, "model.hidden": (256, 256), "updates_per_step": 0.5}
        | {"tau": 0.01, "n_step": 1},
        memory=SEQUENCES
        | {"envs": 8, "model.hidden": (128,), "minibatch": 256}
        | {"updates_per_step": 1 / 16, "n_step": 3},
        pixels=PIXELS | {"model.hidden": (256,), "n_step": 3},
    ),
)
