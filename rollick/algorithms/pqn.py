"""pqn."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from policies.config import Exploration
from policies.spec import EnvSpec
from rollick.algorithms.q_learning import EpsilonSettings
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.schema import OnPolicySettings, Unused
from rollick.config.types import Proportion

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update


class PqnSettings(EpsilonSettings, OnPolicySettings):
    """pqn"""

    lam: Proportion = 0.65
    """Lambda of the Q(lambda) targets. 0 gives one-step targets."""

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        yield (
            "value_clip value_weight normalize_advantages center_values popart",
            "without a critic",
        )


def _update(context: "Context", settings: PqnSettings) -> "Update":
    from learner.algorithms.pqn import PQN

    return PQN(context, settings)


def _exploration(settings: PqnSettings) -> Exploration:
    return Exploration(
        "epsilon",
        epsilon_start=settings.epsilon_start,
        epsilon_end=settings.epsilon_end,
        epsilon_steps=settings.epsilon_steps,
    )


PQN = Algorithm(
    settings=PqnSettings,
    update=_update,
    data="rollouts",
    head="q",
    exploration=_exploration,
    rounds=True,
    refuses=("continuous",),
    instead="sac or ppo",
    defaults=Defaults(
        always={"envs": 128, "unroll": 32, "epochs": 2, "minibatch": 128, "lr": 5e-4}
        | {"model.hidden": (128, 128), "model.activation": "relu", "model.layer_norm": True}
        | {"max_grad_norm": 10.0},
        grids={"model.hidden": ()},
        memory={"model.hidden": (64,), "minibatch": 512, "epochs": 4},
        pixels={"model.hidden": (), "lr": 2.5e-4},
    ),
)
