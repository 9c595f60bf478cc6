"""Running statistics, for observations, returns and rewards."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from policies import data_parallel
from policies.parts import LARGEST_FLOAT32, Part

# An entry counts as constant if its deviation is within its type's rounding of its mean, or tiny.
ROUNDING, WIDE_ROUNDING = 2e-7, 2e-15
SMALLEST_VARIANCE = 1e-20
# In stored deviations from the mean. Data have shifted if some entry is far in most rows. An entry
# that is now as far as the second had hardly varied before.
FAR, HARDLY_VARIED = 3.0, 100.0
# A normalised observation is squashed beyond this many deviations.
LIMIT, HELD_LIMIT = 10.0, 1000.0
# Smaller numbers are denormal, which some processes round to zero and others do not.
SMALLEST_SCALE = 1e-37
# Where the unit falls by more than this at once, what was learned in it was noise.
LARGEST_RESCALING = 1e3


class Normalizer(nn.Module):
    """The mean and variance of all that it has been shown, for each of `size` entries.

    The moments are float64 and stay in the learner. `scale` and `center` follow from them, and are
    what travels with the weights. `floor` is added to the variance.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor
    center: Tensor

    def __init__(self, size: int, scale: float = 1.0, floor: float = 0.0) -> None:
        super().__init__()
        self.floor = floor
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("scale", torch.full((size,), scale))
        self.register_buffer("center", torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        """Subtracting first is exact near the mean, so every library gives the same result."""
        return (x - self.center).mul_(self.scale)

    def restore(self, x: Tensor) -> Tensor:
        return x / self.scale + self.center

    @torch.no_grad()
    def pool(self, x: Tensor, counts: Tensor, spread: Tensor | float = 0.0) -> None:
        """Pools in the rows of `x [N, size]` where `counts [N]` is true (Chan et al. 1979).

        A row that is itself a mean, as of an image's pixels, gives its variance as `spread`.
        """
        counts = counts.unsqueeze(1)
        x = torch.where(counts, x, 0).double()
        added, sums = data_parallel.total("a normaliser's mean", counts.sum(), x.sum(0))
        mean = sums / added.clamp(min=1)
        squares = torch.where(counts, (x - mean).square_().add_(spread), 0).sum(0)
        (squares,) = data_parallel.total("a normaliser's variance", squares)
        total = (self.count + added).clamp(min=1)
        gap = mean - self.mean
        squares += self.count * (self.variance + gap.square() * added / total)
        self.mean.add_(gap * added / total)  # `+=` would also register the buffer again, slowly
        self.variance.copy_(squares / total)
        self.count.add_(added)
        self._follow_moments()

    def _follow_moments(self) -> None:
        self.scale.copy_(
            torch.where(self.count > 1, (self.variance + self.floor).rsqrt(), self.scale)
        )
        self.center.copy_(self.mean)

    def rescale(self, factor: Tensor) -> None:
        """Makes the statistics those of the same data times `factor [size]`."""
        self.mean.mul_(factor)
        self.variance.mul_(factor.double().square())
        self.center.mul_(factor)
        self.scale.div_(factor)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if f"{prefix}shift" in state:  # a checkpoint of version 1
            state[f"{prefix}center"] = state[f"{prefix}mean"].float()
            del state[f"{prefix}shift"]
        super()._load_from_state_dict(state, prefix, *rest)


class ObservationNormalizer(Normalizer):
    """Also keeps a trained network's inputs meaning what they did.

    An entry that has been constant is not amplified, so its first change is no shock. If the first
    data after loading are far from the stored moments, as when a task is made harder, following
    them would weaken every response that the network has learned. The entries are then `held`:
    they keep their centre and scale, and get a wider `limit`.
    Entries that had hardly varied taught the network nothing, and are fitted afresh.

    Beyond `limit`, a value grows only with its logarithm. So an outlier is no shock either, and
    different inputs stay different. Without `clip`, there is no limit.

    Weights travel as float32, so a wide part's centre is the sum of `center` and two `remainders`.
    """

    held: Tensor
    limit: Tensor
    remainders: Tensor

    def __init__(self, part: Part, size: int, clip: bool) -> None:
        super().__init__(size, 1 / 255 if part.dtype == "uint8" else 1.0)
        self.clip, self.squashes, self.wide = clip, not part.legacy, part.wide
        self.register_buffer("limit", torch.full((size,), LIMIT if clip else torch.inf))
        self.register_buffer("held", torch.zeros(size, dtype=torch.bool))
        if self.wide:
            self.register_buffer("remainders", torch.zeros(2, size))
        self._updated = False

    def acting_tensors(self) -> list[Tensor]:
        return [self.scale, self.center, self.limit, *([self.remainders] if self.wide else [])]

    def forward(self, x: Tensor, by_channel: bool = False) -> Tensor:
        """`x` is `[..., size]`, or with `by_channel` it is images `[N, size, H, W]`."""
        scale, center, limit = self.scale, self.center, self.limit
        if by_channel:
            scale, center, limit = (tensor[:, None, None] for tensor in (scale, center, limit))
        if self.wide:
            centered = (x.double() - center - self.remainders[0] - self.remainders[1]).float()
        elif x.dtype == center.dtype:
            centered = x - center
        else:  # converting makes a copy, which can be changed in place
            centered = x.to(center.dtype).sub_(center)
        return self.limited(centered.mul_(scale), limit)

    def limited(self, x: Tensor, limit: Tensor) -> Tensor:
        """`x` is standardised, and `limit` is ours in a shape that fits it."""
        if not self.clip or _known_within(x, LIMIT):  # no entry has a lower limit than this
            return x
        cut = x.clamp_min(-limit).clamp_max_(limit)  # eight times as fast as both at once
        if not self.squashes:
            return cut
        return cut * (x.abs().div_(limit).clamp_(1.0, LARGEST_FLOAT32).log_().add_(1))

    def update(self, x: Tensor, counts: Tensor, spread: Tensor | float = 0.0) -> None:
        """As `pool`, after a look at the first data."""
        if not self._updated:
            self._updated = True
            self._hold_if_shifted(x, counts, spread)
        self.pool(x, counts, spread)

    @torch.no_grad()
    def _hold_if_shifted(self, x: Tensor, counts: Tensor, spread: Tensor | float) -> None:
        squares = (x.double() - self.mean).square_().add_(spread)
        squares = torch.where(counts.unsqueeze(1), squares, 0) / (self.variance + self.rounding())
        sums = counts.sum(), (squares > FAR**2).sum(0), squares.sum(0)
        count, far, squares = data_parallel.total("a normaliser's first batch", *sums)
        shifted = (far > count / 2).any()
        informative = self._varies() & (squares < HARDLY_VARIED**2 * count)
        self.held.copy_(torch.where(shifted, informative, self.held) & (self.count > 1))
        self.limit.copy_(torch.where(self.held, HELD_LIMIT, LIMIT))
        self.count *= ~shifted

    def rounding(self) -> Tensor:
        return ((WIDE_ROUNDING if self.wide else ROUNDING) * self.mean).square() + SMALLEST_VARIANCE

    def _varies(self) -> Tensor:
        return self.variance > self.rounding()

    def _follow_moments(self) -> None:
        deviation = torch.where(self._varies(), self.variance.sqrt(), self.mean.abs().clamp(min=1))
        scale = deviation.reciprocal().clamp(min=SMALLEST_SCALE)
        self.scale.copy_(torch.where(~self.held & (self.count > 1), scale, self.scale))
        self.center.copy_(torch.where(self.held, self.center, self.mean))
        if self.wide:
            rest = self.mean - self.center
            for remainder in self.remainders:
                remainder.copy_(torch.where(self.held, remainder, rest))
                rest = rest - remainder

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for name in ("held", "limit"):  # a checkpoint of version 1 has neither
            state.setdefault(prefix + name, getattr(self, name))
        super()._load_from_state_dict(state, prefix, *rest)


def _known_within(x: Tensor, bound: float) -> bool:
    """Looking is cheaper than squashing. But a GPU would have to wait, and a trace cannot look."""
    if not x.is_cpu or torch.compiler.is_compiling() or is_in_torch_dispatch_mode():
        return False
    if not x.numel():
        return True
    low, high = x.aminmax()
    return -bound <= low.item() and high.item() <= bound


class RewardScale(nn.Module):
    """The `unit` in which values are learned: the root mean square of the rewards that are not 0.

    It is 1 until there is such a reward. So rewards of any size are learned from in the same way.
    """

    count: Tensor
    squares: Tensor
    unit: Tensor

    def __init__(self, streams: int = 1) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(streams, dtype=torch.float64))
        self.register_buffer("squares", torch.zeros(streams, dtype=torch.float64))
        self.register_buffer("unit", torch.ones(streams))

    @torch.no_grad()
    def update(self, reward: Tensor, live: Tensor) -> Tensor:
        """Pools in `reward [N, streams]` where `live [N]` is true.

        Returns the factor that takes a value from the old unit to the new one. For a first unit
        that is 1, since no value has been learned before it.
        """
        reward, had_unit = torch.where(live.unsqueeze(1), reward, 0).double(), self.count > 0
        sums = (reward != 0).sum(0), reward.square().sum(0)
        count, squares = data_parallel.total("the scale of rewards", *sums)
        self.count.add_(count)
        self.squares.add_(squares)
        unit = torch.where(self.count > 0, self.squares / self.count, 1).sqrt().float()
        unit.clamp_(min=SMALLEST_SCALE)
        factor = torch.where(had_unit, self.unit / unit, 1).clamp_(max=LARGEST_RESCALING)
        self.unit.copy_(unit)
        return factor

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if f"{prefix}unit" not in state:
            # A checkpoint of version 1 has its values in a unit of 1, which no data supports.
            state[f"{prefix}unit"] = torch.ones(self.unit.shape)
            for name in ("count", "squares"):
                state[prefix + name] = torch.full(self.unit.shape, 1e-100, dtype=torch.float64)
        super()._load_from_state_dict(state, prefix, *rest)
