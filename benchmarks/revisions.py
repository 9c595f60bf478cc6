"""Runs Rollick's side of each speed workload here and at another git revision, in turns."""

import compileall
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed_runs import run
from benchmarks.workloads import ROOT, WORKLOADS

LARGEST_LOSS = 0.05


def compare_with(revision, names, repeats):
    """Prints a table, and says whether every workload kept its speed."""
    archive = subprocess.run(["git", "archive", revision], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"Cannot unpack {revision}: {archive.stderr.decode().strip()}")
    rows, kept = [], True
    with tempfile.TemporaryDirectory() as other:
        subprocess.run(["tar", "-x", "-C", other], input=archive.stdout, check=True)
        if Path(other, "setup.py").exists():
            build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
            subprocess.run(build, cwd=other, check=True)
        compileall.compile_dir(other, quiet=2)  # as an installed package is
        for name in names:
            workload = WORKLOADS[name]
            file = workload.env.partition(":")[0]
            if Path(ROOT, file).exists() and not Path(other, file).exists():
                rows.append(f"| {name} | | has no {file} | not compared | |")
                continue
            here, there = _take_turns(name, [ROOT, other], repeats)
            # Each ratio is of two runs in a row, so that a slow spell of the machine cancels.
            ratios = [workload.speed_ratio(*pair) for pair in zip(here, there, strict=True)]
            ratio = statistics.median(ratios)
            shown = "{:.1f} s" if workload.timed else "{:,.0f} steps/s"
            kept &= (fast := ratio >= 1 - LARGEST_LOSS)
            cells = [shown.format(statistics.median(figures)) for figures in (here, there)]
            cells += [f"{ratio:.2f}{'' if fast else ', slower'}"]
            cells += [f"{min(ratios):.2f} to {max(ratios):.2f}"]
            rows.append(f"| {name} | {' | '.join(cells)} |")
    print(f"\n| Workload | Here | {revision} | Speed ratio | Range |\n|---|---|---|---|---|")
    print(*rows, sep="\n")
    return kept


def _take_turns(name, trees, repeats):
    """Each tree's figures. The one that goes first changes with the seed."""
    workload, figures = WORKLOADS[name], {tree: [] for tree in trees}
    side = next(iter(workload.sides.values()))  # the first is Rollick's main side
    for seed in range(repeats):
        for tree in reversed(trees) if seed % 2 else trees:
            figures[tree].append(run(workload, side, side.variants[0], seed, tree=tree).figure)
    print(f"{name}, here and there: {list(figures.values())}", flush=True)
    return figures.values()
