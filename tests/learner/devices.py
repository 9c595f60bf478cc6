"""What the tests of the GPU path share. `Tracer` stands in for CUDA graphs on the CPU."""

from unittest import mock

import pytest
import torch
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


class Tracer:
    """Like a CUDA graph, it keeps the operations and none of the Python around them."""

    recorded = 0

    def rehearse(self, step):
        return step()

    def record(self, step):
        found = []
        # Most of a trace's time would go on a fake copy of each tensor, which only compilers read.
        with mock.patch.object(proxy_tensor, "extract_val", lambda *_, **__: None):
            graph = proxy_tensor.make_fx(lambda: found.append(step()) or tensors_in(found[0]))()
        places, self.recorded = tensors_in(found[0]), self.recorded + 1

        @torch.no_grad()
        def replay():
            for place, value in zip(places, graph(), strict=True):
                place.copy_(value)
            return found[0]

        return found[0], replay


def tensors_in(found):
    return [t for t in tree_leaves(found) if t is not None]


def floats(found):
    return [t for t in tensors_in(found) if t.is_floating_point()]


class OnlyMeta(TorchDispatchMode):
    """Reading a meta tensor back raises by itself. This refuses tensors that stayed behind."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        assert all(t.is_meta or not t.dim() for t in tensors), f"{function} has a CPU tensor"
        return result
