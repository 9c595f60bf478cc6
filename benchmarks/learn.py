"""Runs the learning rows, saves each result, and skips those already saved.

A run is evaluated greedily at every tenth of its budget, by default over 100 episodes. It stops at
the first pass that fresh episodes confirm. A row of under three minutes runs on three seeds.
Under constraints it is played in its own mode, and passes only if it keeps them.
"""

import argparse
import fnmatch
import json
import logging
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import yaml

import rollick
from benchmarks.rows import ROWS
from rollick.system.process import keep_freed_memory

GAMES = 1000
SHORT_S = 180
SEEDS = (0, 1, 2)
TEACHERS = Path("results/teachers")


def run(name, seed, overrides):
    row = ROWS[name]
    tenth = row.steps // 10
    result = {"row": name, "seed": seed, "passed": row.control, "curve": []}

    def play(seed):
        greedily = partial(rollick.evaluate, out, seed=seed, greedy=True)
        if row.unbeaten:
            return 1 - greedily(GAMES, opponent="random")["losses"]
        if row.opponent:
            return greedily(GAMES, opponent=row.opponent)["wins"]
        if limits := row.settings.get("constraints"):
            found = rollick.evaluate(out, row.episodes, seed=seed)
            result["costs"] = {name: round(found[f"{name}_mean"], 3) for name in limits}
            result["breaks"] = found["limit_excess"] > 0
            return found["return_mean"]
        if row.cases:
            return float(np.mean([is_ahead_in(case) for case in row.cases]))
        score = greedily(row.episodes)[row.metric] / row.unit
        return row.demos.teacher.normalised(score, TEACHERS) if row.normalised else score

    def is_ahead_in(case):
        options = {"env": row.env, "settings": case, "greedy": True}
        ours, *theirs = (rollick.evaluate(one, 1, **options) for one in (out, *row.rules))
        result.setdefault("cases", {})[str(case)] = {k: x for k, x in ours.items() if "info_" in k}
        return ours["return_mean"] > max(one["return_mean"] for one in theirs)

    def leads(seed):
        options = {"env": row.env, "seed": seed, "settings": row.rival_settings}
        ours, theirs = (rollick.evaluate(one, row.episodes, **options) for one in (out, row.rival))
        lead = np.subtract(ours["returns"], theirs["returns"])
        result["ours_and_rival"] = [round(one["return_mean"], 3) for one in (ours, theirs)]
        return lead.mean() > 2 * lead.std() / len(lead) ** 0.5

    def evaluate(metrics):
        done = len(result["curve"])
        if metrics["steps"] < (done + 1) * tenth or not saved(out, metrics["steps"]):
            return False
        score = play(1000 + done)
        result["curve"].append(round(score, 3))
        if score >= row.target > -np.inf and not result.get("breaks"):
            score = play(2000 + done)
        result.update(steps=metrics["steps"], score=score)
        if row.settles:
            result["passed"] = score == row.target
            return False
        reached = score >= row.target and not result.get("breaks")
        if reached and row.rival:
            reached = leads(3000 + done) and leads(4000 + done)
        if reached:
            result["passed"] = not row.control
        return bool(reached)

    settings = row.settings | {"checkpoint_every_steps": tenth} | overrides
    with tempfile.TemporaryDirectory() as out:
        if row.demos:
            settings[row.demos.key] = f"{out}/demos.msgpack"
            row.demos.write(settings[row.demos.key], TEACHERS, seed)
        began = time.monotonic()
        options = {"steps": row.steps, "seed": seed, "out": out, "settings": settings}
        rollick.train(row.algo, row.env, callback=evaluate, **options)
    return result | {"seconds": round(time.monotonic() - began)}


def saved(out, steps):
    return Path(out, "checkpoints", f"step-{steps:016d}.msgpack").exists()


def read(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {(result["row"], result["seed"]): result for result in map(json.loads, lines)}


def table(names, results):
    yield "| Row | Target | Budget | Return, by seed | Steps, by seed |"
    yield "|---|---|---|---|---|"
    for name in names:
        row, own = ROWS[name], [results[key] for key in sorted(results) if key[0] == name]
        scores = ", ".join(f"{r['score']:.3g}" + " (missed)" * (not r["passed"]) for r in own)
        steps = ", ".join(f"{r['steps'] / 1000:,.0f}k" for r in own)
        target = f"{'under ' * row.control}{row.target}" if row.target > -np.inf else "the rule"
        yield f"| {name} | {target} | {row.steps // 1000:,}k | {scores} | {steps} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["*"], help="names or patterns, as 'ppo-*'")
    parser.add_argument("--quick", action="store_true", help="a row for each algorithm, on seed 0")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, however long they take")
    parser.add_argument("--set", action="append", default=[], help="try KEY=VALUE; not saved")
    parser.add_argument("--results", type=Path, default=Path("results/learn.jsonl"))
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    keep_freed_memory()  # as the command does
    overrides = {k: yaml.safe_load(v) for k, v in (pair.split("=", 1) for pair in args.set)}
    names = [name for pattern in args.rows for name in fnmatch.filter(ROWS, pattern)]
    names = [name for name in dict.fromkeys(names) if ROWS[name].quick or not args.quick]
    if not names:
        parser.error(f"no row matches; the rows are {', '.join(ROWS)}")
    for name in [name for name in names if ROWS[name].needs and not find_spec(ROWS[name].needs)]:
        print(f"{name} is left out, because {ROWS[name].needs} is not installed.", file=sys.stderr)
        names.remove(name)
    args.results.parent.mkdir(parents=True, exist_ok=True)

    results = {}
    for name in names:
        for seed in args.seeds or SEEDS:
            result = None if overrides else read(args.results).get((name, seed))
            if result is None:
                result = run(name, seed, overrides)
                print(json.dumps(result | overrides), flush=True)
                if not overrides:
                    with args.results.open("a") as file:
                        file.write(json.dumps(result) + "\n")
            results[name, seed] = result
            long = seed == 0 and result["seconds"] >= SHORT_S
            is_single = args.quick or ROWS[name].control or ROWS[name].reported
            if not args.seeds and (is_single or long):
                break
    print(*table(names, results), sep="\n")
    passed = [one["passed"] or ROWS[name].reported for (name, _), one in results.items()]
    sys.exit(not (passed and all(passed)))


if __name__ == "__main__":
    main()
