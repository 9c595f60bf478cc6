"""Runs the speed workloads beside the peers, and prints the ratios to the fastest of them.

Each side first tries its variants briefly and keeps the best. Then the sides take turns on each
seed. Run nothing else meanwhile. The plot shows the latest runs of every workload that has been
saved. With --against, the other side is another revision of Rollick.
"""

import argparse
import compileall
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import psutil

from benchmarks.revisions import compare_with
from benchmarks.sides import ROOT
from benchmarks.speed_report import draw, table
from benchmarks.speed_runs import PEERS, Run, output_of, run, train_command
from benchmarks.workloads import WORKLOADS

TRIAL_SEED = 3
# A trial of a variant covers this share of the span.
TRIAL_SHARE = 1 / 4
MEMORY_LIMIT_MB = 1100
SAVED = Path("results/speed.json")


def chosen_sides(workload, args):
    has_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()

    def is_chosen(label, side):
        if side.flag and not getattr(args, side.flag):
            return False
        if side.variants[0].get("precision") == "bf16" and not has_bf16:  # it would run in fp32
            return False
        if args.rival and workload.rival and label not in ("Rollick", workload.rival):
            return False
        return fnmatch(label, args.only or "*") and not fnmatch(label, args.without)

    return {label: side for label, side in workload.sides.items() if is_chosen(label, side)}


def try_rates(workload, side, peers):
    """Each variant's steps a second, over the start of the span."""
    span = round((workload.steps - workload.skip) * TRIAL_SHARE)
    short = replace(workload, steps=workload.skip + span)
    return [run(short, side, variant, TRIAL_SEED, peers).figure for variant in side.variants]


def try_times(workload, side, peers):
    """Each variant's seconds to the return. One is given up once it cannot be the fastest."""
    seconds = []
    for variant in side.variants:
        capped = replace(workload, cap_s=min([workload.cap_s, *seconds]))
        seconds.append(run(capped, side, variant, TRIAL_SEED, peers).figure)
    return seconds


def best_variant(name, label, peers):
    workload = WORKLOADS[name]
    side = workload.sides[label]
    if len(side.variants) == 1:
        return side.variants[0]
    trials = (try_times if workload.timed else try_rates)(workload, side, peers)
    best = side.variants[trials.index(min(trials) if workload.timed else max(trials))]
    print(f"{name}, {label}: tried {[round(one, 1) for one in trials]}, keeps {best}", flush=True)
    return best


def compare(name, sides, seeds, peers):
    """Each side's runs, one for each seed."""
    variants = {label: best_variant(name, label, peers) for label in sides}
    runs = {label: [] for label in sides}
    for seed in seeds:
        for label, side in sides.items():
            runs[label].append(run(WORKLOADS[name], side, variants[label], seed, peers))
            print(f"{name}, {label}, seed {seed}: {runs[label][-1]}", flush=True)
    return runs


def load_saved():
    saved = json.loads(SAVED.read_text()) if SAVED.exists() else {}
    return {
        name: {label: [Run(*one) for one in own] for label, own in saved[name].items()}
        for name in WORKLOADS
        if name in saved
    }


def save(name, runs):
    SAVED.parent.mkdir(exist_ok=True)
    SAVED.write_text(json.dumps(load_saved() | {name: runs}))


def memory():
    """The peak of the whole process tree, with two workers, counting shared pages once."""
    workload, peak = WORKLOADS["ppo"], 0
    given = workload.sides["Rollick"].variants[1] | {"env": workload.env, "steps": workload.steps}
    with tempfile.TemporaryDirectory() as out:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        driver = psutil.Popen(train_command(given, out), **quiet)
        while driver.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [driver, *driver.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in tree))
            time.sleep(0.5)
    if driver.returncode:
        sys.exit("The run for the memory figure failed.")
    return f"Peak memory with two workers: {peak / 1e6:.0f} MB (PSS), of {MEMORY_LIMIT_MB} allowed."


def busy_core():
    """How much the workloads whose learner has two threads slow down beside a spinning process."""

    def rate(workload, seed):
        side = workload.sides["Rollick"]
        return run(workload, side, side.variants[0] | {"threads": 2}, seed).figure

    def slowdown(workload, seed):
        alone = rate(workload, seed)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                return alone / rate(workload, seed)
            finally:
                other.kill()

    found = {name: [slowdown(WORKLOADS[name], seed) for seed in (0, 1)] for name in ("sac", "pong")}
    shown = (f"{name} {min(own):.2f} to {max(own):.2f}" for name, own in found.items())
    return f"Times as slow beside a busy core: {', '.join(shown)}."


def start_up():
    def seconds(*arguments):
        began = time.perf_counter()
        output_of([sys.executable, *arguments])
        return time.perf_counter() - began

    ours = statistics.median(seconds("-m", "rollick", "--help") for _ in range(3))
    torch = statistics.median(seconds("-c", "import torch") for _ in range(3))
    return f"`rollick --help`: {ours:.2f} s, {ours / torch:.2f} of the time to import torch."


OTHERS = {"memory": memory, "busy-core": busy_core, "start-up": start_up}


def parse_arguments():
    known = [*WORKLOADS, *OTHERS]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"of {', '.join(known)}; by default all but to-*")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--extras", action="store_true", help="add the sides with bf16, intrinsic rewards and more")
    add("--rllib", action="store_true", help="add RLlib, which takes long")
    add("--rival", action="store_true", help="run only Rollick and the usually fastest peer")
    add("--only", metavar="PATTERN", help="run only these sides, as 'Rollick*', and save nothing")
    add("--without", metavar="PATTERN", default="", help="leave out these sides, as 'SB*'")
    add("--saved", action="store_true", help="run nothing, and show the saved runs")
    add("--peers", default=PEERS, help="the peers' environment")
    add("--plot", type=Path, default=SAVED.with_name("performance.png"))
    add("--against", metavar="REVISION", help="compare with it, not with peers")
    add("--repeats", type=int, default=4, help="of each side, with --against")
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"no workload is named {unknown.pop()}")
    args.names = args.names or [name for name in known if not name.startswith("to-")]
    return args


def measure(names, args):
    results = {}
    for name in names:
        results[name] = compare(name, chosen_sides(WORKLOADS[name], args), args.seeds, args.peers)
        if not args.only:
            save(name, results[name])
    return results


def main():
    args = parse_arguments()
    names = [name for name in args.names if name in WORKLOADS]
    for package in ROOT.glob("*/__init__.py"):  # the peers are installed with their bytecode too
        compileall.compile_dir(package.parent, quiet=2)
    if args.against:
        sys.exit(not compare_with(args.against, names, args.repeats))
    if args.saved:
        print(table(load_saved()))
    else:
        print(f"\n{table(measure(names, args))}\n", flush=True)
        print(*(OTHERS[name]() for name in args.names if name in OTHERS), sep="\n")
    if not args.only and (saved := load_saved()):
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        draw(saved, args.plot)


if __name__ == "__main__":
    main()
