"""A recorded step checks itself, and whatever goes wrong leaves what plain steps would have."""

import logging
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn

from learner.device import cuda_graphs
from learner.device.cuda_graphs import CudaRecorder
from learner.optimizer import ALIGNMENT, Optimizer
from learner.statistics import Statistics
from learner.step import GradientStep
from tests.envs import Strict
from tests.helpers import assert_same, demonstrate, parts, rounds
from tests.learner.devices import Tracer, floats, on_each_device


class Points(NamedTuple):
    x: torch.Tensor
    live: torch.Tensor


class Network(nn.Module):
    """A step of it draws random numbers and changes a buffer. One parameter is never used."""

    def __init__(self):
        super().__init__()
        self.layer, self.unused = nn.Linear(3, 1), nn.Parameter(torch.ones(2))
        self.register_buffer("calls", torch.zeros(()))
        self.statistics = Statistics()

    def loss(self, group, points):
        self.calls += 1
        noisy = points.x + torch.randn_like(points.x)
        error = (self.layer(noisy).squeeze(1) - self.progress).square()
        return error.mean(), {"error": error}

    def other_loss(self, group, points):
        error = self.layer(points.x).squeeze(1).abs()
        return error.mean(), {"error": error}


def gradient_step(recorder, losses=(Network.loss,), count=8, device="cpu", sizes=(5,)):
    """All that the steps leave behind, and the step. The schedules stand still at first."""
    torch.manual_seed(0)
    network, found = Network().to(device), []
    optimizer = Optimizer(network, nn.Module(), nn.Module(), {}, lr=1.0, max_grad_norm=1.0)
    step = GradientStep(network, optimizer, None, {}, [])
    if recorder:
        recorder.owner = step
        step.record_with(recorder)
    losses = [partial(loss, network) for loss in losses]
    for index in range(count):
        step.schedule(*((0.0, 2**-6) if index < 6 else (0.5, 2**-7)), 0.0)
        for loss in losses:
            for size in sizes:
                x = torch.randn(size, 3, device=device)
                found.append(step(loss, {"all": Points(x, x[:, 0] < 9)})["all"]["error"])
    return [*found, *step.optimizer.tensors(), torch.rand(3, device=device)], step


class Again(Tracer):
    """Replays by running the Python again. Each subclass gets one thing wrong."""

    def record(self, step):
        return step(), lambda: self.replay(step)

    def replay(self, step):
        return step()


class Idle(Again):
    def record(self, step):
        result = step()
        return result, lambda: result


class Twice(Again):
    def replay(self, step):
        return step() and step()


class WrongResult(Again):
    def replay(self, step):
        floats(result := step())[0].mul_(1.001)
        return result


class Nudges(Again):
    """Changes one number of one tensor of the state."""

    def __init__(self, which):
        self.which = which

    def replay(self, step):
        result = step()
        self.owner.optimizer.tensors()[self.which].view(-1)[-1] += 1e-3
        return result


class DrawsMore(Again):
    def replay(self, step):
        return (step(), torch.rand(1))[0]


class BakesNoise(Again):
    def record(self, step):
        self.state = torch.get_rng_state()
        return super().record(step)

    def replay(self, step):
        torch.set_rng_state(self.state)
        return step()


class BakesInput(Again):
    """Keeps the recorded value of one argument: the samples, the progress or the rate."""

    def __init__(self, which):
        self.which, self.value = which, None

    def record(self, step):
        run = self.owner.recorded.step

        def noting(loss, inputs):
            self.place = floats(inputs[self.which])[0]
            self.value = self.place.clone()
            return run(loss, inputs)

        self.owner.recorded.step = noting
        recording = super().record(step)
        self.owner.recorded.step = run
        return recording

    def replay(self, step):
        self.place.copy_(self.value)
        return step()


class FailsAfterStep(Again):
    def __init__(self, where, error=RuntimeError):
        self.error = error
        setattr(self, where, self.fail)

    def fail(self, step):
        step()
        raise self.error("no")


WRONG = {
    "idle": Idle,
    "twice": Twice,
    "result": WrongResult,
    "parameter": partial(Nudges, 0),
    "first moment": partial(Nudges, 2),
    "second moment": partial(Nudges, 3),
    "buffer": partial(Nudges, -1),
    "draws": DrawsMore,
    "baked noise": BakesNoise,
    "baked samples": partial(BakesInput, 0),
    "baked progress": partial(BakesInput, 1),
    "baked rate": partial(BakesInput, 2),
    "rehearsal raises": partial(FailsAfterStep, "rehearse"),
    "capture raises": partial(FailsAfterStep, "record", TypeError),
    "replay raises": partial(FailsAfterStep, "replay"),
}


@pytest.mark.parametrize("wrong", WRONG)
def test_a_wrong_recorder_changes_nothing_and_gives_one_notice(wrong):
    found, step = gradient_step(WRONG[wrong]())
    torch.testing.assert_close(found, gradient_step(None)[0], rtol=0, atol=0)
    ((level, message),) = step.notices
    assert level == logging.WARNING and "cannot be a CUDA graph" in message


@pytest.mark.parametrize("recorder", [Again, Tracer])
def test_losses_of_equal_shapes_and_shapes_of_one_loss_each_get_their_graph(recorder):
    given = {"losses": (Network.loss, Network.other_loss), "sizes": (5, 4)}
    found, step = gradient_step(recorder(), **given)
    torch.testing.assert_close(found, gradient_step(None, **given)[0], rtol=0, atol=0)
    assert len(step.recorded.graphs) == 4 and not step.notices


def test_a_replay_that_goes_stale_later_is_caught_by_a_later_check():
    class Stale(Again):
        def replay(self, step):
            result = step()
            floats(result)[0].add_(self.owner.optimizer.groups["main"].state["step"] > 10)
            return result

    assert not gradient_step(Stale(), count=10)[1].notices
    assert len(gradient_step(Stale(), count=25)[1].notices) == 1


def test_ctrl_c_during_the_check_leaves_the_state_from_before_the_step():
    with pytest.raises(KeyboardInterrupt):
        gradient_step(recorder := FailsAfterStep("replay", KeyboardInterrupt))
    before = gradient_step(None, count=cuda_graphs.REHEARSALS)[1].optimizer.tensors()
    torch.testing.assert_close(recorder.owner.optimizer.tensors(), before, rtol=0, atol=0)


def test_an_error_of_the_loss_itself_is_raised_and_not_blamed_on_the_graph():
    with pytest.raises(ZeroDivisionError):
        gradient_step(recorder := Tracer(), [lambda *_: 1 / 0])
    assert not recorder.owner.notices


def test_a_new_loss_at_every_step_is_never_recorded_and_is_not_kept():
    recorded = cuda_graphs.Recorded(lambda loss, x: loss(x), Tracer())
    assert [int(recorded(partial(torch.add, n), torch.ones(1))) for n in range(40)][-1] == 40
    assert not recorded.graphs and len(recorded._rehearsals) <= cuda_graphs.MOST_GRAPHS


def reads_back(network, group, points):
    loss, found = network.loss(group, points)
    return (loss if points.x.sum() > 0 else 2 * loss), found


def test_a_step_that_branches_on_data_runs_plainly():
    found, step = gradient_step(Tracer(), [reads_back])
    torch.testing.assert_close(found, gradient_step(None, [reads_back])[0], rtol=0, atol=0)
    assert len(step.notices) == 1


@on_each_device
@pytest.mark.parametrize("algo", ["ppo", "bc"])
def test_compute_gradients_leaves_cloning_recordable_and_its_statistic_current(
    algo, device, tmp_path
):
    env = partial(Strict, "hybrid", "info", "nested")
    settings = {"bc.demos": demonstrate(tmp_path, env), "backend": "torch", "graphs": True}
    worker, learner = parts(algo, env, device=device, **settings)
    if device == "cpu":
        learner.step.record_with(Tracer())
    seen = set()
    for _ in range(8):
        rollout, _ = worker.collect(learner.weights())
        learner.compute_gradients(rollout)
        assert "bc_loss" not in learner.statistics()
        _, report = learner.learn(rollout)
        seen.add((learner.statistics() | report.statistics)["bc_loss"])
    assert len(seen) == 8 and len(learner.step.recorded.graphs) == 1


def test_aligned_parameters_learn_the_same_and_share_their_saved_state(monkeypatch):
    env = partial(Strict, "hybrid", "info", "nested")
    worker, packed = parts("a3c", env, device="cpu")
    monkeypatch.setitem(ALIGNMENT, "cpu", ALIGNMENT["cuda"])
    aligned = parts("a3c", env, device="cpu")[1]
    offsets = [{p.data_ptr() % 16 for p in one.model.parameters()} for one in (packed, aligned)]
    assert offsets[0] != {0} and offsets[1] == {0}
    rollout = rounds(worker, packed, 2)
    aligned.restore(packed.state())
    assert_same(aligned.state(), packed.state())
    for learner in (packed, aligned):
        torch.manual_seed(0)
        learner.learn(rollout)
    for part in ("model", "optimizer"):
        torch.testing.assert_close(aligned.state()[part], packed.state()[part])


@pytest.mark.gpu
def test_cuda_graphs_pass_their_check_and_equal_plain_steps(cuda):
    given = {"losses": (Network.loss, Network.other_loss), "device": cuda, "count": 25}
    found, step = gradient_step(CudaRecorder(), **given)
    assert not step.notices and len(step.recorded.graphs) == 2
    torch.testing.assert_close(found, gradient_step(None, **given)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("fails_in", ["rehearsal", "capture"])
def test_after_a_failed_capture_the_gpu_goes_on_as_before(fails_in, cuda):
    recorder, stream = CudaRecorder(), torch.cuda.current_stream()
    if fails_in == "capture":
        recorder.rehearse = lambda step: step()
    found, step = gradient_step(recorder, [reads_back], device=cuda)
    assert len(step.notices) == 1 and torch.cuda.current_stream() == stream
    expected = gradient_step(None, [reads_back], device=cuda)[0]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert not gradient_step(CudaRecorder(), device=cuda)[1].notices
