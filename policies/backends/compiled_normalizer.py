"""An observation's normaliser by the kernels. Its many small calls into torch are slow."""

from typing import Any

import torch
from torch import Tensor

from policies import data_parallel
from policies.backends import compiled
from policies.backends.compiled import Views, as_array, empty
from policies.networks.normalizer import Normalizer, ObservationNormalizer


class MomentArrays:
    """Gives a normaliser's state as the kernels take it."""

    def __init__(self, normalizer: Normalizer) -> None:
        own = [normalizer.count, normalizer.mean, normalizer.variance]
        own += [normalizer.scale, normalizer.center]
        if isinstance(normalizer, ObservationNormalizer):
            own.append(normalizer.held)
        self.views, self.floor = Views(own), normalizer.floor

    def __call__(self) -> tuple[Any, ...]:
        arrays = self.views.arrays()
        return *arrays[:5], arrays[5] if len(arrays) > 5 else None, self.floor


class CompiledNormalizer:
    """Its two methods stand in for those of `normalizer`, which must not be wide."""

    def __init__(self, normalizer: ObservationNormalizer) -> None:
        self.normalizer, self.moments = normalizer, MomentArrays(normalizer)
        self.views = Views(normalizer.acting_tensors())

    def forward(self, x: Tensor, by_channel: bool = False) -> Tensor:
        if x.dim() != 2 or x.dtype is not torch.float32 or x.requires_grad:
            return ObservationNormalizer.forward(self.normalizer, x, by_channel)
        statistics, normalized = (*self.views.arrays(), self.normalizer.squashes), empty(*x.shape)
        compiled.kernels.normalize(statistics, as_array(x), normalized)
        return torch.from_numpy(normalized)

    def pool(self, x: Tensor, counts: Tensor, spread: Tensor | float = 0.0) -> None:
        is_plain = x.dtype is torch.float32 and isinstance(spread, float) and not spread
        if is_plain and not data_parallel.current():
            compiled.kernels.pool_moments(self.moments(), as_array(x), as_array(counts))
        else:
            Normalizer.pool(self.normalizer, x, counts, spread)


def use_compiled_normalizers(module: torch.nn.Module) -> None:
    for normalizer in module.modules():
        if type(normalizer) is ObservationNormalizer and not normalizer.wide:
            form = CompiledNormalizer(normalizer)
            vars(normalizer).update(forward=form.forward, pool=form.pool)
