"""A reward signal of your own: a bonus for observations that have seldom been seen.

    rollick train ppo MountainCar-v0 --set rewards.visits.weight=0.1 \\
        --set rewards.visits.signal=examples/visit_counts.py:VisitCounts

Random hyperplanes cut the observations into cells, and the bonus is 1 / sqrt(visits to the cell).
"""

import torch

import rollick


class VisitCounts(rollick.RewardSignal):
    novelty = True

    def __init__(self, spec, planes=16):
        super().__init__(spec)
        self.read = self.encoder().requires_grad_(False)
        # Buffers are saved with the run, and follow the learner to its device.
        self.register_buffer("normals", torch.randn(self.read.size, planes))
        self.register_buffer("offsets", torch.randn(planes))
        self.register_buffer("bits", 2 ** torch.arange(planes))
        self.register_buffer("visits", torch.zeros(2**planes))

    def cells(self, steps):
        sides = self.read(steps.next_obs) @ self.normals > self.offsets
        return (sides * self.bits).sum(1)

    def reward(self, steps):
        return (1 + self.visits[self.cells(steps)]).rsqrt()

    def losses(self, steps):
        """Called once for each step that is learned from. There are no weights here to train."""
        self.visits.index_add_(0, self.cells(steps), steps.live.float())
        return {}
