"""rainbow."""

from typing import TYPE_CHECKING

from rollick.algorithms.q_learning import PIXELS, REPLAY, SEQUENCES
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.schema import ReplaySettings
from rollick.config.types import Bins, Positive, Steps, Weight

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update


class RainbowSettings(ReplaySettings):
    """rainbow"""

    dueling: bool = True
    """Dueling network: separate outputs for the state's value and the actions' advantages."""
    target_every: Steps = 200
    """Gradient steps between copies of the online network to the target network."""
    bins: Bins = 51
    """Number of bins of a categorical value."""
    weight_noise: Positive = 0.5
    """Initial noise of the weights after the encoder, by which workers explore. It is divided by
    the square root of a layer's inputs, and then learned."""
    weight_decay: Weight = 0.0
    """Decoupled weight decay, as in AdamW: each gradient step shrinks the weights, but not their
    noise, by this times the learning rate."""


def _update(context: "Context", settings: RainbowSettings) -> "Update":
    from learner.algorithms.rainbow import Rainbow

    return Rainbow(context, settings)


RAINBOW = Algorithm(
    settings=RainbowSettings,
    update=_update,
    data="replay",
    head="categorical_q",
    refuses=("continuous",),
    instead="sac or ppo",
    defaults=Defaults(
        always=REPLAY
        | {"envs": 16, "unroll": 16, "minibatch": 128, "model.hidden": (128, 128)}
        | {"prioritized": True},
        grids={"model.hidden": (128,), "model.layer_norm": True, "weight_decay": 0.2}
        | {"lr": 5e-4, "lr_final": 0.0, "replay_size": 250_000, "target_every": 100}
        | {"weight_noise": 0.1},
        memory=SEQUENCES | {"envs": 32, "model.hidden": (64,), "target_every": 50},
        pixels=PIXELS | {"model.hidden": (256,), "target_every": 500, "warmup": 10_000},
    ),
)
