"""Attention as memory, on its own: what each step can read, and where gradients go."""

import pytest
import torch

from policies.networks import window
from policies.networks.window import AttentionCore
from tests.learner.devices import OnlyMeta

SIZE, WINDOW, COLUMNS = 6, 5, 3
NARROW, WIDE = 4, 9


def make_core(inputs=NARROW):
    """With weights under which every lag matters."""
    torch.manual_seed(0)
    core = AttentionCore(inputs, SIZE, WINDOW).double()
    for weights in core.parameters():
        torch.nn.init.normal_(weights, std=0.3)
    torch.nn.init.constant_(core.out.bias, 5.0)
    return core


def blank(core):
    return torch.zeros(COLUMNS, core.memory_size).double()


def never(rows):
    return torch.zeros(rows, COLUMNS, dtype=torch.bool)


def by_steps(core, x, first, memory, waits):
    """As a worker acts on `x [T, N, inputs]`."""
    outputs = []
    for row, begins, keeps in zip(x, first, waits, strict=True):
        output, changed = core.forward(row, begins, memory)
        memory = torch.where(keeps.unsqueeze(1), memory, changed)
        outputs.append(output)
    return torch.stack(outputs), memory


def at_once(core, x, first, memory, waits):
    """As the learner computes the same."""
    output, memory = core.forward(x.flatten(0, 1), first.flatten(), memory, waits.flatten())
    return output.unflatten(0, first.shape), memory


@pytest.mark.parametrize("inputs", [NARROW, WIDE])
@pytest.mark.parametrize("waiting", [0, 0.4])
@pytest.mark.parametrize("unroll", [1, 2, WINDOW, WINDOW + 1, 17, 60])
def test_sequences_of_any_length_equal_single_steps(unroll, waiting, inputs, monkeypatch):
    monkeypatch.setattr(window, "MOST_ROWS", 16)
    core, x = make_core(inputs), torch.randn(60, COLUMNS, inputs).double()
    first, waits = torch.rand(60, COLUMNS) < 0.1, torch.rand(60, COLUMNS) < waiting
    acting = learning = blank(core)
    for rows, begins, keeps in zip(*(one.split(unroll) for one in (x, first, waits)), strict=True):
        acted, acting = by_steps(core, rows, begins, acting, keeps)
        learned, learning = at_once(core, rows, begins, learning, keeps)
        torch.testing.assert_close((learned, learning), (acted, acting))


def test_pieces_of_a_long_sequence_pass_gradients_on(monkeypatch):
    monkeypatch.setattr(window, "MOST_ROWS", 4)
    core, x = make_core(WIDE), torch.randn(14, COLUMNS, WIDE).double().requires_grad_()
    first, waits = torch.rand(14, COLUMNS) < 0.1, torch.rand(14, COLUMNS) < 0.3
    outputs = [run(core, x, first, blank(core), waits)[0] for run in (by_steps, at_once)]
    gradients = [torch.autograd.grad(y.square().sum(), [x, *core.parameters()]) for y in outputs]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("run", [by_steps, at_once])
@pytest.mark.parametrize(
    ("begins", "waiting", "read"),
    [
        ([], [], [5, 6, 7, 8, 9, 10]),
        ([8], [], [8, 9, 10]),
        ([10], [], [10]),
        ([2, 11], [], [5, 6, 7, 8, 9, 10]),
        ([], [6, 9], [3, 4, 5, 7, 8, 10]),
        ([4], [6, 9], [4, 5, 7, 8, 10]),
    ],
)
def test_a_step_reads_exactly_the_window_of_its_own_episode(run, begins, waiting, read):
    core, x = make_core(), torch.randn(13, COLUMNS, NARROW).double().requires_grad_()
    first, waits = never(13), never(13)
    first[begins], waits[waiting] = True, True
    output, _ = run(core, x, first, blank(core), waits)
    (gradient,) = torch.autograd.grad(output[10, 1].sum(), x)
    assert gradient.any(2).nonzero().tolist() == [[row, 1] for row in read]


@pytest.mark.parametrize("run", [by_steps, at_once])
def test_an_episode_goes_the_same_whatever_came_before_it(run):
    core, x, first = make_core(), torch.randn(7, COLUMNS, NARROW).double(), never(7)
    alone = run(core, x[3:], first[3:], blank(core), never(4))
    first[3] = True
    output, memory = run(core, x, first, blank(core) + 1e6, never(7))
    torch.testing.assert_close((output[3:], memory), alone)


def test_the_order_of_earlier_steps_matters_and_their_time_in_the_episode_does_not():
    core, x = make_core(), torch.randn(9, COLUMNS, NARROW).double()

    def last(rows):
        return at_once(core, x[rows], never(len(rows)), blank(core), never(len(rows)))[0][-1]

    torch.testing.assert_close(last([3, 4, 5, 6, 7, 8]), last(range(9)))
    assert (last([3, 5, 4, 6, 7, 8]) - last(range(9))).abs().max() > 1e-3


def test_a_stored_window_gives_new_weights_the_output_and_gradient_of_the_whole_episode():
    core, x = make_core(), torch.randn(8, COLUMNS, NARROW).double()
    with torch.no_grad():
        _, stored = by_steps(core, x[:6], never(6), blank(core), never(6))
        for weights in core.parameters():
            weights += 0.3 * torch.randn_like(weights)
    found = []
    for rows, memory in (x, blank(core)), (x[6:], stored):
        output = at_once(core, rows, never(len(rows)), memory, never(len(rows)))[0][-2:]
        found.append([output, *torch.autograd.grad(output.sum(), list(core.parameters()))])
    torch.testing.assert_close(*found)
    assert all(gradient.any() for gradient in found[1])


@pytest.mark.parametrize(("inputs", "width"), [(1, 2), (SIZE, SIZE + 1), (1000, SIZE + 1)])
def test_an_entry_is_no_wider_than_its_input_or_the_layer(inputs, width):
    assert make_core(inputs).memory_size == WINDOW * width


def test_a_sequence_with_waits_reads_nothing_back():
    core, x = make_core(WIDE).to("meta"), torch.zeros(70, COLUMNS, WIDE).double().to("meta")
    flags, memory = never(70).to("meta"), blank(core).to("meta")
    with OnlyMeta():
        output, _ = at_once(core, x, flags, memory, flags)
        output.sum().backward()
    assert output.shape == (70, COLUMNS, SIZE)
