"""On a Ray whose private names have moved, a run says so and starts nothing."""

import os
import pkgutil
import sys

import pytest
import ray

import rollick
from rollick.runtime import cluster
from tests.envs import Counter

MOVED = [
    *cluster._guards(),
    "ray._private.ray_constants.PROCESS_TYPE_DASHBOARD_AGENT",
    "ray._private.ray_constants.DEBUG_AUTOSCALING_STATUS",
    "ray._private.services.find_gcs_addresses",
    "ray._private.utils.read_ray_address",
    "ray._private.worker._global_node",
    "ray._raylet.METRICS_AGENT_PORT_NAME",
    "ray._raylet.persist_port",
    "ray.autoscaler.v2.sdk.get_cluster_status",
    "ray.autoscaler.v2.utils.is_autoscaler_v2",
    "ray.experimental.internal_kv._internal_kv_get",
]


class Started(Exception):
    """Raised in place of starting Ray."""


@pytest.fixture
def train(monkeypatch, tmp_path):
    """Trains as a new process would, as far as `ray.init`, which never starts anything here."""

    def init(*args, **kwargs):
        raise Started(ray._private.ray_constants.ENABLE_RAY_CLUSTER)

    monkeypatch.setattr(ray, "init", init)
    for name in "actors", "placement":
        monkeypatch.delitem(sys.modules, f"rollick.runtime.{name}", raising=False)
    before, environment = {name: pkgutil.resolve_name(name) for name in MOVED}, dict(os.environ)
    yield lambda: rollick.train("ppo", Counter, workers=1, out=tmp_path / "run")
    monkeypatch.undo()
    assert before == {name: pkgutil.resolve_name(name) for name in MOVED}
    assert cluster.LOCAL_ENVIRONMENT.keys() & os.environ.keys() <= environment.keys()
    assert not (tmp_path / "run").exists()


def test_with_every_name_in_place_ray_is_started_behind_the_guards(train):
    with pytest.raises(Started, match="False"):
        train()


@pytest.mark.parametrize("name", MOVED)
def test_a_name_that_is_gone_is_named_in_one_line(name, train, monkeypatch):
    monkeypatch.delattr(name)
    with pytest.raises(rollick.UsageError, match=rf"^Ray \S+ has no {name}, .* to 0\.$"):
        train()


def test_so_is_a_module_that_is_gone(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.autoscaler.v2.sdk", None)
    monkeypatch.delattr(ray.autoscaler.v2, "sdk")
    with pytest.raises(rollick.UsageError, match=r"has no ray\.autoscaler\.v2\.sdk"):
        train()


def test_so_is_an_argument_that_is_gone(train, monkeypatch):
    monkeypatch.setattr(cluster.START_RAYLET, lambda session_dir, node: None)
    with pytest.raises(rollick.UsageError, match=r"has no .*start_raylet\(session_dir, node_id, "):
        train()
