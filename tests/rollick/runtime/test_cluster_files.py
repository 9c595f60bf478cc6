"""The cluster files, as Ray's own validator reads them."""

import re

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.helpers import ROOT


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
    (pinned,) = re.findall(r"^ray==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert all(f":{pinned}-" in config["docker"][f"{node}_image"] for node in ("head", "worker"))
