"""The cluster files, as Ray's own validator reads them."""

import json
import runpy
import sys

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

import rollick
from tests.helpers import ROOT, metrics, train


def validated(name):
    config = prepare_config(yaml.safe_load((ROOT / name).read_text()))
    validate_config(config)
    return config


@pytest.mark.parametrize("name", ["cluster.yaml", "examples/ssh_cluster.yaml"])
def test_each_installs_this_checkout_pinned_and_keeps_the_dashboard_private(name):
    config = validated(name)
    assert config["file_mounts"] == {"~/checkout": "."}
    for node in ("head", "worker"):
        (install,) = [line for line in config[f"{node}_setup_commands"] if "pip install" in line]
        assert "cd ~/checkout" in install and "--constraint constraints.txt" in install
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert "0.0.0.0" not in str(config)


def test_the_cloud_has_a_gpu_head_and_spot_workers_from_zero_up():
    config = validated("cluster.yaml")
    types = config["available_node_types"]
    assert types.pop(config["head_node_type"])["resources"]["GPU"] == 1
    (workers,) = types.values()
    assert workers["min_workers"] == 0 < workers["max_workers"] and config["idle_timeout_minutes"]
    assert workers["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"


def test_the_default_autoscaler_can_read_what_it_needs_to_set_up_a_worker():
    """The validator passes a `docker` section on which this raises KeyError."""
    config = AutoscalingConfig(validated("cluster.yaml"), skip_content_hash=True)
    assert config.get_docker_config("workers") == {}


def test_every_machine_gets_the_same_current_image():
    """With none named, Ray takes an Ubuntu 18.04."""
    types = validated("cluster.yaml")["available_node_types"].values()
    (image,) = {kind["node_config"]["ImageId"] for kind in types}
    assert image.startswith("resolve:ssm:/aws/service/") and "/latest/" in image


def test_only_the_head_installs_the_store_and_only_workers_the_cpu_torch():
    config = validated("cluster.yaml")
    head, worker = (config[f"{node}_setup_commands"][-1] for node in ("head", "worker"))
    assert "storage" in head and "storage" not in worker
    assert "/whl/cpu" in worker and "/whl/cpu" not in head


def test_the_submitted_script_continues_a_run_only_when_asked(tmp_path, monkeypatch):
    def submit(*pairs):
        given = "algo=ppo", "env=CartPole-v1", "workers=0", "out=run", *pairs
        monkeypatch.setattr(sys, "argv", ["submit.py", *given])
        runpy.run_path(str(ROOT / "examples/submit.py"), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    submit("steps=1", "resume=true")
    before = metrics(tmp_path / "run")
    with pytest.raises(SystemExit, match="already holds a run"):
        submit("resume=false")
    with pytest.raises(SystemExit, match="`resume` is true or false"):
        submit("resume=night")
    submit(f"steps={before[-1]['steps'] + 1}", "resume=true")
    assert metrics(tmp_path / "run")[:-1][: len(before)] == before


@pytest.mark.parametrize("place", ["cluster.yaml", "examples/ssh_cluster.yaml", "a pod"])
def test_a_run_needs_an_out_where_the_disk_goes_with_the_cluster(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    if place == "a pod":
        monkeypatch.setenv("RAY_CLUSTER_NAME", "rollick")
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "unused")
    else:
        config = yaml.safe_load((ROOT / place).read_text())
        (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
    if "ssh" in place:
        assert train(None, "ppo", "CartPole-v1", 1).out.parent == tmp_path / "runs"
        return
    with pytest.raises(rollick.UsageError, match=r"has no `out`. Set `out` to .* s3://"):
        train(None, "ppo", "CartPole-v1", 1)
    assert not (tmp_path / "runs").exists()
    assert train("night", "ppo", "CartPole-v1", 1).out == tmp_path / "night"
