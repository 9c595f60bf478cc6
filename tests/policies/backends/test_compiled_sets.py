"""The kernels for sets of items against the plain torch forms, on each instruction set."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from policies.backends import compiled
from policies.config import ModelConfig
from policies.model import use_kernels
from policies.networks.layers import noisy_weights
from policies.networks.sets import ITEM_SIZE, ItemMLP, SetEncoder
from policies.parts import Part
from tests.helpers import assert_near
from tests.policies.backends.test_compiled import on_threads

pytestmark = pytest.mark.usefixtures("instructions")


def both_forms(plain):
    for tensor in plain.parameters():
        tensor.data += 0.1 * torch.randn(tensor.shape)
    use_kernels(fast := copy.deepcopy(plain))
    return plain, fast


def encoders(items, features, context):
    part = Part("jobs", (), "set", (items, features), "float32")
    return both_forms(SetEncoder(part, True, context))


def scorers(items, scores, noise=0.0):
    spec, config = SimpleNamespace(items=items, places=0, parts=()), ModelConfig(weight_noise=noise)
    return both_forms(ItemMLP(config, spec, items * ITEM_SIZE + 5, items * scores + 2, 1.0, scores))


def prepared_sets(encoder, count, items, features):
    """Each has its own share of absent items. The first is full, and the second is empty."""
    present = torch.rand(count, items) < torch.rand(count, 1)
    present[:1], present[1:2] = True, False
    return encoder(torch.randn(count, items, features), present)


def with_gradients(output, sources, create_graph=False):
    """The gradients are joined, since a key's bias has the gradient 0, and so no scale."""
    slope = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    found = torch.autograd.grad(output, sources, slope, create_graph=create_graph)
    return output, found[0], torch.cat([gradient.flatten() for gradient in found])


def encoded(encoder, prepared, context):
    whole, each = encoder.features(prepared, context)
    return torch.cat([whole, each.flatten(1)], dim=1)


def encoder_pass(encoder, prepared, context, **options):
    sources = [*([] if context is None else [context]), *encoder.parameters()]
    return with_gradients(encoded(encoder, prepared, context), sources, **options)


@pytest.mark.parametrize(
    ("count", "items"), [(1, 1), (100, 1), (30, 7), (9, 16), (5, 17), (9, 24), (3, 47), (3, 100)]
)
def test_an_encoder_and_its_gradients(count, items):
    features, context = np.random.default_rng(count + items).integers(1, 40), 3 * (items % 2)
    plain, fast = encoders(items, features, context)
    prepared = prepared_sets(plain, count, items, features)
    given = torch.randn(count, context, requires_grad=True) if context else None
    found = encoder_pass(fast, prepared, given)
    assert_near(found, encoder_pass(plain, prepared, given))
    assert "_Attention" in fast.features(prepared, given)[0].grad_fn.name()
    with torch.no_grad():
        assert torch.equal(encoded(fast, prepared, given), found[0])


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("present", ["", "flags"])
def test_items_are_normalised_and_flagged(present, clip):
    part = Part("jobs", (), "set", (5, 3), "float32", present=present, picked=True)
    plain = SetEncoder(part, clip, None)
    plain.normalizer.update(torch.randn(9, 3), torch.ones(9, dtype=torch.bool))
    use_kernels(fast := copy.deepcopy(plain))
    items = torch.randn(20, 5, 3) ** 7 * (torch.rand(20, 5, 3) < 0.4)
    flags = torch.randint(3, (20, 5)) if present else None
    items[0, :, 0] = torch.nan
    for mask in None, torch.rand(20, 6) < 0.5:
        found, wanted = (encoder.forward(items, flags, mask) for encoder in (fast, plain))
        torch.testing.assert_close(found, wanted, equal_nan=True)


def test_sharp_attention_and_items_that_tie_for_a_maximum():
    plain, fast = encoders(6, 2, 0)
    for layer in (*plain.layers, *fast.layers):
        layer.qkv.weight.data[:64] *= 5
    prepared = prepared_sets(plain, 8, 6, 2)
    prepared[:, 3:] = prepared[:, :3]
    assert_near(encoder_pass(fast, prepared, None), encoder_pass(plain, prepared, None), 1e-4)


def test_nan_reaches_its_own_set_and_the_gradient():
    plain, fast = encoders(5, 2, 0)
    prepared = prepared_sets(plain, 4, 5, 2)
    prepared[0, 2, 1] = torch.nan
    output, gradient, _ = encoder_pass(fast, prepared, None)
    assert_near([output], [encoded(plain, prepared, None)])
    assert output.isnan().any(1).tolist() == [True, False, False, False] and gradient.isnan().any()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("count", "items", "scores", "noise"), [(1, 1, 1, 0), (9, 23, 2, 0), (3, 100, 51, 0.5)]
)
def test_scores_and_their_gradients(count, items, scores, noise, frozen):
    x, found = torch.randn(count, items * ITEM_SIZE + 5, requires_grad=True), []
    for mlp in scorers(items, scores, noise):
        torch.manual_seed(1)
        with noisy_weights():
            output = mlp(x, frozen)
        with torch.no_grad():
            quiet = mlp(x)
        found.append([quiet, *with_gradients(output, [x, *([] if frozen else mlp.parameters())])])
    assert_near(found[1], found[0])


def test_no_sets_give_no_gradient():
    fast = encoders(3, 2, 0)[1]
    output, _, gradients = encoder_pass(fast, torch.zeros(0, 3, 3), None)
    assert not len(output) and not gradients.any()


def test_no_result_depends_on_the_threads_and_every_task_counts():
    x = torch.randn(101, 24 * ITEM_SIZE + 5, requires_grad=True)
    (plain, fast), (plain_mlp, fast_mlp) = encoders(24, 3, 0), scorers(24, 1)
    prepared = prepared_sets(plain, 101, 24, 3)

    def passes(encoder=fast, mlp=fast_mlp):
        scores = with_gradients(mlp(x), [x, *mlp.parameters()])
        return *encoder_pass(encoder, prepared, None), *scores

    alone = passes()
    assert all(map(torch.equal, alone, on_threads(3, passes)))
    assert_near(alone, passes(plain, plain_mlp))


@sdpa_kernel(SDPBackend.MATH)  # torch's fused attention has no second derivative
def test_a_second_derivative_goes_through_the_plain_form():
    pairs = zip(encoders(4, 2, 3), scorers(4, 1), strict=True)
    prepared, context = torch.randn(3, 4, 3), torch.randn(3, 3, requires_grad=True)
    prepared[..., -1], found = 1, []
    for encoder, mlp in pairs:
        whole, each = encoder.features(prepared, context)
        output = mlp(torch.cat([each.flatten(1), whole[:, :5]], dim=1))
        slope = with_gradients(output, [context], create_graph=True)[1]
        found.append([slope, *with_gradients(slope, [encoder.mix.weight, mlp.key.weight])])
    assert_near(found[1], found[0])


def test_a_copy_reads_its_own_weights():
    plain, fast = encoders(4, 2, 0)
    before = encoded(fast, prepared := prepared_sets(plain, 3, 4, 2), None)
    other = copy.deepcopy(fast)
    for encoder in plain, other:
        encoder.mix.bias.data += 1
    found = [encoded(encoder, prepared, None) for encoder in (fast, other)]
    assert_near(found, [before, encoded(plain, prepared, None)])


def test_arrays_that_do_not_fit_are_refused():
    fast = encoders(4, 2, 0)[1]
    with pytest.raises(ValueError, match="expected an array of 96 entries, got 64"):
        fast.features(torch.ones(3, 4, 4), None)
    described = fast.attend.described(torch.ones(3, 4, 3), None, None)
    with pytest.raises(ValueError, match="expected an array of 396 entries"):
        compiled.kernels.attend(described, compiled.empty(3, 65), (compiled.empty(395), 132), 1)
