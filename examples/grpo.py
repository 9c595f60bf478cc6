"""A policy gradient with no critic. It compares episodes from the same start, as GRPO does.

    rollick train examples/grpo.py:GRPO CartPole-v1 --steps 300000

An episode's advantage is how far its return lies above the mean of those with its start, in their
standard deviations (Shao et al. 2024). So an easy start earns no praise, and a hard one no blame.
"""

import torch

from rollick import extend


class Settings(extend.OnPolicySettings):
    clip: float = 0.2


class Update(extend.OnPolicyUpdate):
    def advantage(self, group, batch):
        """Each column of the batch is one whole episode, and neighbours share a start."""
        returns = torch.where(batch.live, batch.reward, 0).sum(0)  # [B, A]
        peers = returns.unflatten(0, (-1, self.settings.episodes_per_start))
        scores = (peers - peers.mean(1, keepdim=True)) / (peers.std(1, keepdim=True) + 1e-8)
        return scores.flatten(0, 1).expand_as(batch.reward)

    def loss(self, group, samples):
        policy = self.model.policies[group]
        output = policy.forward(samples.inputs)
        log_prob, entropy = policy.log_prob(output, samples.continuous, samples.discrete)
        log_ratio = (log_prob - samples.log_prob).sum(1)
        loss = extend.losses.clipped_surrogate(log_ratio, samples.advantage, self.settings.clip)
        return samples.mean(loss), {"entropy": entropy.sum(1)}


GRPO = extend.Algorithm(
    settings=Settings,
    update=Update,
    data="rollouts",
    critic="none",
    rounds=True,
    defaults=extend.Defaults(
        always={
            "episodes_per_start": 4,
            "envs": 16,
            "unroll": 512,  # the longest episode must fit
            "minibatch": 2048,
            "epochs": 4,
            "lr": 2e-3,
        }
    ),
)
