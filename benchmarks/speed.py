"""Runs the speed workloads beside Stable-Baselines3 and RLlib, and prints the ratios.

Each side first tries its variants once and keeps the best. Then the sides take turns on three
seeds, and the medians are compared. Run nothing else meanwhile. The plot shows the latest figures
of every workload that has been run. With --against, the other side is another revision of Rollick.
"""

import argparse
import contextlib
import fnmatch
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.revisions import ROOT, compare_with
from benchmarks.workloads import WORKLOADS

SEEDS = (0, 1, 2)
TRIAL_SEED = 3
# Rates are taken from this time on, however often a revision writes its metrics.
WARM_S = 1.0
MEMORY_LIMIT_MB = 1200
SAVED = Path("results/speed.json")


def command(given, out):
    Path(out, "given.yaml").write_text(json.dumps(given | {"address": "local", "device": "cpu"}))
    return [sys.executable, "-m", "rollick", "train", f"{out}/given.yaml", "--out", out]


def timed(arguments, cwd=None, **variables):
    began = time.perf_counter()
    environment = os.environ | variables
    done = subprocess.run(arguments, capture_output=True, text=True, env=environment, cwd=cwd)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout, time.perf_counter() - began


def run(workload, side, variant, seed, peers=None, tree=ROOT):
    """The figure (steps a second, or seconds to solve), and the return at the end.

    `tree` holds the Rollick to run. It is the current folder too, which Python searches first.
    """
    given = variant | {"env": workload.env, "steps": int(workload.steps * side.share), "seed": seed}
    given |= {"stop_return": workload.stop_return} if workload.stop_return else {}
    if side.library == "rollick":
        with tempfile.TemporaryDirectory() as out:
            _, seconds = timed(command(given, out), tree, PYTHONPATH=str(tree))
            lines = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
        warm = (one for one in lines if one["steps"] >= workload.skip and one["time_s"] >= WARM_S)
        first, last = next(warm, lines[0]), lines[-1]
        rate = (last["steps"] - first["steps"]) / max(last["time_s"] - first["time_s"], 1e-9)
        score = last["return_mean"] or 0
    else:
        given = json.dumps(given | {"skip": workload.skip})
        ours = {"PYTHONPATH": f"{peers}/ours"} if side.library == "sb3" else {}
        script = f"{peers}/bin/python", "-m", f"benchmarks.{side.library}"
        output, seconds = timed([*script, given], **ours)
        rate, score = json.loads(output.splitlines()[-1]).values()
    if workload.stop_return:
        return seconds if score >= workload.stop_return else math.inf, score
    return rate, score


def compare(name, without, peers):
    """By side, the median figure and return."""
    workload, best = WORKLOADS[name], {}
    sides = {k: side for k, side in workload.sides.items() if not fnmatch.filter([k], without)}
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():  # they would run in fp32
        sides = {
            k: side for k, side in sides.items() if side.variants[0].get("precision") != "bf16"
        }
    for label, side in sides.items():
        best[label] = side.variants[0]
        if len(side.variants) > 1:
            trials = [run(workload, side, v, TRIAL_SEED, peers)[0] for v in side.variants]
            best[label] = side.variants[
                trials.index((max, min)[bool(workload.stop_return)](trials))
            ]
            print(f"{name}, {label}: tried {trials}, keeps {best[label]}", flush=True)
    runs = {label: [] for label in sides}
    for seed in SEEDS:
        for label, side in sides.items():
            runs[label].append(run(workload, side, best[label], seed, peers))
    print(f"{name}: {runs}", flush=True)
    return {k: list(map(statistics.median, zip(*own, strict=True))) for k, own in runs.items()}


def table_rows(name, medians):
    workload = WORKLOADS[name]
    for label, (figure, score) in medians.items():
        ratios = []
        for other, target in workload.sides[label].targets.items():
            if other in medians:
                ratio = figure / medians[other][0]
                met = ratio <= target if workload.stop_return else ratio >= target
                ratios.append(f"{ratio:.2f} x {other} (target {target}{'' if met else ', missed'})")
        shown = f"{figure:.1f} s" if workload.stop_return else f"{figure:,.0f} steps/s"
        yield f"| {name} | {label} | {shown} | {'; '.join(ratios)} | {score:.0f} |"


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 1.6 * -(-len(results) // 2)), 110, layout="constrained")
    for place, (name, medians) in enumerate(results.items(), 1):
        axes, figures = figure.add_subplot(-(-len(results) // 2), 2, place), medians.values()
        colours = ["tab:blue" if "Rollick" in label else "silver" for label in medians]
        bars = axes.barh(list(medians), [one[0] for one in figures], color=colours)
        timed = bool(WORKLOADS[name].stop_return)
        axes.bar_label(bars, fmt="{:.1f}" if timed else "{:,.0f}", padding=3)
        axes.set_title(f"{name}: {'seconds' if timed else 'steps a second'}", loc="left", size=10)
        axes.set(xticks=[], frame_on=False, xmargin=0.2, yinverted=True)
        axes.tick_params(length=0)
    figure.savefig(path)


def memory():
    """The peak of the whole process tree, with two workers, counting shared pages once."""
    workload, peak = WORKLOADS["ppo"], 0
    given = workload.sides["Rollick"].variants[1] | {"env": workload.env, "steps": workload.steps}
    with tempfile.TemporaryDirectory() as out:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        driver = psutil.Popen(command(given, out), **quiet)
        while driver.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [driver, *driver.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in tree))
            time.sleep(0.5)
    if driver.returncode:
        sys.exit("The run for the memory figure failed.")
    return f"Peak memory with two workers: {peak / 1e6:.0f} MB (PSS), of {MEMORY_LIMIT_MB} allowed."


def start_up():
    ours, torch = (
        statistics.median(timed([sys.executable, *arguments])[1] for _ in range(3))
        for arguments in (("-m", "rollick", "--help"), ("-c", "import torch"))
    )
    return f"`rollick --help`: {ours:.2f} s, {ours / torch:.2f} of the time to import torch."


def main():
    others = {"memory": memory, "start-up": start_up}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join([*WORKLOADS, *others])}")
    parser.add_argument("--peers", default=".venv-peers", help="the peers' environment")
    parser.add_argument("--without", default="", help="a pattern of sides to leave out, as 'RL*'")
    parser.add_argument("--plot", type=Path, default=SAVED.with_name("performance.png"))
    parser.add_argument("--against", metavar="REVISION", help="compare with it, not with peers")
    parser.add_argument("--repeats", type=int, default=4, help="of each side, with --against")
    args = parser.parse_args()
    names = args.names or [*WORKLOADS, *others]
    if unknown := set(names) - {*WORKLOADS, *others}:
        parser.error(f"no workload is named {unknown.pop()}")
    if args.against:
        names = [name for name in names if name in WORKLOADS]
        sys.exit(not compare_with(args.against, names, args.repeats, run))
    SAVED.parent.mkdir(exist_ok=True)
    saved, results = json.loads(SAVED.read_text()) if SAVED.exists() else {}, {}
    for name in filter(WORKLOADS.__contains__, names):
        saved[name] = results[name] = compare(name, args.without, args.peers)
        SAVED.write_text(json.dumps(saved))
    print("\n| Workload | Side | Figure | Ratios | Final return |\n|---|---|---|---|---|")
    print(*(row for pair in results.items() for row in table_rows(*pair)), "", sep="\n")
    print(*(others[name]() for name in names if name in others), sep="\n")
    if saved:
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        draw({name: saved[name] for name in WORKLOADS if name in saved}, args.plot)


if __name__ == "__main__":
    main()
