"""Runs every GPU test and benchmark within ten minutes, and writes one report.

It needs Rollick's own dependencies and pytest, and no extra.
"""

import argparse
import contextlib
import os
import platform
import re
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

from learner.device.choice import choose_device
from policies.errors import UsageError

ROOT = Path(__file__).parent.parent
MARKED = re.compile(r"mark\.gpu|@on_each_device")
TESTS_LIMIT_S, BENCHMARK_LIMIT_S = 390, 180


def run(title, arguments, limit_s):
    """Whether the step passed, and its section of the report."""
    print(f"{title}...", flush=True)
    began, command = time.monotonic(), [sys.executable, "-u", "-m", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as process:
        try:
            output = process.communicate(timeout=limit_s)[0]
            verdict = "FAILED" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            output, verdict = None, "FAILED, out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):  # a Ray that it started ends with it
                os.killpg(process.pid, signal.SIGKILL)
        output = process.communicate()[0] if output is None else output
    heading = f"## {title}: {verdict} ({time.monotonic() - began:.0f} s)"
    return verdict == "passed", f"{heading}\n\n```\n{output.strip()}\n```"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--report", type=Path, default=Path("results/gpu.md"))
    args = parser.parse_args()
    try:
        device = choose_device(args.device)
    except UsageError as error:
        parser.error(f"{error} `make test-gpu DEVICE=cpu` runs the same steps on the CPU.")
    # The other files import extras.
    files = [path for path in ROOT.glob("tests/**/test_*.py") if MARKED.search(path.read_text())]
    tests = ["pytest", "-m", "gpu", f"--gpu={args.device}", "-q", "--tb=short", "--durations=5"]
    seconds = "4" if args.device == "cuda" else "0.5"
    benchmark = ["benchmarks.gpu", "--device", args.device, "--seconds", seconds]
    steps = ("Tests", tests + sorted(files), TESTS_LIMIT_S), ("Speed", benchmark, BENCHMARK_LIMIT_S)
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "ray", "gymnasium"))
    machine = f"{device.notice[1]} Python {platform.python_version()}, {versions}."
    sections = ["# GPU report", machine]
    args.report.parent.mkdir(parents=True, exist_ok=True)
    passes = []
    for step in steps:
        passed, section = run(*step)
        passes.append(passed)
        sections.append(section)
        args.report.write_text("\n\n".join(sections) + "\n")
    print(*sections, f"The report is in {args.report}.", sep="\n\n")
    sys.exit(not all(passes))


if __name__ == "__main__":
    main()
