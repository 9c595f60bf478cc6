"""ppo, mappo, poca, appo, impala, a2c and a3c."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from policies.spec import EnvSpec
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.schema import OnPolicySettings, Unused
from rollick.config.types import Maybe, Positive, Proportion, Weight

if TYPE_CHECKING:
    from learner.algorithms.base import Context, Update


class ActorCriticSettings(OnPolicySettings):
    """ppo, mappo, poca, nashpg, appo, impala, a2c and a3c"""

    clip: Maybe[Positive] = 0.2
    """PPO's clip range for the probability ratio. `null` gives the plain policy gradient."""
    clip_final: Proportion = 1.0
    """Clip range at the last step, as a fraction of `clip`."""
    clip_each_part: bool = False
    """Clip the probability ratio of each discrete branch and continuous dimension separately,
    instead of that of the joint action."""
    entropy_weight: Weight = 0.01
    """Weight of the entropy bonus at the start of training."""
    entropy_final: Proportion = 0.0
    """Weight of the entropy bonus at the last step, as a fraction of `entropy_weight`."""

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        if self.clip is None:
            yield "clip_final clip_each_part", "without `clip`"
        if self.epochs == 1 and self.lr_schedule != "adaptive":
            yield "target_kl", "with `epochs` 1, unless `lr_schedule` is adaptive"
        if not self.entropy_weight:
            yield "entropy_final", "with `entropy_weight` 0"


def _update(context: "Context", settings: ActorCriticSettings, vtrace: bool = False) -> "Update":
    from learner.algorithms.ppo import PPO

    return PPO(context, settings, vtrace)


def _poca_update(context: "Context", settings: ActorCriticSettings) -> "Update":
    from learner.algorithms.poca import POCA

    return POCA(context, settings)


# The Nature CNN's last layer serves as the hidden one.
_PIXELS = {"model.hidden": (), "envs": 16, "unroll": 32, "lr": 5e-4}

PPO = Algorithm(
    settings=ActorCriticSettings,
    update=_update,
    data="rollouts",
    critic="value",
    rounds=True,
    defaults=Defaults(
        always={"envs": 64, "unroll": 32, "epochs": 6, "minibatch": 256, "lr": 2e-3},
        # Little carries over from one category to the next, so each must be explored for itself.
        categories={"entropy_weight": 0.03},
        continuous={"envs": 32, "unroll": 64, "epochs": 10, "lr": 1e-3, "entropy_weight": 0.0},
        sets={"epochs": 3, "lr": 1e-3},
        # Schedules are long and of one length. With many copies, a batch sees only one phase.
        tables={"envs": 8, "unroll": 256, "epochs": 3, "minibatch": 128, "lr": 1e-3},
        # A sharp policy plays few lines against itself, and never meets the threats in the others.
        boards={"epochs": 2, "lam": 0.8, "entropy_weight": 0.2, "entropy_final": 0.25}
        | {"gamma": 0.9, "model.hidden": ()},
        memory={"epochs": 4, "minibatch": 512},
        pixels=_PIXELS | {"minibatch": 256, "epochs": 3, "clip": 0.1},
    ),
)

# Agents that see only part of the world, and have no memory, go round in circles when greedy.
# Their shared advantage is noisy, and at PPO's batch, rate and horizon that noise sets a ceiling.
_TEAM = {"model.memory": "gru", "envs": 128, "lr": 1e-3, "gamma": 0.97, "center_values": True}
MAPPO = replace(
    PPO,
    critic="none",
    team="critic",
    for_teams=True,
    defaults=replace(
        PPO.defaults,
        always={**PPO.defaults.always, **_TEAM},
        memory={"epochs": 4, "minibatch": 1024},
    ),
)

POCA = replace(
    MAPPO,
    update=_poca_update,
    team="attention",
    defaults=replace(PPO.defaults, always={**PPO.defaults.always, "epochs": 4, "lr": 1e-3}),
)

# Under PopArt only gradient steps raise the values. With few of them the values lag behind rising
# returns, and the critic makes up the gap with false slopes, which the policy then follows.
_FEW_STEPS = {"popart": False}
APPO = replace(
    PPO,
    update=partial(_update, vtrace=True),
    rounds=False,
    defaults=Defaults(
        always=_FEW_STEPS | {"envs": 64, "unroll": 32, "epochs": 2, "minibatch": 256, "lr": 2e-3},
        continuous={"epochs": 4, "lr": 1e-3, "entropy_weight": 0.0},
        memory={"minibatch": 512},
        pixels=_PIXELS | {"minibatch": 256, "epochs": 1, "clip": 0.1},
    ),
)

# Standardised advantages magnify noise once a task is solved, and under lag the policy collapses.
_ONE_STEP = {"envs": 32, "unroll": 16, "clip": None, "minibatch": 2**24, "lr": 2e-3}
_ONE_STEP |= _FEW_STEPS | {"normalize_advantages": False}
# Few steps barely narrow the noise, and where much of it is clipped the mean overshoots.
_ONE_STEP_DEFAULTS = Defaults(always=_ONE_STEP, continuous={"std_start": 0.5}, pixels=_PIXELS)
IMPALA = replace(APPO, defaults=_ONE_STEP_DEFAULTS)
A2C = replace(PPO, defaults=replace(_ONE_STEP_DEFAULTS, always=_ONE_STEP | {"lam": 1.0}))
A3C = replace(A2C, rounds=False, one_rollout=True)
