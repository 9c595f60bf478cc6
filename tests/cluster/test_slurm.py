"""`examples/slurm.sh`, unchanged, under a real Slurm on two test hosts."""

import os
import re

import pytest

from rollick.store import checkpoints
from tests import warm
from tests.cluster.hosts import SLOW_AGENT
from tests.cluster.runs import SIMULATOR, as_arguments, assert_sound, seeded, settings
from tests.helpers import ROOT, metrics, wait_for

pytestmark = pytest.mark.cluster
CONFIG = """
ClusterName=test
SlurmctldHost={first}
SlurmUser=ubuntu
SlurmdUser=ubuntu
# A job that was requeued waits until its credential has expired.
AuthInfo=socket=/run/munge.socket,cred_expire=10
StateSaveLocation=/tmp/slurmctld
SlurmdSpoolDir=/tmp/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog={prolog}
MessageTimeout=60
BatchStartTimeout=60
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
NodeName={first},{second} CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def login(hosts):
    """The first of two nodes, each of which gives Ray one CPU."""
    variables = {"SLURM_CONF": str(hosts.shared / "slurm.conf")}
    variables["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 1}'
    variables |= warm.variables(cold=["ray start", "rollick"], first=SLOW_AGENT)  # they get signals
    first, second = (hosts.boot_installed(f"192.0.2.{n}", **variables) for n in (10, 11))
    prolog = hosts.shared / "prolog"  # srun would hand on the first node's variable
    prolog.write_text("#!/bin/sh\necho export TEST_NODE=$(hostname)\n")
    prolog.chmod(0o755)
    config = CONFIG.format(first=first.name, second=second.name, prolog=prolog)
    (hosts.shared / "slurm.conf").write_text(config)
    (hosts.shared / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 needs systemd
    key = hosts.shared / "munge.key"
    key.write_bytes(os.urandom(32))
    for host in (first, second):
        files = f"--key-file={key}", "--socket=/run/munge.socket", "--pid-file=/run/munge.pid"
        host.run("munged", "--force", *files, "--log-file=/tmp/munge.log", "--seed-file=/run/seed")
        if host is first:
            host.start("slurmctld", "-D")
        host.start("slurmd", "-D")
    wait_for(lambda: first.run("sinfo", "--noheader", "--format=%D %t").split() == ["2", "idle"])
    return first


def test_a_job_trains_on_every_node_and_goes_on_after_its_time_is_up(login, hosts):
    run, log = hosts.shared / "my night", hosts.shared / "job.log"
    sbatch = "sbatch", "--parsable", "--nodes=2", f"--output={log}", ROOT / "examples/slurm.sh"
    given = "ppo", SIMULATOR, "--workers", 2, "--out", run
    given += tuple(as_arguments(settings("ppo", hosts.shared, delay=0.004)))
    for host in hosts.all:
        host.slow_down()
    job = login.run(*sbatch, *given, "--steps", 10**8).strip()

    def shown(field):
        return re.search(rf"\b{field}=(\S+)", login.run("scontrol", "show", "job", job))[1]

    def is_past(steps):
        assert shown("JobState") not in ("FAILED", "COMPLETED"), log.read_text()
        lines = metrics(run) if (run / "metrics.jsonl").exists() else []
        return lines and lines[-1]["steps"] > steps

    def ray_has_ended():
        return not any({"raylet", "gcs_server"} & host.programs() for host in hosts.all)

    def until(condition):
        wait_for(condition, 600, every=1)

    until(lambda: is_past(0))
    assert all(f"did not start on {host.name}" in log.read_text() for host in hosts.all)
    assert {one.node for one in seeded(hosts.shared)} == {host.name for host in hosts.all}
    # Less is then left than the two minutes of the script's `--signal`.
    minutes = int(shown("RunTime").split(":")[1]) + 2
    login.run("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")
    until(lambda: shown("Restarts") == "1")
    login.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    saved = checkpoints.latest(run).learner["steps"]
    assert saved == metrics(run)[-1]["steps"]

    until(lambda: is_past(saved) and (metrics(run)[-1]["return_mean"] or 0) > 4.8)
    assert log.read_text().count("Joining the Ray cluster") == 2
    login.run("scancel", job)
    until(lambda: shown("JobState") == "CANCELLED")
    wait_for(ray_has_ended)

    steps = metrics(run)[-1]["steps"] + 1000
    job = login.run(*sbatch, *given, "--steps", steps).strip()
    until(lambda: shown("JobState") in ("FAILED", "COMPLETED"))
    assert shown("JobState") == "COMPLETED" and shown("Restarts") == "0", log.read_text()
    assert_sound(run, steps)
    wait_for(ray_has_ended)
