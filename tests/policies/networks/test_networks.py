import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from policies.backends.cpu_mlp import FusedForward
from policies.config import ModelConfig
from policies.model import (
    Model,
    acting_tensors,
    make_policies,
    pack,
    set_precision,
    unpack,
    use_kernels,
)
from policies.networks.critics import StateValue
from policies.networks.encoders import Encoder, ImageEncoder
from policies.networks.mlp import MLP
from policies.networks.normalizer import LIMIT
from policies.networks.recurrent import RecurrentCore
from policies.networks.team import Mixer
from policies.policy import Inputs
from policies.roles import Roles
from policies.spaces import PLAIN, read_parts, read_spec
from policies.spec import EnvSpec
from rollout.envs.probe import probe
from tests.envs import NESTED, NUMBER, Relay


def assert_same_values_and_gradients(fast, plain, inputs):
    assert_close(fast, plain, atol=1e-5, rtol=1e-4)
    direction = torch.randn_like(plain)
    gradients = (torch.autograd.grad(out, inputs, direction) for out in (fast, plain))
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize(
    ("rows", "hidden"), [(5, []), (5, [8]), (300, [32, 16]), (260, [128, 128])]
)
@pytest.mark.parametrize("onednn", {False, torch.backends.mkldnn.is_available()})
def test_the_fused_mlp_equals_the_plain_one(activation, rows, hidden, onednn, monkeypatch):
    monkeypatch.setattr("policies.backends.cpu_mlp._ONEDNN", onednn)
    mlp, x = MLP(6, hidden, 3, activation, 1.0), torch.randn(rows, 6, requires_grad=True)
    for tensor in mlp.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor)
    fused = FusedForward(mlp)
    assert_same_values_and_gradients(fused(x), mlp(x), [x, *mlp.parameters()])
    with torch.no_grad():
        assert_close(fused(x), mlp(x), atol=1e-5, rtol=1e-4)
    frozen = torch.autograd.grad(fused(x, frozen=True).sum(), mlp.tensors, allow_unused=True)
    assert set(frozen) == {None}


def test_a_second_derivative_through_the_fused_mlp_is_right():
    mlp, x = MLP(4, [8, 8], 2, "tanh", 1.0), torch.randn(5, 4, requires_grad=True)

    def penalty(output):
        return torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().sum()

    weights = [x, *mlp.tensors[:-1]]  # the last bias is not in the slope
    assert_same_values_and_gradients(penalty(FusedForward(mlp)(x)), penalty(mlp(x)), weights)


def test_a_second_derivative_through_the_fused_gru_is_refused():
    core, x = RecurrentCore("gru", 3, 4), torch.randn(6, 3, requires_grad=True)
    use_kernels(core)
    output, _ = core(x, torch.zeros(6, dtype=torch.bool), torch.zeros(2, 4))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(output.sum(), x, create_graph=True)


def written_nodes(tensor):
    """The autograd nodes behind `tensor` whose backward pass is written in Python."""
    found, nodes = set(), [tensor.grad_fn]
    for node in nodes:
        nodes += [source for source, _ in node.next_functions if source and source not in nodes]
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            found.add(node.name().removesuffix("Backward"))
    return found


@pytest.mark.parametrize(
    ("hidden", "options", "node"),
    [
        ([8], {}, "CompiledMLP"),
        ([520, 520], {}, "FusedMLP"),
        ([8], {"norm": "layer"}, "CompiledMLP"),
        ([8], {"noise": 0.5}, "CompiledMLP"),
        ([8], {"norm": "batch"}, "_Node"),
    ],
)
def test_an_mlp_is_plain_until_compiled_and_a_copy_reads_its_own_weights(hidden, options, node):
    mlp, x = MLP(4, hidden, 2, "relu", 1.0, **options), torch.randn(5, 4)
    plain = mlp(x)
    assert not written_nodes(plain)
    use_kernels(mlp)
    other = copy.deepcopy(mlp)
    other.last.bias.data += 1
    assert written_nodes(mlp(x)) == written_nodes(other(x)) == {node}
    assert_close([mlp(x), other(x)], [plain, plain + 1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_memory_and_a_network_that_is_added_later_follow_the_back_end(compiled):
    spec = read_spec((None,), NUMBER, NUMBER)
    model = Model(EnvSpec("single", {"a": spec}), ModelConfig(memory="gru", memory_size=4))
    if compiled:
        use_kernels(model)
    model.set_horizon("a", 10)
    assert bool(model.horizon_values["a"].tower.dense) == compiled
    first, memory = torch.zeros(3, 2, dtype=torch.bool), torch.zeros(2, 4)
    output, _ = model.policies["a"].core.sequence(torch.randn(3, 2, 4), first, memory)
    assert written_nodes(output) == ({"FusedGRU"} if compiled else set())


@pytest.mark.parametrize(
    ("norm", "order"),
    [("none", "last hidden"), ("layer", "hidden norms last"), ("batch", "first hidden norms last")],
)
def test_an_mlps_weights_have_the_order_of_stored_vectors(norm, order):
    names = [name for name, _ in MLP(4, [8], 2, "relu", 1.0, norm).named_parameters()]
    assert [name.split(".")[0] for name in names[::2]] == order.split()


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("rows", [1, 32, 500])
@torch.no_grad()
def test_a_policy_that_only_acts_equals_the_learners(activation, rows):
    spec = read_spec((None,), spaces.Box(-99, 99, (5,)), spaces.Discrete(3))
    env_spec, model_config = EnvSpec("single", {"a": spec}), ModelConfig(activation=activation)
    learning, acting = (
        Model(env_spec, model_config).policies,
        make_policies(env_spec, model_config, "fp32", compiled=True),
    )
    inputs = Inputs({"observation": 20 * torch.randn(rows, 5)})  # some are squashed
    for _ in range(2):
        for tensor in (tensors := acting_tensors(learning.values())):
            tensor += 0.1 * torch.randn_like(tensor)
        learning["a"].encoder.parts[0].normalizer.limit.clamp_(min=LIMIT)
        unpack(pack(tensors), acting_tensors(acting.values()))
        scores = (policies["a"].forward(inputs).scores for policies in (acting, learning))
        assert_close(*scores, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs a CPU with bf16")
def test_bf16_stays_near_fp32():
    parts = read_parts(spaces.Box(0, 255, (2, 40, 40), np.uint8), "x", PLAIN)
    network = torch.nn.Sequential(Encoder(parts, False), MLP(512, [256], 3, "relu", 1.0))
    network[1].forward = FusedForward(network[1])
    obs, found = {"x": torch.randint(256, (64, 2, 40, 40), dtype=torch.uint8)}, []
    for precision in ("fp32", "bf16"):
        set_precision(network, precision, torch.device("cpu"))
        output = network(obs)
        gradients = torch.autograd.grad(output.square().sum(), list(network.parameters()))
        found.append((output, torch.cat([gradient.flatten() for gradient in gradients])))
    for exact, rough in zip(*found, strict=True):
        assert rough.dtype == torch.float32 and 0 < (rough - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_sequence_equals_its_steps_one_by_one(kind, compiled):
    core, rows, columns = RecurrentCore(kind, 5, 7), 9, 4
    if compiled:
        use_kernels(core)
    for tensor in core.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor)
    x, first = torch.randn(rows, columns, 5, requires_grad=True), torch.rand(rows, columns) < 0.3
    start = memory = torch.randn(columns, core.memory_size, requires_grad=True)
    steps = []
    for row in range(rows):
        output, memory = core(x[row], first[row], memory)
        steps.append(output)
    whole, _ = core(x.flatten(0, 1), first.flatten(), start)
    assert_same_values_and_gradients(whole, torch.cat(steps), [x, start, *core.parameters()])


def test_normalisers_pool_each_counted_sample_once_and_leave_categories_alone():
    parts = read_parts(NESTED, "x", PLAIN)
    encoder, shape = (
        Encoder(parts, normalize=True),
        {part.name: part.stored_shape for part in parts},
    )
    obs = {name: torch.zeros(40, *stored, dtype=torch.int32) for name, stored in shape.items()}
    obs["x['rest'][0]"] = vectors = torch.randn(40, 4) * 3 + torch.arange(40)[:, None]
    obs["x['picture']"] = pictures = torch.randint(200, (40, 3, 12, 12), dtype=torch.uint8)
    counts, before = torch.rand(40) < 0.7, encoder(obs)
    for rows in slice(0, 7), slice(7, 40):
        encoder.observe({name: part[rows] for name, part in obs.items()}, counts[rows])

    pixels = pictures[counts].transpose(0, 1).flatten(1).T
    for name, pooled in ("x['rest'][0]", vectors[counts]), ("x['picture']", pixels):
        normalizer = encoder._by_name[name].normalizer
        assert_close(normalizer.mean.float(), pooled.float().mean(0))
        assert_close(normalizer.variance.float(), pooled.float().var(0, correction=0))
    assert_close(encoder(obs)[:, :12], before[:, :12])  # the bits, one-hot


def test_following_the_scale_of_returns_changes_no_prediction():
    critic, x, counts = (
        StateValue(3, read_spec((None,), NUMBER, NUMBER), ModelConfig()),
        torch.randn(9, 3),
        torch.ones(50, dtype=torch.bool),
    )
    critic.observe(torch.randn(50, 1), counts)
    before = critic.in_reward_units(x)
    critic.observe(100 * torch.randn(50, 1) + 30, counts)
    assert critic.returns.scale < 0.05
    assert_close(critic.in_reward_units(x), before, atol=1e-4, rtol=1e-4)


def test_the_mixer_never_falls_when_an_agents_value_rises():
    env_spec: EnvSpec = probe("relay", Relay)
    q = torch.randn(500, 3, requires_grad=True)
    team = Mixer(env_spec, ModelConfig())(q, 5 * torch.randn(500, 1))
    (slopes,) = torch.autograd.grad(team.sum(), q)
    assert slopes.min() >= 0 and slopes.max() > 0


@pytest.mark.parametrize(
    "shape", [(10, 10), (11, 16), (17, 24), (35, 20), (64, 37), (84, 84), (240, 320), (36, 999)]
)
def test_a_cnn_sees_every_edge_on_both_back_ends(shape):
    (part,) = read_parts(spaces.Box(0, 255, (*shape, 3), np.uint8), "observation", Roles())
    torch.manual_seed(0)
    encoder = ImageEncoder(part, convolve=True, clip=True, layer_norm=True)
    assert sum(weights.numel() for weights in encoder.parameters()) < 3.5e6
    images = torch.randint(128, (1, 3, *shape), dtype=torch.uint8).repeat(3, 1, 1, 1)
    images[1, :, -1], images[2, :, :, -1] = 255, 255
    plain = encoder.encode(images)
    assert (plain[1:] - plain[0]).abs().amax(1).min() > 1e-3
    encoder.use_kernels()
    torch.testing.assert_close(encoder.encode(images), plain, atol=1e-4, rtol=0)
