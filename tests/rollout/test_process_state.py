"""The default device, TF32 and CUDA's generators stay with whoever set them.

The `meta` device stands for a GPU: its tensors have no values, so nothing can be learned on it.
"""

import signal
from functools import partial
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch._utils import _LazySeedTracker

import rollick
from policies.model import set_precision
from rollick.store import checkpoints
from rollick.training import learner_builder
from rollout import process_state
from rollout.envs.probe import probe
from rollout.process_state import ProcessState, TorchModes
from tests.batched import TensorWalks
from tests.envs import Counter
from tests.helpers import assert_same, parts, rounds, train


@pytest.fixture(autouse=True)
def undone(monkeypatch):
    monkeypatch.setattr(process_state, "_set_by_making", {})
    with ProcessState():
        yield


def weights_of(run):
    return checkpoints.latest(run).learner["model"]


class OnMeta(Counter):
    def __init__(self):
        super().__init__()
        torch.set_default_device("meta")
        torch.set_float32_matmul_precision("medium")

    def step(self, action):
        assert torch.zeros(1).is_meta and torch.get_float32_matmul_precision() == "medium"
        return super().step(action)


@pytest.mark.parametrize(("algo", "memory"), [("ppo", {}), ("dqn", {"model__memory": "gru"})])
def test_a_simulator_s_default_device_is_its_own(algo, memory, tmp_path):
    before, given = TorchModes.current(), {"eval__every_steps": 50, **memory}
    train(tmp_path / "plain", algo, Counter, **given)
    train(tmp_path / "meta", algo, OnMeta, **given)
    assert rollick.evaluate(tmp_path / "meta", 2)["return_mean"] == 3
    assert_same(weights_of(tmp_path / "plain"), weights_of(tmp_path / "meta"))
    assert TorchModes.current() == before and torch.zeros(1).is_cpu


def test_a_batched_simulator_that_is_made_once_keeps_its_default_device(tmp_path):
    class Once(TensorWalks):
        def __init__(self, num_envs):
            super().__init__(num_envs, "SameStep")
            torch.set_default_device("meta")

        def reset(self, **options):
            with torch.device("cpu"):
                return super().reset(**options)

        def step(self, actions):
            assert torch.zeros(1).is_meta
            with torch.device("cpu"):
                return super().step(actions)

    assert train(tmp_path, "ppo", Once, eval__every_steps=50).metrics["updates"]
    assert torch.zeros(1).is_cpu


@pytest.mark.parametrize("algo", ["ppo", "rainbow"])
def test_the_caller_s_default_device_reaches_no_network(algo, tmp_path):
    def use(run):
        train(run, algo, "CartPole-v1", model__memory="gru")
        rollick.resume(run, steps=150)
        agent, obs = rollick.load(run), np.ones(4, np.float32)
        return agent.act(obs)[0], agent.value(obs), rollick.evaluate(run, 2)

    wanted = use(tmp_path / "plain")
    with torch.device("meta"):
        assert use(tmp_path / "meta") == wanted and torch.zeros(1).is_meta
    assert_same(weights_of(tmp_path / "plain"), weights_of(tmp_path / "meta"))


def test_nor_does_it_in_a_loop_of_one_s_own():
    def loop():
        worker, learner = parts("ppo", "CartPole-v1")
        learner.apply_gradients(learner.compute_gradients(rounds(worker, learner, 2)))
        return learner.weights().vector

    wanted = loop()
    torch.set_default_device("meta")
    np.testing.assert_array_equal(loop(), wanted)


def switches():
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32


class Noting(torch.nn.Identity):
    seen: ClassVar = set()

    def forward(self, x):
        if torch.is_grad_enabled():
            self.seen.add(switches())
        return x


@pytest.mark.parametrize(("precision", "callers"), [("auto", False), ("fp32", True)])
def test_tf32_holds_for_the_networks_alone(precision, callers, tmp_path, monkeypatch):
    def as_on_a_gpu(module, precision, device):
        set_precision(module, precision, torch.device("cuda"))

    class Simulator(Counter):
        def step(self, action):
            seen.add(switches())
            return super().step(action)

    monkeypatch.setattr(learner_builder, "set_precision", as_on_a_gpu)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = callers
    seen = set()
    Noting.seen.clear()
    train(tmp_path, "ppo", Simulator, precision=precision, model__network=Noting)
    assert Noting.seen == {(not callers, not callers)} and seen == {(callers, callers)}
    assert switches() == (callers, callers)


class Drawing(Counter):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def step(self, action):
        self.reward = self.draw()
        return super().step(action)


def assert_follows_the_seed_and_leaves_the_caller_s(draw, folder):
    torch.manual_seed(5)
    wanted = [draw() for _ in range(4)]
    torch.manual_seed(5)
    drawn, returns = [draw()], []
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        run = train(folder / name, "ppo", partial(Drawing, draw), 48, seed=seed, device="cpu")
        returns.append(run.metrics["return_mean"])
        drawn.append(draw())
    assert returns[0] == returns[1] != returns[2] and drawn == wanted


@pytest.fixture
def fake_cuda(monkeypatch):
    """Draws from a generator which torch takes for CUDA's, and starts as lazily."""
    generator = torch.Generator()
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    monkeypatch.setattr(torch.cuda, "_lazy_seed_tracker", _LazySeedTracker())
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(torch.cuda.random, "device_count", lambda: 1)

    def draw():
        if not torch.cuda.is_initialized():
            torch.cuda._initialized = True
            for seed, _ in filter(None, torch.cuda._lazy_seed_tracker.get_calls()):
                seed()
        return torch.rand((), generator=generator).item()

    with ProcessState():
        yield draw
        torch.cuda._initialized = False
    monkeypatch.undo()


def test_the_cuda_generator_is_treated_as_the_cpu_s(fake_cuda, tmp_path):
    assert_follows_the_seed_and_leaves_the_caller_s(fake_cuda, tmp_path)


@pytest.mark.parametrize("starts_cuda", [False, True])
def test_a_seed_that_waits_for_cuda_to_start_is_kept(starts_cuda, fake_cuda):
    torch.cuda.manual_seed_all(5)
    with ProcessState(7):
        assert not starts_cuda or fake_cuda() == first_draw(7)
    assert fake_cuda() == first_draw(5)


def first_draw(seed):
    return torch.rand((), generator=torch.Generator().manual_seed(seed)).item()


@pytest.mark.gpu
def test_so_is_a_real_one(cuda, tmp_path):
    assert_follows_the_seed_and_leaves_the_caller_s(
        lambda: torch.rand((), device=cuda).item(), tmp_path
    )


@pytest.mark.parametrize("absent", [["SIGALRM", "SIGHUP"], ["SIGALRM", "SIGHUP", "pthread_kill"]])
def test_a_hang_is_named_without_the_signals_of_unix(absent, monkeypatch):
    class Spinning(Counter):
        def reset(self, **options):
            while True:
                pass

    for name in absent:
        monkeypatch.delattr(signal, name)
    with pytest.raises(rollick.RunError, match=r"hung for `step_timeout_s`.* in reset\(\)"):
        probe("spinning", Spinning, timeout_s=0.2)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_there_ctrl_c_is_not_taken_for_a_hang(monkeypatch, tmp_path):
    class Interrupted(Counter):
        def reset(self, **options):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.delattr(signal, "SIGALRM")
    with pytest.raises(KeyboardInterrupt):
        probe("interrupted", Interrupted, timeout_s=60)
