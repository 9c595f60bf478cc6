"""Runs Rollick's side of each speed workload here and at another git revision, in turns."""

import compileall
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.sides import ROOT
from benchmarks.speed_runs import Failed, run
from benchmarks.workloads import WORKLOADS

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
        newer = _lend_environments(names, other)
        for name in names:
            workload = WORKLOADS[name]
            try:
                here, there = _take_turns(name, [ROOT, other], repeats)
            except Failed as failure:
                if failure.folder == ROOT or name not in newer:
                    raise
                print(f"{revision} cannot run {name}: {failure}", flush=True)
                rows.append(f"| {name} | | cannot run it | not compared | |")
                continue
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


def _lend_environments(names, other):
    """Copies the environments' files that `other` lacks, and returns the workloads that use them.

    Those may need a feature that it lacks too.
    """
    files = {name: WORKLOADS[name].env.partition(":")[0] for name in names}
    newer = [n for n, f in files.items() if Path(ROOT, f).exists() and not Path(other, f).exists()]
    for name in newer:
        shutil.copy(ROOT / files[name], Path(other, files[name]))
    return newer


def _take_turns(name, trees, repeats):
    """Each tree's figures. The one that goes first changes with the seed."""
    workload, figures = WORKLOADS[name], {tree: [] for tree in trees}
    side = next(iter(workload.sides.values()))  # the first is Rollick's main side
    for seed in range(repeats):
        for tree in reversed(trees) if seed % 2 else trees:
            figures[tree].append(run(workload, side, side.variants[0], seed, tree=tree).figure)
    print(f"{name}, here and there: {list(figures.values())}", flush=True)
    return figures.values()
