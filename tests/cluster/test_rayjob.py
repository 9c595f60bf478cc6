"""The entrypoint of `examples/rayjob.yaml`, on test hosts that stand for its pods."""

import re

import pytest
import yaml

from rollick.store import checkpoints
from tests import warm
from tests.helpers import ROOT, metrics, wait_for

pytestmark = pytest.mark.cluster
JOB = yaml.safe_load((ROOT / "examples/rayjob.yaml").read_text())["spec"]


def options(group):
    """As KubeRay turns `rayStartParams` into options."""
    parameters = group["rayStartParams"].items()
    return [f"--{key}" if value == "true" else f"--{key}={value}" for key, value in parameters]


def start_pods(hosts, addresses):
    """Returns the head."""
    variables = warm.variables() | {"RAY_AUTH_TOKEN": "dummy"}
    head, worker = (hosts.boot_installed(one, **variables) for one in addresses)
    cluster = JOB["rayClusterSpec"]
    (workers,) = cluster["workerGroupSpecs"]
    head.run("ray", "start", "--head", *options(cluster["headGroupSpec"]))
    worker.run("ray", "start", f"--address={head.address}:6379", "--num-cpus=1", *options(workers))
    return head


def test_a_retry_on_a_new_cluster_goes_on_from_the_checkpoint(hosts):
    run = hosts.shared / "night"
    entrypoint, stores = re.subn(r"s3://\S+", str(run), JOB["entrypoint"])
    assert stores == 1
    entrypoint += " --set checkpoint_every_s=1"

    def submit(head, command):
        return head.run("bash", "-c", f"ray job submit {command}")

    def saved_steps():
        return checkpoints.latest(run).learner["steps"]

    submit(start_pods(hosts, ["192.0.2.10", "192.0.2.11"]), f"--no-wait -- {entrypoint}")
    first = wait_for(lambda: (run / "metrics.jsonl").exists() and metrics(run), 300)[0]
    wait_for(lambda: checkpoints.has_any(run) and saved_steps() > first["steps"])
    for host in hosts.all:
        host.switch_off()
    saved = saved_steps()

    head = start_pods(hosts, ["192.0.2.12", "192.0.2.13"])
    said = submit(head, f"-- {entrypoint} --steps {saved + 5000}")
    assert f"Run folder: {run}" in said
    assert metrics(run)[0] == first and saved_steps() >= saved + 5000
