"""A value as a categorical distribution over evenly spaced bins (Bellemare et al. 2017)."""

import torch
from torch import Tensor, nn

# The bins run from minus this to this, in the unit of the values.
LIMIT = 5.0


class Bins(nn.Module):
    support: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self.width = count, 2 * LIMIT / (count - 1)
        self.register_buffer("support", torch.linspace(-LIMIT, LIMIT, count), False)

    def mean(self, logits: Tensor) -> Tensor:
        """`[..., count]` to `[...]`."""
        return logits.softmax(-1) @ self.support

    def project(self, values: Tensor, probabilities: Tensor) -> Tensor:
        """Gives the probability of each of `values [..., K]` to the two bins beside it, in shares
        that keep the mean. Values beyond the ends count as the ends. Returns `[..., count]`.
        """
        place = (values.clamp(-LIMIT, LIMIT) + LIMIT) / self.width
        lower = place.nan_to_num(0).floor().clamp_(max=self.count - 2)
        above, index = probabilities * (place - lower), lower.long()
        projected = probabilities.new_zeros(*values.shape[:-1], self.count)
        projected.scatter_add_(-1, index, probabilities - above)
        return projected.scatter_add_(-1, index + 1, above)
