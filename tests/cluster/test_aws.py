"""`cluster.yaml` from `ray up` to `ray down`, with Ray's AWS provider and default autoscaler."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

import rollick
from tests.cluster import aws
from tests.cluster.runs import as_pairs, assert_sound, ray_command, seeded, settings
from tests.helpers import ROOT, metrics, wait_for

pytestmark = pytest.mark.cluster
INSTALL_S = 900


@pytest.fixture
def config():
    """The real file, with the only changes that the test makes."""
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    config["cluster_name"] = uuid.uuid4().hex  # it names the SSH control socket
    config["provider"]["use_internal_ips"] = True
    config["idle_timeout_minutes"] = 0.5
    return config


@pytest.fixture
def cloud(hosts, config):
    with aws.serving(hosts, config["provider"]["region"]) as cloud:
        yield cloud


def test_workers_come_from_zero_are_replaced_and_go_again(config, cloud, hosts, machine):
    file = machine / "cluster.yaml"
    file.write_text(yaml.safe_dump(config))
    ray_command("up", "-y", file, cwd=ROOT, timeout=INSTALL_S)
    (instance,) = cloud.running("head")
    head = cloud.host_of[instance.id]
    assert len(hosts.all) == 1 and instance.public_ip_address is None
    (role,) = cloud.iam.roles.all()
    policies = {policy.policy_name for policy in role.attached_policies.all()}
    assert policies == {"AmazonEC2FullAccess", "AmazonS3FullAccess"}  # as the manual says

    run = head.home / "night"
    given = settings("appo", hosts.shared, max_workers=2, steps=10**8, out="night", resume=True)
    given |= {"algo": "appo", "env": "checkout/tests/cluster/simulator.py:Simulator"}
    submit = "submit", file, "examples/submit.py", "--"
    refused = ray_command(*submit, "algo=ppo", "env=CartPole-v1", cwd=ROOT, check=False)
    assert "the run has no `out`" in refused
    given["device"] = "cpu"  # the head has no real GPU
    pool = ThreadPoolExecutor()
    submitted = pool.submit(ray_command, *submit, *as_pairs(given), cwd=ROOT, check=False)
    pool.shutdown(wait=False)

    def trains_on_a_new_machine(after_steps):
        assert not submitted.done(), submitted.result()
        arrived = {one.node for one in seeded(hosts.shared)} == {h.name for h in hosts.all[1:]}
        lines = metrics(run) if (run / "metrics.jsonl").exists() else []
        return arrived and lines and lines[-1]["workers"] == 2 and lines[-1]["steps"] > after_steps

    wait_for(lambda: trains_on_a_new_machine(0), INSTALL_S)
    (spot,) = cloud.running("worker")
    assert spot.instance_lifecycle == "spot" and spot.image_id == instance.image_id
    spot.terminate()
    wait_for(lambda: len(hosts.all) == 3 or submitted.done(), 300)
    steps = metrics(run)[-1]["steps"] + 3000
    wait_for(lambda: trains_on_a_new_machine(steps), INSTALL_S)
    wait_for(lambda: (metrics(run)[-1]["return_mean"] or 0) > 4.8, 300)

    command = ["python", "/home/ubuntu/submit.py"]
    (driver,) = [process for process in head.processes() if process.info["cmdline"][:2] == command]
    driver.terminate()
    assert "The back end is compiled" in submitted.result(120)
    assert_sound(run, steps)
    said = ray_command(*submit, *as_pairs(given | {"steps": steps}), cwd=ROOT, timeout=300)
    assert "steps already" in said and "Run folder: /home/ubuntu/night" in said

    where = {"LocationConstraint": config["provider"]["region"]}
    bucket = cloud.s3.create_bucket(Bucket=config["cluster_name"], CreateBucketConfiguration=where)
    stored = f"s3://{bucket.name}/night"
    short = "algo=ppo", "env=CartPole-v1", "workers=0", "steps=1", f"out={stored}", "resume=true"
    ray_command(*submit, *short, cwd=ROOT, timeout=300)

    wait_for(lambda: not cloud.running("worker"), 300, every=2)
    assert "autoscaler v2" in head.log("monitor.log") and len(hosts.all) == 3
    ray_command("rsync-down", file, "night/", machine / "night", cwd=ROOT, timeout=300)
    ray_command("down", "-y", file, cwd=ROOT, timeout=300)
    assert [one.state["Name"] for one in cloud.ec2.instances.all()] == ["terminated"] * 3
    assert_sound(machine / "night", steps)
    assert rollick.load(stored).act([0.0] * 4)[0] in (0, 1)
