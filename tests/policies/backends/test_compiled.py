"""The kernels for networks and Adam against the plain torch forms, on each instruction set."""

import copy
import multiprocessing
from functools import partial

import numpy as np
import pytest
import torch

from learner.optimizer import Adam
from policies.backends import compiled
from policies.model import use_kernels
from policies.networks.encoders import ImageEncoder
from policies.networks.mlp import MLP
from policies.parts import Part
from tests.helpers import assert_near

pytestmark = pytest.mark.usefixtures("instructions")


def random_mlp(rng, widest=70):
    inputs, outputs, *hidden = rng.integers(1, widest, rng.integers(2, 6)).tolist()
    mlp = MLP(inputs, hidden, outputs, rng.choice(["tanh", "relu"]), gain=1.0)
    for layer in (*mlp.hidden, mlp.last):
        layer.bias.data.normal_()
    use_kernels(mlp)
    return mlp, inputs


def with_gradients(function, x, parameters):
    output = function(x)
    slope = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    sources = [x, *parameters] if x.requires_grad else list(parameters)
    return output.detach(), *torch.autograd.grad(output, sources, slope)


def on_threads(count, function):
    torch.set_num_threads(count)
    try:
        return function()
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("rows", [0, 1, 3, 15, 17, 33, 63, 64, 65, 100, 511, 513, 1100])
def test_an_mlp_and_its_gradients(rows):
    rng = np.random.default_rng(rows)
    for widest in [70] * 5 + [400]:
        mlp, inputs = random_mlp(rng, widest)
        x = torch.randn(inputs, rows).t().requires_grad_()
        found = with_gradients(mlp, x, mlp.tensors)
        assert_near(found, with_gradients(mlp.plain, x, mlp.tensors))
        assert_near(with_gradients(lambda x, mlp=mlp: mlp(x, frozen=True), x, []), found[:2])
        with torch.no_grad():
            assert torch.equal(mlp(x), found[0])


def test_tanh_is_exact_to_a_few_roundings_at_any_size():
    mlp = MLP(1, [1], 1, "tanh", gain=1.0)
    for layer in (*mlp.hidden, mlp.last):
        layer.weight.data.fill_(1)
    use_kernels(mlp)
    x = torch.cat([torch.logspace(-30, 30, 500), torch.linspace(0, 10, 5000)])
    x = torch.cat([x, -x, torch.tensor([torch.inf, -torch.inf])]).unsqueeze(1)
    torch.testing.assert_close(mlp(x).double(), x.double().tanh(), rtol=5e-7, atol=0)


def test_nan_reaches_its_own_row_and_the_gradient():
    rng = np.random.default_rng(0)
    for _ in range(8):
        mlp, inputs = random_mlp(rng)
        x = torch.randn(37, inputs)
        x[rng.integers(37), rng.integers(inputs)] = torch.nan
        found, wanted = (with_gradients(f, x, mlp.tensors) for f in (mlp, mlp.plain))
        assert found[0].isnan().any(1).sum() == 1
        assert_near(found, wanted)


def test_a_second_derivative_goes_through_the_plain_form():
    mlp, inputs = random_mlp(np.random.default_rng(1))
    x = torch.randn(9, inputs, requires_grad=True)

    def penalty(function):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), mlp.tensors)

    assert_near(penalty(mlp), penalty(mlp.plain))


def test_a_copy_and_a_moved_weight_are_read_where_they_are():
    mlp, inputs = random_mlp(np.random.default_rng(2))
    mlp(x := torch.randn(5, inputs))
    other = copy.deepcopy(mlp)
    other.last.bias.data += 1
    mlp.last.weight.data = mlp.last.weight.data * 2
    assert_near([mlp(x), other(x)], [mlp.plain(x), other.plain(x)])


def normed_pair(rng):
    """An MLP with batch norm in plain torch, and its copy on the kernels."""
    sizes = rng.integers(1, 70, rng.integers(2, 6)).tolist()
    plain = MLP(sizes[0], sizes[1:-1], sizes[-1], rng.choice(["tanh", "relu"]), 1.0, "batch")
    for tensor in (*plain.parameters(), *plain.buffers()):
        if tensor.dim() == 1:
            tensor.data.uniform_(0.5, 1.5)
    use_kernels(fused := copy.deepcopy(plain))
    return plain, fused, sizes[0]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("live_share", [None, 0.7, 1])
def test_an_mlp_with_batch_norm_its_gradients_and_its_running_statistics(frozen, live_share):
    rng = np.random.default_rng(3)
    for rows in 20, 64, 65, 200:
        *both, inputs = normed_pair(rng)
        x, live = torch.randn(rows, inputs) + 3, live_share and torch.rand(rows) < live_share
        if live_share:
            x[~live] = torch.nan
        found = []
        for mlp in both:
            with torch.no_grad():
                unfollowed = mlp(x, frozen, live)
            run, learned = (
                partial(mlp, frozen=frozen, live=live),
                () if frozen else mlp.parameters(),
            )
            output, *slopes = with_gradients(run, x.requires_grad_(), learned)
            # A bias before a norm has the gradient 0, which only its neighbours give a scale.
            joined = torch.cat([slope.flatten() for slope in slopes])
            found.append([unfollowed, output, slopes[0], joined, *mlp.buffers()])
        assert_near(found[1], found[0])
        assert "_Node" in both[1](x, frozen, live).grad_fn.name()


def test_batch_norm_keeps_its_statistics_from_nan_and_has_a_second_derivative():
    plain, fused, inputs = normed_pair(np.random.default_rng(4))
    x, live = torch.randn(40, inputs, requires_grad=True), torch.ones(40, dtype=torch.bool)
    assert fused(x * torch.nan, live=live).isnan().all()
    assert_near(list(fused.buffers()), list(plain.buffers()))

    def penalty(mlp):
        (slope,) = torch.autograd.grad(mlp(x, live=live).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), mlp.last.weight)

    assert_near(penalty(fused), penalty(plain))
    assert_near(list(fused.buffers()), list(plain.buffers()))


def test_batch_norm_gives_the_same_on_any_number_of_threads():
    use_kernels(mlp := MLP(30, [128, 128], 101, "relu", 1.0, "batch"))
    run = partial(mlp, live=torch.rand(300) < 0.9)
    both = partial(with_gradients, run, torch.randn(300, 30), list(mlp.parameters()))
    assert all(map(torch.equal, on_threads(1, both), on_threads(3, both)))


def image_encoder(channels, height, width, **fields):
    part = Part("image", (), "image", (channels, height, width), "uint8", **fields)
    encoder = ImageEncoder(part, convolve=True, clip=True)
    encoder.normalizer.center.uniform_(0, 255)
    encoder.normalizer.scale.uniform_(0.01, 0.1)  # so that some pixels are beyond the limit
    for parameter in encoder.parameters():
        if parameter.dim() == 1:
            parameter.data.normal_(std=0.1)
    encoder.use_kernels()
    return encoder


@pytest.mark.parametrize(
    "shape", [(1, 1, 10, 10), (19, 3, 13, 22), (140, 2, 11, 10), (3, 4, 84, 84), (17, 5, 37, 51)]
)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_cnn_and_its_gradients(shape, dtype):
    encoder, images = image_encoder(*shape[1:]), (torch.rand(shape) * 256).to(dtype)
    assert "CompiledMLP" in type(encoder.encode(images).grad_fn.next_functions[0][0]).__name__
    found = with_gradients(encoder.encode, images, encoder.parameters())
    plain = with_gradients(lambda x: encoder.features(encoder(x)), images, encoder.parameters())
    assert_near(found, plain)


@pytest.mark.parametrize("fields", [{"legacy": True}, {"pixels": False}], ids=str)
def test_a_cnn_that_cuts_its_tails_or_normalises_each_entry(fields):
    encoder, images = image_encoder(3, 13, 22, whole=True, **fields), torch.rand(5, 3, 13, 22) * 256
    found = with_gradients(encoder.encode, images, encoder.parameters())
    plain = with_gradients(lambda x: encoder.features(encoder(x)), images, encoder.parameters())
    assert_near(found, plain)


def test_a_cnn_gives_the_gradient_by_its_images():
    encoder, images = image_encoder(2, 12, 12), (torch.rand(4, 2, 12, 12) * 256).requires_grad_()
    found = with_gradients(encoder.encode, images, encoder.parameters())
    plain = with_gradients(lambda x: encoder.features(encoder(x)), images, encoder.parameters())
    assert_near(found, plain)


def test_a_cnn_passes_nan_on_and_has_a_second_derivative():
    encoder, images = image_encoder(2, 12, 12), torch.randint(256, (4, 2, 12, 12)).byte()
    weights = list(encoder.parameters())

    def penalty(output):
        slopes = torch.autograd.grad(output.square().sum(), weights, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), weights)

    assert_near(penalty(encoder.encode(images)), penalty(encoder.features(encoder(images))))
    weights[0].data[3, 1, 2, 2] = torch.nan
    assert encoder.encode(images).isnan().all()


def test_the_number_of_threads_changes_no_bit():
    mlp, encoder = MLP(30, [200, 130], 7, "tanh", gain=1.0), image_encoder(3, 20, 20)
    use_kernels(mlp)
    x, images = torch.randn(700, 30, requires_grad=True), torch.randint(256, (70, 3, 20, 20)).byte()

    def results():
        own = with_gradients(encoder.encode, images, encoder.parameters())
        return *with_gradients(mlp, x, mlp.tensors), *own

    alone = results()
    for threads in (2, 5, 3) * 3:
        assert all(map(torch.equal, on_threads(threads, results), alone))


def test_a_forked_process_has_threads_of_its_own():
    mlp, x = MLP(30, [200, 130], 7, "tanh", gain=1.0), np.ones((700, 30), np.float32)
    use_kernels(mlp)
    wanted = on_threads(2, lambda: mlp.dense(x))

    def child():
        assert np.array_equal(on_threads(2, lambda: mlp.dense(x)), wanted)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


@pytest.mark.parametrize("size", [1, 15, 17, 1000, 70_001])
@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_adam_clips_steps_and_skips_as_torchs_does(size, weight_decay):
    start = torch.randn(size)
    plain, fast = (Adam({"w": start.clone()}, 2.0, weight_decay) for _ in range(2))
    fast.use_kernels()
    scales = 1e-3, 1, torch.nan, 100, torch.inf, 0, 1, 1e30, 1e-6
    for step, scale in enumerate(scales):
        gradient, loss = torch.randn(size) * scale, torch.tensor(torch.nan if step == 6 else 1.0)
        norms = [
            on_threads(2, lambda a=adam, g=gradient, x=loss: a.apply([g.clone()], 0.01, x))
            for adam in (fast, plain)
        ]
        assert_near(norms[:1], norms[1:])
        assert_near([fast.flat, *fast.state.values()], [plain.flat, *plain.state.values()])
    assert fast.state["step"] == 5 and fast.state["skipped"] == 4


def test_an_array_that_does_not_fit_is_refused():
    weight, bias, x, y = (np.zeros(shape, np.float32) for shape in ((3, 2), 3, (5, 2), (5, 3)))
    frozen = y.copy()
    frozen.flags.writeable = False
    for layers, given, output in [
        ((weight, bias), x.astype(np.float64), y),
        ((weight, bias), y, y),
        ((weight, bias), x.ravel(), y),
        ((weight, bias), np.asfortranarray(x), y),
        ((weight, bias), x, y[:4]),
        ((weight, bias), x, frozen),
        ((weight, bias[:2]), x, y),
        ((weight, bias, weight, bias), x, y),
        ((), x, y),
    ]:
        with pytest.raises((TypeError, ValueError)):
            compiled.kernels.forward(layers, True, given, output, None, 1)
    head, numbers = (y, None, np.array([3])), np.zeros(5, np.float32)
    nothing, live, outside = y[:, :0], np.ones(5, bool), np.full((5, 1), 3)
    with pytest.raises(ValueError, match="outside its branch"):
        compiled.kernels.log_probs(head, bias[:0], live, nothing, outside, *[numbers] * 3)
