"""A running cluster of several nodes, which come and go."""

import os
import re
import shutil
import subprocess
from unittest import mock

import pytest
import ray
import yaml
from ray.cluster_utils import Cluster

import rollick
from rollick.runtime import placement
from tests import warm
from tests.cluster.runs import (
    SIMULATOR,
    as_arguments,
    assert_sound,
    ray_command,
    seeded,
    settings,
    train,
)
from tests.helpers import ROLLICK, ROOT, cli, metrics, small, wait_for
from tests.unity.builds import Game

pytestmark = pytest.mark.cluster
STORE = 100_000_000


@pytest.fixture
def cluster(machine, monkeypatch):
    head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": STORE}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    yield cluster
    cluster.shutdown()


def add_node(cluster, name, variables=(), **resources):
    with mock.patch.dict("os.environ", variables, TEST_NODE=name):
        return cluster.add_node(object_store_memory=STORE, labels={"name": name}, **resources)


def nodes_of_learners():
    names = {node["NodeID"]: node["Labels"].get("name") for node in ray.nodes()}
    alive = ray._private.state.actors(actor_state_name="ALIVE").values()
    return [names[x["Address"]["NodeID"]] for x in alive if "Learner" in x["ActorClassName"]]


def test_a_run_goes_on_when_a_whole_node_is_lost(cluster, tmp_path):
    spot = add_node(cluster, "spot", num_cpus=1)
    add_node(cluster, "other", num_cpus=1)

    def trouble():
        cluster.remove_node(spot, allow_graceful=False)
        add_node(cluster, "new", num_cpus=1)

    def listen(line):
        # The learner may have been on the lost node too, and then starts again from nothing.
        replaced = line["workers"] == 2 and "new" in {one.node for one in seeded(tmp_path)}
        return replaced and line["steps"] >= 6000 and (line["return_mean"] or 0) > 4.9

    # Rollouts of this size lie in the lost node's object store.
    large = {"envs_per_worker": 64, "unroll": 64, "delay": 0, "minibatch": 256}
    train(tmp_path, "ppo", trouble, steps=10**7, listen=listen, **large)
    assert {one.node for one in seeded(tmp_path)} == {"spot", "other", "new"}
    assert_sound(tmp_path / "run", 6000)


def test_the_learner_lands_on_the_gpu_node_and_gets_its_demonstrations_there(cluster, tmp_path):
    add_node(cluster, "cpu", num_cpus=1)
    add_node(cluster, "gpu", num_cpus=0, num_gpus=1)
    demos, nodes = tmp_path / "demos", []
    with rollick.DemoWriter(demos, SIMULATOR, {"folder": str(tmp_path)}) as writer:
        writer.add_episode([0, 1], [0, 1])

    def look():
        nodes.extend(nodes_of_learners())

    # The file is gone before any actor starts, as it would be absent on another machine.
    connect = ray.init
    with mock.patch("ray.init", lambda **options: (demos.unlink(), connect(**options))):
        train(tmp_path, "bc", look, steps=2000, workers=1, bc__demos=str(demos))
    assert nodes == ["gpu"]
    assert_sound(tmp_path / "run", 2000)


def test_an_own_algorithm_and_loss_reach_nodes_that_lack_their_files(cluster, tmp_path):
    add_node(cluster, "far", num_cpus=2)
    mine = shutil.copytree(ROOT / "examples", tmp_path / "mine")
    put, given = ray.put, {"losses": [f"{mine}/own_loss.py:Habit"], "warmup": 100}
    # The driver has read the files by its first `put`, and no actor has started.
    with mock.patch("ray.put", lambda value: (shutil.rmtree(mine), put(value))[1]):
        algo, out = f"{mine}/own_algorithm.py:DDPG", tmp_path / "run"
        run = rollick.train(algo, "Pendulum-v1", steps=600, workers=1, out=out, settings=given)
    assert run.metrics["updates"] and run.metrics["habit_loss"] > 0


def test_two_learners_on_two_nodes_outlive_one_of_them(cluster, tmp_path, caplog):
    add_node(cluster, "cpu", num_cpus=1)
    nodes, found = {name: add_node(cluster, name, num_cpus=0, num_gpus=1) for name in "ab"}, []

    def trouble():
        found.append(set(nodes_of_learners()))
        # The driver itself may use one of the nodes.
        own = ray.get_runtime_context().get_node_id()
        cluster.remove_node(next(n for n in nodes.values() if n.node_id != own), False)
        add_node(cluster, "new", num_cpus=0, num_gpus=1)

    def listen(line):
        if done := line["steps"] >= 6000 and line["return_mean"] > 4.5:
            found.append(set(nodes_of_learners()))
        return done

    train(tmp_path, "ppo", trouble, 10**6, workers=1, listen=listen, learners=2)
    assert found[0] == {"a", "b"} and len(found[1]) == 2 and "new" in found[1]
    assert "The learner was lost" in caplog.text
    assert_sound(tmp_path / "run", 6000)


def test_workers_go_where_their_resources_are(cluster, tmp_path, monkeypatch):
    add_node(cluster, "plain", num_cpus=6)
    add_node(cluster, "licensed", num_cpus=5, num_gpus=1, resources={"licence": 3})
    held = {}

    def look():
        free = ray.available_resources()
        held.update({k: x - free.get(k, 0) for k, x in ray.cluster_resources().items()})

    each = {"worker_resources": {"cpu": 2, "GPU": 0.25, "licence": 1}}
    train(tmp_path, "ppo", look, steps=3000, **each)
    assert (held["CPU"], held["GPU"], held["licence"]) == (4, 0.5, 2)
    assert {one.node for one in seeded(tmp_path)} == {"licensed"}
    monkeypatch.setattr(placement, "GROWTH_TIMEOUT_S", 1)
    with pytest.raises(rollick.UsageError, match=r"can hold 2 workers with 2 CPUs.*not growing"):
        rollick.resume(tmp_path / "run", steps=10**6, workers=3)


WITH_DATA = """
import pathlib, subprocess, gymnasium
def make():
    beside = pathlib.Path(__file__).with_name("maps") / "deep" / "length.txt"
    told = subprocess.run(["tools/tell"], capture_output=True, check=True).stdout
    return gymnasium.make("Pendulum-v1", max_episode_steps=int(beside.read_text()) + int(told))
"""


def test_data_files_reach_a_node_that_lacks_them_or_has_old_ones(cluster, tmp_path, monkeypatch):
    add_node(cluster, "far", num_cpus=2)
    monkeypatch.chdir(tmp_path)
    length, tell = tmp_path / "sim/maps/deep/length.txt", tmp_path / "tools/tell"
    length.parent.mkdir(parents=True)
    tell.parent.mkdir()
    (tmp_path / "sim/with_data.py").write_text(WITH_DATA)
    put = ray.put

    def run(out, files, change):
        """The driver has read the files by its first `put`, and no actor has started."""
        length.write_text("4")
        tell.write_text("#!/bin/sh\necho 3")
        tell.chmod(0o755)
        with mock.patch("ray.put", lambda value: (change(), put(value))[1]):
            given = {"steps": 100, "workers": 2, "settings": small("ppo", env_files=files)}
            return rollick.train("ppo", "sim/with_data.py:make", out=out, **given).metrics

    files = ["sim/maps", "tools/tell"]
    assert run("same", files, int)["length_mean"] == 7
    assert run("old", files, lambda: length.write_text("9"))["length_mean"] == 7
    assert run("absent", files, lambda: (length.unlink(), tell.unlink()))["length_mean"] == 7
    with pytest.raises(rollick.RunError, match=r"(?s)tools/tell.*on the node .* in `env_files`"):
        run("forgotten", [], tell.unlink)


def test_a_unity_build_reaches_a_node_that_lacks_it(cluster, tmp_path, monkeypatch):
    packages = os.environ.get("UNITY_PACKAGES") or pytest.skip("runs in `make test-cluster`")
    add_node(cluster, "far", num_cpus=1)
    game, put = Game(tmp_path, packages), ray.put
    monkeypatch.chdir(tmp_path)
    given = game.settings("echoes", parameters={"pay": 2.5}) | {"env_files": ["build"], "unroll": 8}
    # The driver has read the files by its first `put`, and no actor has started.
    with mock.patch("ray.put", lambda value: (shutil.rmtree("build", True), put(value))[1]):
        how = {"steps": 32, "workers": 1, "out": "run", "settings": given | {"minibatch": 8}}
        run = rollick.train("ppo", "unity:build/game", **how)
    assert run.metrics["return_mean"] == 2.5 and not game.executable.exists()


WITHOUT = """
import sys
class Absent:
    def find_spec(self, name, *_):
        if name == {!r}:
            raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)
sys.meta_path.insert(0, Absent())
"""


@pytest.mark.parametrize("package", ["Box2D", "rollick"])
def test_a_missing_package_is_named_with_its_node(cluster, tmp_path, package):
    lacking = warm.variables(cold=["worker"], first=WITHOUT.format(package))
    add_node(cluster, "bare", lacking, num_cpus=1)
    done = cli("train", "ppo", "LunarLander-v3", "--workers", 1, cwd=tmp_path, timeout=120)
    assert done.returncode == 2
    assert re.search(rf"Error: .* on the node .*127.0.0.1.* cannot import '{package}'", done.stderr)


def test_two_runs_share_a_cluster_which_stays_up(cluster, tmp_path):
    add_node(cluster, "shared", num_cpus=2)
    drivers = []
    for algo in ("ppo", "appo"):
        given = as_arguments(settings(algo, tmp_path, stop_return=4.9))
        command = [*ROLLICK, "train", algo, SIMULATOR, "--workers", "1", *given]
        drivers.append(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True))
    for driver in drivers:
        assert f"Joining the Ray cluster at {cluster.address}" in driver.communicate()[1]
        assert driver.returncode == 0
    first, second = tmp_path.glob("runs/*")
    assert_sound(first, 1)
    assert_sound(second, 1)
    with ray.init(cluster.address):
        wait_for(lambda: ray.available_resources().get("CPU") == 2)


def test_a_request_that_can_never_be_met_ends_with_a_message(cluster, tmp_path):
    add_node(cluster, "small", num_cpus=1)
    done = cli("train", "ppo", "CartPole-v1", "--workers", 3, cwd=tmp_path, timeout=120)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "Waiting. The run needs 3 CPUs" in done.stderr and "has 1 CPUs" in done.stderr
    assert "it is not growing. Lower `workers`" in done.stderr


FAKE_NODES = {
    "cluster_name": "fake",
    "max_workers": 3,
    "idle_timeout_minutes": 0.1,
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
        "cpu": {
            "resources": {"CPU": 1, "object_store_memory": STORE},
            "node_config": {},
            "max_workers": 3,
        },
    },
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    "worker_setup_commands": [],
    "worker_start_ray_commands": [],
}


def test_the_autoscaler_raises_the_workers_from_1_to_4_and_takes_its_nodes_back(machine):
    """Its nodes are further raylets on this machine. It is held back until the run has begun."""
    config = machine / "fake.yaml"
    config.write_text(yaml.safe_dump(FAKE_NODES | {"max_workers": 0}))
    start = "start", "--head", "--num-cpus=1", "--include-dashboard=false"
    fake = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    ray_command(*start, f"--autoscaling-config={config}", env=fake)
    given = as_arguments(settings("appo", machine, delay=0.005, max_workers=4))
    run = machine / "run"
    command = [*ROLLICK, "train", "appo", SIMULATOR, "--out", run, *given]
    driver = subprocess.Popen(command, env=os.environ | warm.variables(cold=["rollick"]))
    wait_for(lambda: (run / "metrics.jsonl").exists() and metrics(run))
    config.write_text(yaml.safe_dump(FAKE_NODES))
    wait_for(lambda: metrics(run)[-1]["workers"] == 4 and metrics(run)[-1]["steps"] > 4000, 240)
    wait_for(lambda: metrics(run)[-1]["return_mean"] > 4.5)
    with ray.init("auto"):
        assert sum(node["Alive"] for node in ray.nodes()) == 4
        driver.terminate()
        assert driver.wait(60) == 130 and metrics(run)[0]["workers"] == 1
        wait_for(lambda: sum(node["Alive"] for node in ray.nodes()) == 1)
    assert_sound(run, 4000)
