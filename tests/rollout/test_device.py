"""Acting and gathering on a device. Without a GPU, the CPU or the `meta` device stands for it."""

from functools import partial

import numpy as np
import pytest
import torch

import rollick
from rollick.training.builder import Builder
from rollout.batch import leaves, map_arrays
from rollout.device.tensors import TensorEnvs
from rollout.gathering import Gatherer
from tests.batched import Reach, Teams, TensorWalks, Walk, transitions
from tests.envs import Crowd
from tests.helpers import DISTINCT, parts, rounds, train
from tests.learner.devices import OnlyMeta


@pytest.mark.parametrize("unroll", [1, 2, 5])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_transitions_equal_those_of_separate_environments(mode, unroll, request):
    wanted = transitions(Walk, unroll=unroll, minibatch=3)
    request.getfixturevalue("on_cpu")
    worker, _ = parts("ppo", env := partial(TensorWalks, mode=mode))
    assert isinstance(worker.gatherer.envs, TensorEnvs)
    assert transitions(env, unroll=unroll, minibatch=3) == wanted


@pytest.mark.parametrize("algo", DISTINCT)
def test_every_algorithm_learns_from_tensors_and_evaluates_between(algo, on_cpu, tmp_path):
    env = partial(Teams, keyed=len(algo) % 2 == 0)
    last = train(tmp_path, algo, env, model__clock=algo != "rainbow", eval__every_steps=40).metrics
    assert last["updates"] and not last["skipped_updates"] and 2 <= last["length_mean"] <= 3


@pytest.mark.parametrize("env", [Reach, Teams, partial(TensorWalks, mode="SameStep")])
@pytest.mark.parametrize(("memory", "unroll"), [("gru", 8), ("attention", 1), ("attention", 2)])
def test_the_learner_recomputes_the_log_probabilities_from_carried_rows_too(
    env, memory, unroll, on_cpu
):
    settings = {"model.memory": memory, "unroll": unroll, "minibatch": 3 * unroll, "lr": 1e-30}
    worker, learner = parts("ppo", env, normalize_observations=False, **settings)
    ahead = 0
    for _ in range(48 // unroll):
        rollout, _ = worker.collect(learner.weights())
        ahead += worker.gatherer.rows.buffers["group_0"].furthest
        assert all(isinstance(leaf, torch.Tensor) for leaf in leaves(rollout.rows))
        for group, samples in learner.update.whole_batch(rollout.rows).items():
            acted = rollout.rows.groups[group].log_prob.flatten(0, 2)
            torch.testing.assert_close(samples.log_prob[samples.live], acted[samples.live])
    assert ahead


def test_separate_environments_give_the_same_rollout_from_a_device(request):
    def rollout():
        worker, learner = parts("ppo", partial(Crowd, "hybrid", "info"), model__memory="lstm")
        return worker.collect(learner.weights())[0].rows

    wanted = rollout()
    request.getfixturevalue("on_cpu")
    map_arrays(partial(np.testing.assert_allclose, atol=1e-5), rollout(), wanted)


@pytest.mark.parametrize(
    ("algo", "env"), [("ppo", Reach), ("sac", Reach), ("mappo", Teams), ("r2d2", Teams)]
)
def test_a_step_stays_on_the_device_and_reads_nothing_back(algo, env, monkeypatch):
    step, steps = Gatherer._step, []

    def guarded(*arguments):
        with OnlyMeta():
            steps.append(step(*arguments))
        return steps[-1]

    monkeypatch.setattr(Gatherer, "_step", guarded)
    # Parameters stay the same objects, as on the way to a GPU.
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    monkeypatch.setattr(Builder, "_shared_device", lambda _: "meta")
    monkeypatch.setattr(
        torch.Tensor, "cpu", lambda t: torch.zeros(t.shape, dtype=t.dtype) if t.is_meta else t
    )
    settings = {"model__clock": True} | ({"warmup": 0} if algo in ("sac", "r2d2") else {})
    worker, learner = parts(algo, partial(env, device="meta"), **settings)
    rollout, _ = worker.collect(learner.weights())
    assert steps == [[]] * 8 and all(leaf.is_meta for leaf in leaves(rollout.rows))


def test_wrong_values_are_named_before_anything_is_learned(on_cpu):
    worker, learner = parts("ppo", Reach)
    rounds(worker, learner, 1)
    worker.pool.envs[0].place[1] = torch.nan
    with pytest.raises(rollick.RunError, match=r"observation\['policy'\] holds NaN"):
        worker.collect(learner.weights())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(rollick.UsageError, match="a worker finds no GPU"):
        parts("ppo", "CartPole-v1", worker_device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_on_a_gpu_rollouts_stay_there(algo, cuda, tmp_path):
    worker, learner = parts(algo, partial(Reach, device="cuda"))
    assert all(leaf.is_cuda for leaf in leaves(rounds(worker, learner, 3).rows)) and learner.updates
    assert train(tmp_path, algo, "Pendulum-v1", worker_device="cuda").metrics["updates"]
