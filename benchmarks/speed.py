"""Runs the speed workloads beside Stable-Baselines3, and prints the ratios.

Each side first tries its variants once and keeps the best. Then the sides take turns on three
seeds, and the medians are compared. Run nothing else meanwhile.
"""

import argparse
import contextlib
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.workloads import WORKLOADS

SEEDS = (0, 1, 2)
TRIAL_SEED = 3
MEMORY_LIMIT_MB = 1200


def command(workload, variant, seed, out):
    settings = variant | {"env": workload.env, "steps": workload.steps, "seed": seed, "out": out}
    settings |= {"stop_return": workload.stop_return, "address": "local", "device": "cpu"}
    Path(out, "given.yaml").write_text(json.dumps(settings))
    return [sys.executable, "-m", "rollick", "train", str(Path(out, "given.yaml"))]


def timed(arguments):
    began = time.perf_counter()
    done = subprocess.run(arguments, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout, time.perf_counter() - began


def run_ours(workload, variant, seed):
    """The figure (steps a second, or seconds to solve), and the return at the end."""
    with tempfile.TemporaryDirectory() as out:
        _, seconds = timed(command(workload, variant, seed, out))
        lines = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
    first, last = next(line for line in lines if line["steps"] >= workload.skip), lines[-1]
    if workload.stop_return:
        return seconds if last["return_mean"] >= workload.stop_return else math.inf, last[
            "return_mean"
        ]
    return (last["steps"] - first["steps"]) / (last["time_s"] - first["time_s"]), last[
        "return_mean"
    ]


def run_sb3(python, workload, variant, seed):
    given = variant | {"env": workload.env, "steps": workload.steps, "seed": seed}
    given |= {"skip": workload.skip, "stop_return": workload.stop_return}
    output, seconds = timed([python, "-m", "benchmarks.sb3", json.dumps(given)])
    result = json.loads(output)
    if workload.stop_return:
        return seconds if result["solved"] else math.inf, result["return"]
    return result["rate"], result["return"]


def compare(name, python):
    workload = WORKLOADS[name]
    sides = {
        "Rollick": (lambda *args: run_ours(workload, *args), workload.ours),
        "SB3": (lambda *args: run_sb3(python, workload, *args), workload.sb3),
    }
    best, runs = {}, {side: [] for side in sides}
    for side, (run, variants) in sides.items():
        trials = [run(v, TRIAL_SEED)[0] for v in variants] if len(variants) > 1 else [0]
        best[side] = variants[trials.index((min if workload.stop_return else max)(trials))]
        print(
            f"{name}, {side}: tried {[round(t, 1) for t in trials]}, keeps {best[side]}", flush=True
        )
    for seed in SEEDS:
        for side, (run, _) in sides.items():
            runs[side].append(run(best[side], seed))
    print(f"{name}: {runs}", flush=True)
    (ours, our_return), (theirs, their_return) = (
        map(statistics.median, zip(*runs[side], strict=True)) for side in sides
    )
    ratio = ours / theirs
    met = ratio <= workload.target if workload.stop_return else ratio >= workload.target
    form = "{:.1f} s" if workload.stop_return else "{:,.0f} steps/s"
    return (
        f"| {name} | {form.format(ours)} | {form.format(theirs)} | {ratio:.2f} | "
        f"{workload.target}{'' if met else ' (missed)'} | {our_return:.0f}, {their_return:.0f} |"
    )


def memory():
    """The peak of the whole process tree, with two workers, counting shared pages once."""
    workload, peak = WORKLOADS["ppo"], 0
    variant = next(variant for variant in workload.ours if variant["workers"] == 2)
    with tempfile.TemporaryDirectory() as out:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        driver = psutil.Popen(command(workload, variant, 0, out), **quiet)
        while driver.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [driver, *driver.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in tree))
            time.sleep(0.5)
    if driver.returncode:
        sys.exit("The run for the memory figure failed.")
    return (
        f"Peak memory with two workers: {peak / 1e6:.0f} MB (PSS); the limit is {MEMORY_LIMIT_MB}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(WORKLOADS)} and memory")
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="a Python with SB3")
    args = parser.parse_args()
    names = args.names or [*WORKLOADS, "memory"]
    if unknown := set(names) - {*WORKLOADS, "memory"}:
        parser.error(f"no workload is named {unknown.pop()}")
    rows = [compare(name, args.peers) for name in names if name in WORKLOADS]
    print(
        "\n| Workload | Rollick | SB3 | Ratio | Target | Final returns |\n|---|---|---|---|---|---|"
    )
    print(*rows, sep="\n")
    if "memory" in names:
        print(memory())


if __name__ == "__main__":
    main()
