"""Running statistics, for observations and for returns."""

import torch
from torch import Tensor, nn

SMALLEST_VARIANCE = 1e-8


class Normalizer(nn.Module):
    """The mean and variance of all that it has been shown, for each of `size` entries.

    The moments are float64 and stay in the learner. `scale` and `shift` follow from them, and are
    what travels with the weights.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, size: int, scale: float = 1.0, floor: float = SMALLEST_VARIANCE) -> None:
        super().__init__()
        self.floor = floor
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("scale", torch.full((size,), scale))
        self.register_buffer("shift", torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, x, self.scale)

    def restore(self, x: Tensor) -> Tensor:
        return (x - self.shift) / self.scale

    @torch.no_grad()
    def update(self, x: Tensor, counts: Tensor, spread: Tensor | float = 0.0) -> None:
        """Pools in the rows of `x [N, size]` where `counts [N]` is true (Chan et al. 1979).

        A row that is itself a mean, as of an image's pixels, gives its variance as `spread`.
        """
        counts = counts.unsqueeze(1)
        x = torch.where(counts, x, 0).double()
        added = counts.sum()
        mean = x.sum(0) / added.clamp(min=1)
        squares = torch.where(counts, (x - mean).square() + spread, 0).sum(0)
        total = (self.count + added).clamp(min=1)
        gap = mean - self.mean
        squares += self.count * (self.variance + gap.square() * added / total)
        self.mean += gap * added / total
        self.variance.copy_(squares / total)
        self.count += added
        scale = torch.where(self.count > 1, (self.variance + self.floor).rsqrt(), self.scale)
        self.scale.copy_(scale)
        self.shift.copy_(-self.mean * scale)
