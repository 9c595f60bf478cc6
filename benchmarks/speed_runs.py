"""Runs one side of a speed workload once, in a process of its own.

Every side gives marks: pairs of the steps that its learner has finished and the time of day. One
function turns them into a figure, so all sides are measured alike.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.sides import ROOT

PEERS = ROOT / ".venv-peers"


class Run(NamedTuple):
    """`figure` is steps a second, or the seconds to a return, infinite if it was not reached.

    `score` is the mean return of the last 100 episodes, if any ended. `start_up_s` includes
    compilation.
    """

    figure: float
    score: float | None = None
    start_up_s: float | None = None


class Failed(SystemExit):
    """A process that ran in `folder` failed. Unless this is caught, its errors are shown."""

    def __init__(self, errors, folder):
        super().__init__(errors)
        self.folder = folder


def run(workload, side, variant, seed, peers=PEERS, tree=ROOT):
    """Runs one variant of a side. `tree` holds the Rollick to run."""
    given = {"env": workload.env, "steps": workload.steps, "seed": seed} | variant
    if workload.timed:
        given["stop_return"] = workload.stop_return
    began = time.time()
    try:
        if side.library == "rollick":
            found = _run_rollick(workload, given, tree)
        else:
            found = _run_peer(workload, given, side.library, Path(peers).absolute())
    except subprocess.TimeoutExpired:
        return Run(math.inf)
    marks = [(steps, moment - began) for steps, moment in found["marks"]]
    if workload.timed:
        return Run(marks[-1][1] if found["reached"] else math.inf, found["return"])
    rate, start_up_s = _rate_and_start_up(workload, marks)
    return Run(rate, found["return"], start_up_s)


def train_command(given, out):
    Path(out, "given.yaml").write_text(json.dumps(given | {"address": "local", "device": "cpu"}))
    return [sys.executable, "-m", "rollick", "train", f"{out}/given.yaml", "--out", out]


def output_of(arguments, cwd=ROOT, timeout=None, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, cwd=cwd, env=os.environ | variables, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # unlike a kill, this lets Rollick end Ray before the next run
            process.communicate()
            raise
    if process.returncode:
        raise Failed(errors, cwd)
    return output


def _run_rollick(workload, given, tree):
    # Workers gather ahead of the learner, so the last batches of a run have the cores to
    # themselves. The run goes on past the span to keep those out of it.
    given = given | {"steps": given["steps"] + workload.skip}
    with tempfile.TemporaryDirectory() as out:
        path = os.pathsep.join(map(str, [tree, PEERS / "gymnax-packages"]))
        output_of(train_command(given, out), tree, workload.cap_s, PYTHONPATH=path)
        metrics = Path(out, "metrics.jsonl")
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
        # The file last changed with its last line, which ties the run's clock to the time of day.
        origin = metrics.stat().st_mtime - lines[-1]["time_s"]
    last = lines[-1]
    if not workload.timed:
        last = next(line for line in lines if line["steps"] >= workload.steps)
    score = last["return_mean"]
    # The last line is written after the final save, whose time is no part of a rate.
    marked = lines if workload.timed else lines[:-1]
    is_judged = workload.timed and last["episodes"] >= 100 and score is not None
    return {
        "marks": [(line["steps"], origin + line["time_s"]) for line in marked],
        "return": score,
        "reached": is_judged and score >= workload.stop_return,
    }


def _run_peer(workload, given, script, peers):
    our_gymnasium = {} if script == "rllib" else {"PYTHONPATH": f"{peers}/ours"}
    arguments = [f"{peers}/bin/python", "-m", f"benchmarks.{script}", json.dumps(given)]
    output = output_of(arguments, timeout=workload.cap_s, **our_gymnasium)
    return json.loads(output.splitlines()[-1])


def _rate_and_start_up(workload, marks):
    """The rate over the span, and the seconds before it that this rate does not explain.

    An end of the span that lies between two marks is interpolated. If the first mark is later than
    `skip`, the span starts there, as the time before it includes start-up. If the last mark is
    before `steps`, the span ends there.
    """
    learning = np.array([mark for mark in marks if mark[0] > workload.warmup])
    steps, earliest = np.unique(learning[:, 0], return_index=True)
    first, last = max(workload.skip, steps[0]), min(workload.steps, steps[-1])
    if last - first < (workload.steps - workload.skip) / 4:
        sys.exit(f"The marks cover only steps {first:.0f} to {last:.0f}. Raise its `steps`.")
    start_s, end_s = np.interp([first, last], steps, learning[earliest, 1])
    rate = (last - first) / (end_s - start_s)
    return float(rate), float(start_s - (first - workload.warmup) / rate)
