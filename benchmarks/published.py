"""Trains the files in examples/published, and prints the results beside the published scores.

Each run has one core, and its last policy is evaluated greedily. Runs are kept, and one that was
interrupted goes on.
"""

import argparse
import fnmatch
import json
import logging
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import rollick
from rollick.config.files import read_settings
from rollick.system.process import keep_freed_memory

FILES = Path("examples/published")
JUDGING_SEED = 1000
NEAR = 0.1


class Task(NamedTuple):
    scores: dict[str, float]
    seeds: tuple[int, ...] = (0, 1, 2)
    episodes: int = 100


TASKS = {
    "cartpole-ppo": Task({"RL Zoo": 500}),
    "cartpole-dqn": Task({"RL Zoo": 500}),
    "cartpole-blind-ppo": Task({"RL Zoo": 500}),
    "acrobot-ppo": Task({"RL Zoo": -73.5}),
    "acrobot-dqn": Task({"RL Zoo": -76.6}),
    "pendulum-ppo": Task({"RL Zoo": -172}),
    "pendulum-sac": Task({"RL Zoo": -157}),
    "mountaincar-dqn": Task({"RL Zoo": -101}),
    "lunarlander-ppo": Task({"RL Zoo": 242}),
    "halfcheetah-ppo": Task({"CleanRL": 1443, "RL Zoo": 5819}, episodes=24),
    "hopper-ppo": Task({"CleanRL": 2383, "RL Zoo": 2410}, episodes=24),
    "halfcheetah-xqc": Task({"SAC": 6156, "XQC": 8597}, seeds=(0,), episodes=24),
    "hopper-xqc": Task({"SAC": 1103, "XQC": 2828}, seeds=(0,), episodes=24),
    "walker2d-xqc": Task({"SAC": 690, "XQC": 3612}, seeds=(0,), episodes=24),
    "breakout-dqn": Task({}),
    "breakout-rainbow": Task({}),
    "pong-ppo": Task({}, seeds=(0,), episodes=12),
}


def result(name, seed, folder):
    out = folder / name / f"seed-{seed}"
    if not (saved := out / "result.json").exists():
        if (out / "config.yaml").exists():
            rollick.resume(out)
        else:
            settings = read_settings(FILES / f"{name}.yaml") | {"threads": 1}
            rollick.train(settings=settings, workers=0, seed=seed, out=out)
        last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
        score = rollick.evaluate(out, TASKS[name].episodes, seed=JUDGING_SEED)["return_mean"]
        saved.write_text(json.dumps({"score": score, "time_s": last["time_s"]}))
    return json.loads(saved.read_text())


def row(name, results):
    scores, published = [one["score"] for one in results], []
    for source, theirs in TASKS[name].scores.items():
        short = (theirs - fmean(scores)) / abs(theirs)
        published.append(f"{theirs:,} ({source}{f'; {short:.0%} short' * (short > NEAR)})")
    cells = [
        name,
        f"{read_settings(FILES / f'{name}.yaml')['steps'] // 1000:,}k",
        f"{fmean(one['time_s'] for one in results):,.0f} s",
        f"{fmean(scores):,.1f}",
        ", ".join(f"{score:,.0f}" for score in scores),
        ", ".join(published),
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="names or patterns, as '*-ppo'")
    parser.add_argument("--results", type=Path, default=Path("results/published"))
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    keep_freed_memory()  # as the command does
    if not (names := [name for pattern in args.names for name in fnmatch.filter(TASKS, pattern)]):
        parser.error(f"no task matches; they are {', '.join(TASKS)}")
    print("| File | Steps | Time | Mean return | By seed | Published |\n|---|---|---|---|---|---|")
    for name in names:
        print(row(name, [result(name, s, args.results) for s in TASKS[name].seeds]), flush=True)


if __name__ == "__main__":
    main()
