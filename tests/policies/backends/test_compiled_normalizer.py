import copy

import pytest
import torch

from policies.model import use_kernels
from policies.networks.normalizer import ObservationNormalizer
from policies.parts import Part


@pytest.mark.parametrize("held", [False, True])
def test_the_kernels_pool_and_normalise_as_torch_does(held):
    """The entries are ordinary, constant, far from 0, tiny, and rarely huge."""
    plain = ObservationNormalizer(Part("x", (), "vector", (5,), "float32"), 5, clip=True)
    fast = copy.deepcopy(plain)
    use_kernels(fast)
    fast = copy.deepcopy(fast)  # which must not share its state with the original
    for rows in (1, 0, 40, 7):
        x = torch.randn(rows, 5) * torch.tensor([1, 0, 1, 1e-8, 1]) + torch.tensor(
            [0, 3, 1e4, 0, 0]
        )
        x[:, 4] *= torch.where(torch.rand(rows) < 0.1, 1e6, 1)
        counts = torch.rand(rows) < 0.8
        for normalizer in (fast, plain):
            normalizer.update(torch.where(counts.unsqueeze(1), x, torch.nan), counts)
            normalizer.held[0] = held and rows == 40
        torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=1e-6, atol=0)
        torch.testing.assert_close(fast.forward(x * 20), plain.forward(x * 20))
    assert plain.count > 30
