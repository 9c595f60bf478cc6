"""Rainbow (Hessel et al. 2018): double Q-learning of categorical values, with noisy weights.

The dueling head, the n-step returns and the priorities are those of `dqn`. Each branch of an
action learns the whole return's distribution.
"""

from typing import Any

from torch import Tensor

from learner import losses
from learner.algorithms.base import Context, Samples
from learner.algorithms.off_policy import ReplayUpdate
from learner.optimizer import ParameterGroup
from learner.statistics import Stats
from policies.networks.layers import noisy_weights
from policies.policy import Inputs

NOISE = ".weight_std", ".bias_std"


class Rainbow(ReplayUpdate):
    settings: Any

    def __init__(self, context: Context, settings: Any) -> None:
        super().__init__(context, settings, target_every=settings.target_every)
        self.policies: Any = self.model.policies

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        """The noise does not decay, or exploring would fade before a first reward is found."""
        noise = [p for name, p in self.model.named_parameters() if name.endswith(NOISE)]
        decayed = ParameterGroup(weight_decay=self.settings.weight_decay)
        return {"main": decayed, "noise": ParameterGroup(noise)}

    def next_value(self, group: str, inputs: Inputs) -> Tensor:
        """`[N, bins]`: the target network's distribution for the online network's choice."""
        policy, target = self.policies[group], self.target.policies[group]
        _, best = policy.greedy(policy.forward(inputs))
        raw = target.head.forward(target.features(inputs)[0])
        return policy.chosen_logits(raw, best).softmax(2).mean(1)

    def bootstrap(self, group: str, reward: Tensor, discount: Tensor, value: Any) -> Tensor:
        bins = self.policies[group].bins
        return bins.project(reward[..., None] + discount[..., None] * bins.support, value)

    def loss(self, group: str, samples: Samples) -> tuple[Tensor, Stats]:
        """Workers explore with noisy weights, and a trained policy plays with their means. Each
        gives other values than the other, so both are fitted.
        """
        policy, target = self.policies[group], samples.target[:, None]
        features, _ = policy.features(samples.inputs)
        logits = policy.chosen_logits(policy.head.forward(features), samples.discrete)
        with noisy_weights():
            noisy = policy.chosen_logits(policy.head.forward(features), samples.discrete)
        both = losses.cross_entropy(logits, target) + losses.cross_entropy(noisy, target)
        q = policy.bins.mean(logits.detach()).mean(1)
        error = q - samples.target @ policy.bins.support
        stats = {"q_loss": error.square(), "q_mean": q, "td_error": error}
        return samples.mean(both.mean(1) / 2, weighted=True), stats
