"""Random network distillation (Burda et al. 2019).

The reward is the error in predicting a fixed random network at the next observation. It is small
only where the agent has often been.
"""

from torch import Tensor

from learner.rewards.signal import RewardSignal, Transitions
from policies.networks.mlp import MLP
from policies.spec import Spec

FEATURES = 32


class Rnd(RewardSignal):
    novelty = True

    def __init__(self, spec: Spec, hidden: tuple[int, ...]) -> None:
        super().__init__(spec)
        self.read, self.fixed_read = self.encoder(), self.encoder().requires_grad_(False)
        self.predict = MLP(self.read.size, hidden, FEATURES, "relu", gain=0.1)
        self.fixed = MLP(self.read.size, hidden, FEATURES, "relu", gain=1.0).requires_grad_(False)

    def reward(self, steps: Transitions) -> Tensor:
        target = self.fixed.forward(self.fixed_read.forward(steps.next_obs))
        return (self.predict.forward(self.read.forward(steps.next_obs)) - target).square().mean(1)

    def losses(self, steps: Transitions) -> dict[str, Tensor]:
        return {"prediction": self.reward(steps)}
