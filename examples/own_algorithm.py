"""DDPG (Lillicrap et al. 2016), as an algorithm of your own.

    rollick train examples/own_algorithm.py:DDPG Pendulum-v1 --steps 30000

Rollick supplies the workers, the replay, n-step targets, memory, checkpoints and export.
"""

import torch
from pydantic import Field

from rollick import extend


class Settings(extend.ReplaySettings):
    """Every setting of an algorithm with a replay, and three more."""

    tau: float = Field(0.01, gt=0, le=1)
    action_noise: float = Field(0.2, ge=0)
    actor_lr: float = Field(5e-4, gt=0)


class ActionValue(extend.Critic):
    """Q(s, a), from the policy's features and the action."""

    def __init__(self, size, spec, config):
        super().__init__(size, spec, config)
        self.q = self.mlp(size + spec.continuous, 1)

    def forward(self, features, action):
        return self.q(torch.cat([features, action], dim=1)).squeeze(1)

    def value(self, output):
        return self(output.features, output.mean.tanh())

    def output_layers(self):
        return [self.q.last]


class Update(extend.ReplayUpdate):
    def __init__(self, context, settings):
        super().__init__(context, settings, tau=settings.tau)

    def parameter_groups(self):
        """The critics, the encoders and the memory are left in the group `main`."""
        heads = [policy.head for policy in self.model.policies.values()]
        return {"actor": extend.ParameterGroup(heads, lr=self.settings.actor_lr)}

    def next_value(self, group, inputs):
        return self.target.critics[group].value(self.target.for_critic(group, inputs))

    def learn(self, minibatch):
        stats = self.step(self.loss, minibatch, groups=["main"])
        self.step(self.actor_loss, minibatch, groups=["actor"])
        return stats

    def loss(self, group, samples):
        features = self.model.for_critic(group, samples.inputs).features
        q = self.model.critics[group](features, samples.continuous)
        error = q - samples.target
        stats = {"q_loss": error.square(), "q_mean": q, "td_error": error}
        return samples.mean(error.square(), weighted=True), stats

    def actor_loss(self, group, samples):
        output = self.model.for_critic(group, samples.inputs)
        value = self.model.critics[group].value(output)
        # Far out on its tanh, an action gets no gradient and would stay at its bound for good.
        saturation = (output.mean.abs() - 2).relu().square().sum(1)
        return samples.mean(saturation - value), {}


def exploration(settings):
    return extend.Exploration("gaussian", noise=settings.action_noise, warmup=settings.warmup)


DDPG = extend.Algorithm(
    settings=Settings,
    update=Update,
    data="replay",
    head="deterministic",
    critic=ActionValue,
    exploration=exploration,
    refuses=("discrete", "unbounded"),
    defaults=extend.Defaults(
        always={"envs": 4, "unroll": 8, "workers": 1, "updates_per_step": 0.5, "minibatch": 128}
        | {"model.hidden": (128, 128), "model.activation": "relu"}
        | {"lr_final": 0.1, "max_grad_norm": 10.0},
        memory={"unroll": 16, "burn_in": 4, "updates_per_step": 1 / 16},
    ),
)
