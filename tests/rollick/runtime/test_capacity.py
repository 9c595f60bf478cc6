"""What cannot fit in memory is refused before it is allocated."""

import tracemalloc
from functools import partial

import psutil
import pytest
import torch
from torch import nn

import rollick
from policies.errors import RunError, UsageError
from rollick.algorithms import resolve
from rollick.config.nested import merge
from rollick.runtime import capacity
from rollick.training.plan import make_plan
from rollout.batch import leaves
from rollout.process_state import ProcessState
from tests.envs import Crowd
from tests.helpers import small, train
from tests.learner.devices import on_each_device

GB = 10**9


@pytest.fixture
def one_gigabyte(monkeypatch):
    """That is the container's limit, and initialising a large layer fails the test."""
    room = capacity.Room(GB, "within the container's limit")
    monkeypatch.setattr(capacity, "host_room", lambda: room)
    initialize = nn.init.kaiming_uniform_

    def only_small(tensor, *args, **kwargs):
        if tensor.numel() > 10**6:
            pytest.fail("a large layer was initialised")
        return initialize(tensor, *args, **kwargs)

    monkeypatch.setattr(nn.init, "kaiming_uniform_", only_small)


def wide(inputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Linear(8, 10**8), nn.Linear(10**8, 1))


@pytest.mark.parametrize(
    ("algo", "settings", "named"),
    [
        ("ppo", {"model.hidden": [4096] * 3}, "`model.hidden`"),
        ("ppo", {"model.memory": "lstm", "model.memory_size": 4096}, "`model.memory_size`"),
        ("dqn", {"model.memory": "attention", "unroll": 1, "minibatch": 2**16}, "`model.memory_w"),
        ("ppo", {"rewards.curiosity.hidden": [4096] * 3}, "`rewards.curiosity.hidden`"),
        ("ppo", {"model.network": wide}, "the size of `model.network`"),
        ("ppo", {"envs_per_worker": 4096, "unroll": 4096}, "`envs_per_worker` or `unroll`"),
        ("ppo", {"envs_per_worker": 4, "unroll": 4, "batch": 2**24}, "`batch`"),
        ("dqn", {"minibatch": 2**22}, "`minibatch`"),
        ("dqn", {"replay_size": 10**8}, "`replay_size`"),
    ],
)
def test_the_message_names_what_to_lower(algo, settings, named, one_gigabyte):
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=f"Lower {named}"):
            rollick.build(algo, "CartPole-v1", settings | {"device": "cpu"})
        assert tracemalloc.get_traced_memory()[1] < GB / 10
    finally:
        tracemalloc.stop()


def plan_of(algo, env, settings):
    return make_plan(resolve.check(merge(settings, {"algo": algo, "workers": 0})), env)


def test_a_worker_checks_its_own_machine(one_gigabyte):
    builder = plan_of("dqn", "CartPole-v1", {"model.hidden": [8192] * 4}).builder()
    with pytest.raises(UsageError, match="container's limit"):
        builder.worker()


@pytest.mark.parametrize("memory", ["none", "lstm"])
@pytest.mark.parametrize("algo", ["ppo", "mappo", "qmix", "sac"])
def test_the_sizes_are_lower_bounds_and_not_far_off(algo, memory):
    settings = small(algo, model__hidden=[384, 384], model__memory=memory, device="cpu")
    plan = plan_of(algo, partial(Crowd, "branches", "info", "nested"), settings)
    builder = plan.builder()
    with ProcessState(ours=True):
        learner = builder.learner(plan.learner_inputs)
    sizes = plan.env_spec, plan.model_config, builder.settings
    foreseen = sum(need.nbytes for need in capacity.model_needs(*sizes, trained=True))
    weights = learner.optimizer.groups["main"].flat.nbytes
    assert 0.2 < foreseen / (capacity.TRAINED_COPIES * weights) <= 1
    shipped = sum(a.nbytes for a in leaves(builder.worker().collect(learner.weights())[0].rows))
    assert 0.5 < capacity.rollout_need(*sizes).nbytes / shipped <= 1


V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file 30\ntotal_rss 9\n"
V2 = "memory.max", "memory.current", "anon 9\nactive_file 10\ninactive_file 20\n"


@pytest.mark.parametrize(
    ("listing", "files", "limits", "free"),
    [
        ("0::/", V2, {"": 1000}, 930),
        ("0::/pod/box", V2, {"pod": 500, "pod/box": "max"}, 430),
        ("3:cpu:/\n2:memory:/docker/unseen\n0::/", V1, {"memory": 1000}, 930),
        ("2:memory:/job", V1, {"memory": 2**63 - 4096, "memory/job": 700}, 630),
        ("0::/", V2, {"": "max"}, 5000),
        (None, V2, {}, 5000),
    ],
)
def test_a_container_s_limit_counts_and_its_file_cache_is_free(
    listing, files, limits, free, tmp_path, monkeypatch
):
    memory = psutil.virtual_memory()._replace(available=5000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    if listing:
        (tmp_path / "proc/self").mkdir(parents=True)
        (tmp_path / "proc/self/cgroup").write_text(listing)
    for group, limit in limits.items():
        (folder := tmp_path / "sys/fs/cgroup" / group).mkdir(parents=True)
        (folder / files[0]).write_text(f"{limit}\n")
        (folder / files[1]).write_text("100\n")
        (folder / "memory.stat").write_text(files[2])
    assert capacity.host_room(tmp_path).nbytes == free


class Greedy(nn.Module):
    """From the gradient step on, or with `at_once` from its first trial, it asks for petabytes."""

    def __init__(self, inputs, at_once):
        super().__init__()
        self.at_once = at_once

    def forward(self, x):
        if self.at_once or torch.is_grad_enabled():
            x.new_empty(2**50)
        return x


@on_each_device
@pytest.mark.parametrize("at_once", [False, True])
def test_an_allocation_that_fails_all_the_same_gets_one_message(at_once, device, tmp_path):
    own = {"model__network": Greedy, "model__network_args": {"at_once": at_once}}
    with pytest.raises(RunError, match=r"The learner ran out of memory. Lower `minibatch`"):
        train(tmp_path, "ppo", "CartPole-v1", device=device, **own)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{"model.hidden": [65536] * 8}, {"replay_size": 10**9, "replay_on_device": True}]
)
def test_the_gpu_s_memory_counts(settings, cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (GB, GB))
    with pytest.raises(UsageError, match=r"Lower `(model.hidden|replay_size)`"):
        rollick.build("dqn", "CartPole-v1", settings | {"device": cuda})
