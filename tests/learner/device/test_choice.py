"""The learner finds out where it can compute, and says so. Faulty GPUs are stand-ins."""

import logging
import subprocess
import sys
import warnings
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
from ray.exceptions import RayActorError

from learner.device.choice import choose_device
from policies.errors import UsageError
from rollick.runtime import host
from tests.helpers import ROOT, metrics, parts, train
from tests.learner.devices import on_each_device


def old_driver():
    text = "CUDA initialization: The driver is too old. (Triggered internally at a.cpp:1.)"
    warnings.warn(text, stacklevel=1)
    return False


def no_kernels(*args, **kwargs):
    raise RuntimeError("CUDA error: no kernel image is available\nFor debugging consider")


@pytest.mark.parametrize(
    ("built", "available", "visible", "level", "why"),
    [
        (False, bool, "0", logging.INFO, "has no CUDA"),
        (True, bool, "0", logging.INFO, "torch finds no GPU"),
        (True, bool, "", logging.INFO, "no GPU is assigned"),
        (True, old_driver, "0", logging.WARNING, "The driver is too old."),
        (True, lambda: True, "0", logging.WARNING, "no kernel image is available."),
    ],
)
def test_auto_falls_back_with_the_reason_and_cuda_is_refused_with_it(
    built, available, visible, level, why, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(torch.cuda, "is_available", available)
    monkeypatch.setattr(torch, "ones", no_kernels)
    name, notice = choose_device("auto")
    assert name == "cpu" and notice[0] == level and why in notice[1] and "\n" not in notice[1]
    with pytest.raises(UsageError, match=why):
        choose_device("cuda")


@on_each_device
def test_the_log_and_the_metrics_name_the_device(device, tmp_path, caplog):
    caplog.set_level(logging.INFO, "rollick")
    said = f"The learner computes on the {'GPU' if device == 'cuda' else 'CPU'}"
    last = train(tmp_path, "ppo", "CartPole-v1", device=device).metrics
    assert caplog.text.count(said) == 1 and last["device_cuda"] == (device == "cuda")
    parts("ppo", "CartPole-v1", device=device)
    assert caplog.text.count(said) == 2


@pytest.fixture
def runner(monkeypatch):
    """A learner's actor without Ray, and a function that announces a rollout to it."""
    monkeypatch.setattr(host.ray, "get_gpu_ids", lambda: [0])
    runner = host.Learner()
    _, runner.part = parts("ppo", "CartPole-v1", device="cpu")

    def announce(outcome):
        future = Future()
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
        runner.expect([SimpleNamespace(future=lambda: future)])
        runner._staging.submit(int).result()
        return [text for level, text in runner.call("status").notices if level > logging.INFO]

    return runner, announce


def test_staging_reports_its_error_once_and_never_runs_on_the_cpu(runner):
    runner, announce = runner
    assert announce("not a rollout") == []
    runner.part.uploader.stages = True
    assert announce(RayActorError()) == []  # the driver replaces a lost worker
    (notice,) = announce("not a rollout")
    assert "no attribute 'rows'" in notice
    assert announce("not a rollout") == []


# Ray is told of two GPUs, which torch cannot use. The first probe holds both, as another job.
SHARED_GPU = """
import os, sys, time, ray, rollick
from contextlib import ExitStack
from rollick.algorithms.resolve import check
from rollick.runtime import cluster, host, placement
from tests.envs import Counter
from tests.helpers import small

del cluster.LOCAL_ENVIRONMENT[cluster.OWN_RAY]
os.environ["CUDA_VISIBLE_DEVICES"] = "98,99"
start = ray.init
ray.init = lambda *args, **options: start(*args, **options, num_gpus=2)

@ray.remote(num_cpus=0)
class Probe(host.Learner):
    def visible(self):
        return os.environ.get("CUDA_VISIBLE_DEVICES")

class Seeing(Counter):
    def step(self, action):
        assert os.getpid() == driver or os.environ["CUDA_VISIBLE_DEVICES"] == ""
        return super().step(action)

def train(name, **settings):
    try:
        out, settings = f"{sys.argv[1]}/{name}", small("ppo", **settings)
        rollick.train("ppo", Seeing, steps=50, workers=1, out=out, settings=settings)
    except rollick.UsageError as error:
        print(name, error)

driver = os.getpid()
with ExitStack() as stack:
    cluster._start_local(stack, 3)
    acting = check({"algo": "ppo", "workers": 3, "worker_device": "cuda"})
    print(placement.Placement(acting, False).options("worker")["num_gpus"])
    train("idle")
    other = Probe.options(num_gpus=2).remote()
    print(sorted(ray.get(other.visible.remote()).split(",")))
    while ray.available_resources().get("GPU"):
        time.sleep(0.05)
    train("unshared", worker_device="cuda")
    train("beside")
"""


def test_actors_use_the_gpus_that_ray_gave_them_and_no_other(tmp_path):
    command = [sys.executable, "-c", SHARED_GPU, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    share, idle, visible, unshared = done.stdout.splitlines()
    assert share == "0.333" and visible == "['98', '99']"
    assert idle.startswith("idle Ray gave the learner a GPU") and "set `device` to cpu" in idle
    assert unshared.startswith("unshared") and "`worker_resources.GPU`" in unshared
    assert "No GPU is free" in done.stderr and "computes on the CPU, because" in done.stderr
    assert metrics(tmp_path / "beside")[-1]["device_cuda"] == 0
