"""The service as a Ray Serve deployment."""

import subprocess
import sys
from pathlib import Path

import pytest

from rollick.demos import fitting
from rollick.serving.options import TOKEN
from tests.cluster.runs import ray_command
from tests.helpers import wait_for
from tests.services import JSON, RULES, post

pytestmark = pytest.mark.cluster

SECRET = "0123456789abcdef"
PORT = 8000
FAILED = "Deploying application default failed"


def deploy(script, *arguments):
    """What the command says. Its status is 0 even if the deployment failed."""
    command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking"]
    command += ["rollick.serving.ray_serve:application", f"run={RULES}:{script}"]
    command += [f"env={RULES}:Three", "replicas=2", *arguments]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, text=True, timeout=600, **streams).stdout


def test_replicas_share_a_log_and_refuse_a_policy_with_memory(machine):
    variables = {TOKEN: SECRET, "RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT": "1"}
    ray_command("start", "--head", "--num-cpus=2", "--include-dashboard=false", env=variables)
    said = deploy("sign", f"log={machine / 'log'}", "explore=0.3")
    assert FAILED not in said, said
    assert post(PORT, "/act", observation=[1])[0] == 401
    headers, answers = JSON | {"Authorization": f"Bearer {SECRET}"}, []

    def both_have_answered():
        step = {"observation": [len(answers) + 1], "episode": "a", "step": len(answers)}
        status, answer = post(PORT, "/act", headers, **step)
        assert status == 200
        assert answer["propensity"] == pytest.approx(0.8 if answer["action"] == 1 else 0.1)
        answers.append(answer)
        return len(answers) >= 20 and len({one["id"].split("-")[1] for one in answers}) == 2

    wait_for(both_have_answered, every=0.01)
    for at, answer in reversed(list(enumerate(answers))):
        reward = {"id": answer["id"], "reward": at, "terminated": answer is answers[-1]}
        assert post(PORT, "/reward", headers, **reward)[0] == 200
    assert post(PORT, "/act", headers, observation=[1, 2])[1]["field"] == "observation"
    assert post(PORT, "/act", headers, observation=[0.5] * 100_000)[0] == 413
    _, (track,) = fitting.reader_of(str(machine / "log"))(None)
    assert track.lengths.tolist() == [len(answers)] and track.terminated.all()
    assert track.reward.tolist() == list(range(len(answers)))
    assert track.discrete[:, 0].tolist() == [answer["action"] for answer in answers]

    said = deploy("Counting")
    assert FAILED in said and "Serve it with one" in said, said
