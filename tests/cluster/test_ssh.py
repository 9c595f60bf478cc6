"""`ray up`, `ray submit` and `ray down` with the SSH file, under Ray's default autoscaler."""

import shutil
import uuid

import pytest
import yaml

from tests import warm
from tests.cluster.hosts import INSTALLED, SLOW_AGENT, new_key
from tests.cluster.runs import SIMULATOR_FILE, as_pairs, assert_sound, ray_command, seeded
from tests.helpers import ROOT, wait_for

pytestmark = pytest.mark.cluster


def test_up_submit_and_down(hosts, machine):
    config = yaml.safe_load((ROOT / "examples/ssh_cluster.yaml").read_text())
    config["cluster_name"] = uuid.uuid4().hex  # it names the SSH control socket
    config["auth"] = {"ssh_user": "ubuntu", "ssh_private_key": str(machine / "key")}
    file = machine / "cluster.yaml"
    file.write_text(yaml.safe_dump(config))
    key, provider = new_key(machine / "key"), config["provider"]

    def boot(address, cpus):
        """It has no compiler, which the file allows, and which saves time."""
        variables = {"CC": "absent", "RAY_OVERRIDE_RESOURCES": f'{{"CPU": {cpus}}}'}
        host = hosts.boot(address, key, **variables, **warm.variables(INSTALLED, SLOW_AGENT))
        host.prepare()
        return host

    head = boot(provider["head_ip"], cpus=0)
    workers = [boot(address, cpus=1) for address in provider["worker_ips"]]
    shutil.copy(SIMULATOR_FILE, head.home)  # the workers lack it
    head.slow_down()

    def up():
        ray_command("up", "-y", file, cwd=ROOT, timeout=900)
        wait_for(lambda: "/2.0 CPU" in head.run("bash", "-ic", "ray status"), 900, every=3)

    up()
    assert "autoscaler v2" in head.log("monitor.log")
    assert "Timed out waiting for file" in head.log("raylet.*")
    given = {"algo": "ppo", "env": "simulator.py:Simulator", "env_args.folder": str(hosts.shared)}
    given |= {"workers": 2, "steps": 10**7, "stop_return": 4.9, "out": "run"}
    submit = "submit", file, "examples/submit.py", "--"
    said = ray_command(*submit, *as_pairs(given), cwd=ROOT, timeout=600)
    assert "Run folder: /home/ubuntu/run" in said
    assert {one.node for one in seeded(hosts.shared)} == {worker.name for worker in workers}
    assert_sound(head.home / "run", 1)
    for host in hosts.all:
        shipped = host.home / "checkout"
        assert (shipped / "constraints.txt").exists() and not (shipped / ".venv").exists()

    assert "gcs_server" in head.programs()
    ray_command("down", "-y", file, cwd=ROOT, timeout=300)
    wait_for(lambda: "gcs_server" not in head.programs())
    up()  # the head still lists the others as running
