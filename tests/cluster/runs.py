"""What the cluster tests share: small runs on the Simulator, and Ray's command line."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

import rollick
from rollick.store import checkpoints
from tests.cluster.simulator import LENGTH
from tests.helpers import metrics, small

SIMULATOR_FILE = Path(__file__).with_name("simulator.py")
SIMULATOR = f"{SIMULATOR_FILE}:Simulator"


class Seeded(NamedTuple):
    pid: int
    seed: int
    node: str


def seeded(folder):
    """The environments that workers have made."""
    names = (path.name.split("-") for path in folder.glob("[0-9]*-*-*"))
    return [Seeded(int(pid), int(seed), node) for pid, seed, node in names]


def learners():
    processes = psutil.process_iter(["cmdline"])
    return [p for p in processes if " ".join(p.info["cmdline"] or ()).startswith("ray::Learner")]


def settings(algo, folder, delay=0.001, raises=0.0, **more):
    env_args = {"folder": str(folder), "delay": delay, "raises": raises}
    return small(algo, **{"env_args": env_args, "lr": 0.01, "unroll": 16} | more)


def train(folder, algo, trouble=None, steps=6000, workers=2, listen=None, **more):
    """Calls `trouble()` once, early in the run."""
    waiting = [trouble] if trouble else []

    def callback(line):
        if waiting and line["steps"] >= 500:
            waiting.pop()()
        return listen and listen(line)

    values = settings(algo, folder, **{"checkpoint_every_steps": 500} | more)
    options = {"steps": steps, "workers": workers, "settings": values, "callback": callback}
    last = rollick.train(algo, SIMULATOR, out=folder / "run", **options).metrics
    assert not waiting
    return last


def as_arguments(values):
    return [part for key, x in values.items() for part in ("--set", f"{key}={json.dumps(x)}")]


def as_pairs(values):
    """For `examples/submit.py`, quoted for the shell to which `ray submit` hands them."""
    return [shlex.quote(f"{key}={json.dumps(value)}") for key, value in values.items()]


def assert_sound(run, steps, crashes=False):
    """It reached its steps and learned, and its metrics never ran backwards. No episode was cut,
    unless by `crashes`.
    """
    lines = metrics(run)
    assert checkpoints.latest(run).learner["steps"] == lines[-1]["steps"] >= steps
    for key in ("steps", "updates", "episodes", "time_s"):
        assert [line[key] for line in lines] == sorted(line[key] for line in lines)
    lengths = {line["length_mean"] for line in lines} - {None}
    assert LENGTH - crashes * 0.5 <= min(lengths) <= max(lengths) <= LENGTH
    assert rollick.load(run).act_batch([0, 1])[0] == [0, 1] and lines[-1]["return_mean"] > 4


def ray_command(*arguments, env=None, check=True, **options):
    """Its output goes through a file, since the daemons that it starts would keep a pipe open."""
    scripts = Path(sys.executable).parent
    environment = os.environ | {"PATH": f"{scripts}:{os.environ['PATH']}"} | (env or {})
    with open(Path(environment["RAY_TMPDIR"], "said"), "w+") as said:
        command = [scripts / "ray", *map(str, arguments)]
        done = subprocess.run(command, env=environment, stdout=said, stderr=said, **options)
        said.seek(0)
        text = said.read()
    assert not (check and done.returncode), text
    return text
