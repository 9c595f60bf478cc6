"""The GPU path. Much of it is tested without one: on the `meta` device, and by tracing."""

from functools import partial

import numpy as np
import pytest
import torch

import rollick
from learner.step import GradientStep
from rollick import algorithms
from rollick.algorithms import resolve
from rollick.config.nested import merge
from rollick.training.learner_builder import learner_on
from rollick.training.plan import make_plan
from rollout.batch import map_arrays
from rollout.process_state import ProcessState
from tests.costly import Drivers, Throttle
from tests.envs import Crowd, Strict
from tests.helpers import (
    ALGORITHMS,
    DDPG,
    HABIT,
    VARIANTS,
    assert_same,
    demonstrate,
    parts,
    rounds,
    small,
    train,
)
from tests.learner.devices import OnlyMeta, Tracer

MASKED = partial(Crowd, "branches", "info", "nested")
HYBRID = partial(Crowd, "hybrid", "info", "nested")
BOX = partial(Crowd, "box", None, "nested")
TAKING = {"continuous": MASKED, "discrete": BOX}
CASES = [
    pytest.param(name, next((TAKING[k] for k in TAKING if k in one.refuses), HYBRID), id=name)
    for name, one in algorithms.ALGORITHMS.items()
    if name not in VARIANTS
]
CASES.append(pytest.param(DDPG, BOX, id="own"))
every_algorithm = pytest.mark.parametrize(("algo", "env"), CASES)


def settings_for(algo, env, folder, **settings):
    settings["threads"] = 1
    if algo in ("bc", "offline_iql", "cql"):
        settings |= {"data": demonstrate(folder, env), "updates_per_step": 0.125}
    return settings


def steps_on_meta(algo, env, settings, monkeypatch):
    plan = make_plan(
        resolve.check(merge(small(algo, **settings), {"algo": algo, "workers": 0})), env
    )
    worker, on_cpu = parts(algo, env, **settings)
    with monkeypatch.context() as patch, ProcessState(ours=True):
        # Parameters stay the same objects, as on the way to a GPU.
        patch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
        learner, step = learner_on("meta", plan.builder(), plan.learner_inputs), GradientStep.plain

    def guarded(*arguments):
        with OnlyMeta():
            return step(*arguments)

    # What may leave the device: weights, reports, and each group's new priorities.
    monkeypatch.setattr(learner.step, "plain", partial(guarded, learner.step))
    monkeypatch.setattr(learner, "weights", on_cpu.weights)
    monkeypatch.setattr(learner, "statistics", dict)
    monkeypatch.setattr(
        torch.Tensor, "cpu", lambda t: torch.ones_like(t, device="cpu") if t.is_meta else t
    )
    for _ in range(5):
        if learner.updates:
            break
        learner.learn(worker.collect(on_cpu.weights())[0])
    return learner.updates


@pytest.mark.parametrize("memory", ["none", "lstm", "attention"])
@every_algorithm
def test_a_step_stays_on_the_device_and_reads_nothing_back(
    algo, env, memory, tmp_path, monkeypatch
):
    settings = settings_for(algo, env, tmp_path, model__memory=memory, unroll=4, minibatch=12)
    settings |= {"epochs": 1} if algo in ("ppo", "mappo", "poca", "nashpg", "appo") else {}
    assert steps_on_meta(algo, env, settings, monkeypatch) > 0


def test_so_does_a_replay_on_the_device(monkeypatch):
    assert steps_on_meta("r2d2", MASKED, {"replay_on_device": True}, monkeypatch) > 0


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_so_do_reward_signals_and_added_losses(algo, tmp_path, monkeypatch):
    env = partial(Strict, "hybrid", "info", "nested")
    demos = demonstrate(tmp_path, env)
    settings = {"bc.demos": demos, "rewards.gail": {"demos": demos, "vail": True}}
    settings |= {"rewards.rnd": {}, "rewards.curiosity": {}, "model.memory": "gru"}
    settings["losses"] = [HABIT]
    assert steps_on_meta(algo, env, settings, monkeypatch) > 0


@pytest.mark.parametrize("algo", ["ppo", "poca", "sac"])
def test_so_do_constraints(algo, monkeypatch):
    assert steps_on_meta(algo, Drivers, {"constraints.cost": 1}, monkeypatch) > 0


def test_a_replayed_step_follows_the_multipliers():
    settings, states = {"constraints.cost": 0.1, "steps": 200, "tau": 0.5}, []
    for tracer in (None, Tracer()):
        worker, learner = parts("sac", Throttle, backend="torch", **settings)
        if tracer:
            learner.step.record_with(tracer)
        rounds(worker, learner, 7)
        states.append(learner.state()["model"])
    assert tracer.recorded == 1 and learner.streams.costs.multipliers.values[0] > 2
    map_arrays(partial(np.testing.assert_allclose, atol=1e-4), *states)


@every_algorithm
def test_a_step_traces_whole_and_its_replay_learns_the_same(algo, env, tmp_path):
    settings, states = settings_for(algo, env, tmp_path, model__memory="none", steps=200), []
    if algo in ("ppo", "mappo", "poca", "nashpg"):
        settings["epochs"] = 2  # over many steps, Adam magnifies differences in rounding
    for tracer in (None, Tracer()):
        worker, learner = parts(algo, env, backend="torch", **settings)
        if tracer:
            learner.step.record_with(tracer)
        rounds(worker, learner, 7)
        states.append(learner.state()["model"])
    assert not learner.step.recorded.failed, learner.status().notices
    assert tracer.recorded == (2 if algo in (DDPG, "td3", "xqc") else 1) and learner.updates > 5
    map_arrays(partial(np.testing.assert_allclose, atol=1e-4), *states)


def test_staged_rollouts_teach_the_same_and_dropped_ones_are_forgotten():
    (worker, plain), (_, staging) = parts("a3c", HYBRID), parts("a3c", HYBRID)
    dropped, first, second = (worker.collect(plain.weights())[0] for _ in range(3))
    plain.stage(second)
    assert not plain.uploader._staged  # a learner on the CPU has nothing to upload
    staging.uploader.stages = True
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
def test_a_gpu_computes_what_the_cpu_does(algo, env, memory, gpu, tmp_path, monkeypatch):
    settings = settings_for(algo, env, tmp_path, model__memory=memory, precision="fp32")
    (worker, cpu), (_, other) = (parts(algo, env, device=d, **settings) for d in ("cpu", gpu))
    rollout = rounds(worker, cpu, 3)
    other.restore(cpu.state())
    for data in filter(None, (cpu.update.data, other.update.data)):
        data._rng = np.random.default_rng(0)
    with monkeypatch.context() as patch:  # the two devices draw other numbers
        patch.setattr(torch, "randn_like", torch.zeros_like)
        patch.setattr(
            torch, "randint", lambda high, size, device: torch.arange(*size).to(device) % high
        )
        gradients = [learner.compute_gradients(rollout) for learner in (other, cpu)]
    map_arrays(partial(np.testing.assert_allclose, atol=1e-3), *gradients)
    rounds(worker, other, 8)
    assert other.statistics()["skipped_updates"] == 0
    if gpu == "cuda":
        assert other.step.recorded.graphs  # if not, the log says why
        assert {parameter.data_ptr() % 16 for parameter in other.model.parameters()} == {0}


@pytest.mark.gpu
@pytest.mark.parametrize("order", [1, -1], ids=["to_gpu", "to_cpu"])
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_checkpoint_resumes_on_the_other_device(algo, order, gpu, tmp_path):
    if gpu == "cpu" and order == -1:
        pytest.skip("on the CPU, both orders are the same test")
    devices = ["cpu", gpu][::order]
    before = train(tmp_path, algo, MASKED, device=devices[0], threads=1).metrics
    after = rollick.resume(tmp_path, steps=300, env=MASKED, settings={"device": devices[1]}).metrics
    assert after["updates"] > before["updates"] and after["skipped_updates"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("algo", "more"), [("ppo", {}), ("dqn", {"replay_on_device": True})])
def test_a_gpu_learner_learns_through_ray(algo, more, gpu, tmp_path, caplog):
    target = 200 if gpu == "cuda" else 50
    settings = {"device": "auto" if gpu == "cuda" else gpu, "stop_return": target} | more
    run = rollick.train(algo, "CartPole-v1", steps=300_000, out=tmp_path, settings=settings)
    assert run.metrics["return_mean"] >= target and run.metrics["device_cuda"] == (gpu == "cuda")
    assert "CUDA graph" not in caplog.text and "Uploading" not in caplog.text
