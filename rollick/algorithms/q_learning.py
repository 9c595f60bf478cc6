"""dqn, apex, r2d2, iql, vdn and qmix."""

from dataclasses import replace
from typing import TYPE_CHECKING

from policies.config import Exploration
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.schema import QSettings

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update


def _update(context: "Context", settings: QSettings) -> "Update":
    from learner.algorithms.q_learning import QLearning

    return QLearning(context, settings)


def _team_update(context: "Context", settings: QSettings) -> "Update":
    from learner.algorithms.q_learning import TeamQLearning

    return TeamQLearning(context, settings)


def _exploration(settings: QSettings) -> Exploration:
    return Exploration(
        settings.exploration,
        temperature=settings.temperature,
        epsilon_start=settings.epsilon_start,
        epsilon_end=settings.epsilon_end,
        epsilon_steps=settings.epsilon_steps,
        warmup=settings.warmup,
    )


REPLAY = {"model.activation": "relu", "max_grad_norm": 10.0, "lr_final": 0.1}
SEQUENCES = {"unroll": 16, "burn_in": 4, "minibatch": 512, "updates_per_step": 1 / 64}
PIXELS = {"replay_size": 100_000, "minibatch": 64, "updates_per_step": 1 / 16, "lr": 2e-4}
PIXELS |= {"unroll": 32}  # each block of the replay repeats a stack's older frames

_DQN = Defaults(
    always=REPLAY | {"envs": 16, "unroll": 16, "minibatch": 128, "model.hidden": (128, 128)},
    memory=SEQUENCES | {"envs": 32, "model.hidden": (64,), "target_every": 50},
    pixels=PIXELS | {"model.hidden": (), "target_every": 500, "warmup": 10_000},
)
DQN = Algorithm(
    settings=QSettings,
    update=_update,
    data="replay",
    head="q",
    exploration=_exploration,
    refuses=("continuous",),
    instead="sac or ppo",
    defaults=_DQN,
)

_APEX = {**_DQN.always, "prioritized": True, "exploration": "ladder"}
APEX = replace(DQN, defaults=replace(_DQN, always=_APEX))
R2D2 = replace(DQN, defaults=replace(_DQN, always=_APEX | {"model.memory": "gru"}))

IQL = replace(
    DQN,
    defaults=replace(
        _DQN,
        always={**_DQN.always, "model.memory": "gru", "replay_size": 250_000},
        memory={**_DQN.memory, "burn_in": 0, "minibatch": 256, "updates_per_step": 1 / 32},
    ),
)
VDN = replace(IQL, update=_team_update, team="sum", instead="mappo or sac")
QMIX = replace(VDN, team="mixer")
