"""The GPU path. Most of it is proved without one: on the `meta` device, and by tracing."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rollick
from learner.graphs import Recorded
from learner.step import GradientStep
from policies.layers import Tower, plain_tower
from rollick import presets
from rollick.plan import make_plan
from rollick.validation import merge
from rollout.batch import map_arrays
from tests.envs import Crowd, Strict
from tests.helpers import ALGORITHMS, assert_same, demonstrate, parts, rounds, small, train

MASKED = partial(Crowd, "branches", "info", "nested")
HYBRID = partial(Crowd, "hybrid", "info", "nested")
CASES = [
    (a, MASKED if presets.PRESETS[a].family == "q_learning" else HYBRID) for a in presets.PRESETS
]
every_algorithm = pytest.mark.parametrize(("algo", "env"), CASES, ids=list(presets.PRESETS))


def settings_for(algo, env, folder, **settings):
    return settings | ({"bc.demos": demonstrate(folder, env)} if algo == "bc" else {})


class OnlyMeta(TorchDispatchMode):
    """Reading a meta tensor back raises by itself. This refuses tensors that stayed behind."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        assert all(t.is_meta or not t.dim() for t in tensors), f"{function} has a CPU tensor"
        return result


def steps_on_meta(algo, env, settings, monkeypatch):
    plan = make_plan(
        presets.check(merge(small(algo, **settings), {"algo": algo, "workers": 0})), env
    )
    worker, on_cpu = parts(algo, env, **settings)
    with monkeypatch.context() as patch:  # parameters stay the same objects, as on the way to a GPU
        patch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
        learner, step = plan.recipe().learner_on("meta", plan.lessons), GradientStep.plain

    def guarded(*arguments):
        with OnlyMeta():
            return step(*arguments)

    # What may leave the device: weights, reports, and each group's new priorities.
    monkeypatch.setattr(learner.step, "plain", partial(guarded, learner.step))
    monkeypatch.setattr(learner, "weights", on_cpu.weights)
    monkeypatch.setattr(learner, "statistics", dict)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda t: torch.ones(t.shape) if t.is_meta else t)
    for _ in range(5):
        if learner.updates:
            break
        learner.learn(worker.collect(on_cpu.weights())[0])
    return learner.updates


@pytest.mark.parametrize("memory", ["none", "lstm"])
@every_algorithm
def test_a_step_stays_on_the_device_and_reads_nothing_back(
    algo, env, memory, tmp_path, monkeypatch
):
    settings = settings_for(algo, env, tmp_path, model__memory=memory, unroll=4, minibatch=12)
    settings |= {"epochs": 1} if algo in ("ppo", "mappo", "appo") else {}
    assert steps_on_meta(algo, env, settings, monkeypatch) > 0


def test_so_does_a_replay_on_the_device(monkeypatch):
    assert steps_on_meta("r2d2", MASKED, {"replay_on_device": True}, monkeypatch) > 0


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_so_do_reward_signals_and_the_cloning_loss(algo, tmp_path, monkeypatch):
    env = partial(Strict, "hybrid", "info", "nested")
    demos = demonstrate(tmp_path, env)
    settings = {"bc.demos": demos, "rewards.gail": {"demos": demos, "vail": True}}
    settings |= {"rewards.rnd": {}, "rewards.curiosity": {}, "model.memory": "gru"}
    assert steps_on_meta(algo, env, settings, monkeypatch) > 0


class Tracer:
    """Like a CUDA graph, it keeps the operations and none of the Python around them."""

    recorded = 0

    def rehearse(self, step):
        return step()

    def record(self, step):
        found = []
        graph = make_fx(lambda: found.append(step()) or _flat(found[0]))()
        places, self.recorded = _flat(found[0]), self.recorded + 1

        @torch.no_grad()
        def replay():
            for place, value in zip(places.values(), graph().values(), strict=True):
                place.detach().copy_(value.detach())
            return found[0]

        return found[0], replay


def plainly(tower, x, frozen=False):
    """As on a GPU."""
    return plain_tower(x, tower.activation, *(t.detach() if frozen else t for t in tower._tensors))


def _flat(found):
    return {
        n: t for n, t in enumerate(tree_leaves(found)) if t is not None and t.is_floating_point()
    }


@every_algorithm
def test_a_step_traces_whole_and_its_replay_learns_the_same(algo, env, tmp_path, monkeypatch):
    monkeypatch.setattr(Tower, "forward", plainly)
    settings, states = settings_for(algo, env, tmp_path, model__memory="none", steps=200), []
    if algo in ("ppo", "mappo"):
        settings["epochs"] = 2  # over many steps, Adam magnifies differences in rounding
    for tracer in (None, Tracer()):
        worker, learner = parts(algo, env, **settings)
        learner.step.recorded = tracer and Recorded(learner.step.plain, tracer)
        rounds(worker, learner, 7)
        states.append(learner.state()["model"])
    assert tracer.recorded == 1 and not learner.step.recorded.failed and learner.updates > 5
    map_arrays(partial(np.testing.assert_allclose, atol=1e-4), *states)


def test_a_step_that_cannot_be_recorded_runs_plainly_with_one_notice(caplog):
    def step(_, x):
        return x + 1 if x.sum() > 0 else x

    recorded = Recorded(step, Tracer())
    assert [recorded(None, torch.tensor([n])).item() for n in [1.0, -1.0] * 4] == [2, -1] * 4
    assert caplog.text.count("cannot be a CUDA graph") == 1


def test_staged_shipments_teach_the_same_and_dropped_ones_are_forgotten():
    (worker, plain), (_, staging) = parts("a3c", HYBRID), parts("a3c", HYBRID)
    dropped, first, second = (worker.collect(plain.weights())[0] for _ in range(3))
    staging.stage(dropped)
    staging.stage(second)
    for learner in (plain, staging):
        torch.manual_seed(0)
        learner.learn(first, second)
    assert_same(staging.state(), plain.state())
    assert not staging.uploader._staged


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["none", "gru"])
@every_algorithm
def test_a_gpu_computes_what_the_cpu_does(algo, env, memory, tmp_path, monkeypatch):
    settings = settings_for(algo, env, tmp_path, model__memory=memory, precision="fp32")
    (worker, cpu), (_, gpu) = (parts(algo, env, device=d, **settings) for d in ("cpu", "cuda"))
    shipment = rounds(worker, cpu, 3)
    gpu.restore(cpu.state())
    with monkeypatch.context() as patch:  # the two devices draw other numbers
        patch.setattr(torch, "randn_like", torch.zeros_like)
        patch.setattr(
            torch, "randint", lambda high, size, device: torch.arange(*size).to(device) % high
        )
        gradients = [learner.compute_gradients(shipment) for learner in (gpu, cpu)]
    map_arrays(partial(np.testing.assert_allclose, atol=1e-3), *gradients)
    rounds(worker, gpu, 8)
    assert gpu.statistics()["skipped_updates"] == 0 and not gpu.step.recorded.failed


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_checkpoint_resumes_on_the_other_device(algo, devices, tmp_path):
    before = train(tmp_path, algo, MASKED, device=devices[0]).metrics
    after = rollick.resume(tmp_path, steps=300, env=MASKED, settings={"device": devices[1]}).metrics
    assert after["updates"] > before["updates"] and after["skipped_updates"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("algo", "more"), [("ppo", {}), ("dqn", {"replay_on_device": True})])
def test_a_gpu_learner_learns_through_ray(algo, more, tmp_path):
    settings = {"device": "cuda", "stop_return": 200} | more
    last = rollick.train(
        algo, "CartPole-v1", steps=300_000, out=tmp_path, settings=settings
    ).metrics
    assert last["return_mean"] >= 200
