"""sac."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from policies.spec import EnvSpec
from rollick.algorithms.q_learning import PIXELS, REPLAY, SEQUENCES
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.schema import ReplaySettings, Unused
from rollick.config.types import Positive, Rate, Real

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update


class SacSettings(ReplaySettings):
    """sac"""

    tau: Rate = 0.005
    """Polyak averaging rate: the fraction by which the target critics move towards the online ones
    at each gradient step."""
    entropy_weight: Positive = 0.2
    """Initial value of the entropy temperatures (alpha). They are then learned."""
    entropy_share: Annotated[Real, Field(ge=0, lt=1)] = 0.3
    """Target entropy of a discrete branch, as a fraction of the log of its number of legal
    choices."""

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        if not any(spec.branches for spec in env_spec.groups.values()):
            yield "entropy_share", "without discrete actions"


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
