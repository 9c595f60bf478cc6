"""How often an estimate's 95% interval holds the truth, on made-up logs with propensities."""

import argparse
import logging
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import rollick
from rollick.demos.importing import import_table

OFFERS = np.array(["none", "small", "large"])


def offers(rng, size):
    """An offer pays more the keener the customer is. The logs lean to making none."""
    x = rng.uniform(-1, 1, size)
    chances = np.where(x[:, None] > 0, [0.6, 0.25, 0.15], [0.3, 0.3, 0.4])
    taken = (rng.random((size, 1)) > chances.cumsum(1)).sum(1)
    reward = taken * x + rng.normal(0, 0.3, size)
    chance = chances[np.arange(size), taken]
    return pd.DataFrame({"x": x, "action": OFFERS[taken], "chance": chance, "reward": reward})


def clicks(rng, size):
    """One of eight items is clicked 3% of the time, and the others 1%."""
    taken = rng.integers(8, size=size)
    reward = rng.random(size) < np.where(taken == 0, 0.03, 0.01)
    return pd.DataFrame({"x": rng.random(size), "action": taken, "chance": 1 / 8, "reward": reward})


def climb(rng, size):
    """Three steps, each of which pays the height. Climbing costs 0.5, and works 8 times in 10."""
    height, steps = np.zeros(size), []
    for step in range(3):
        likely = np.where(height > 0, 0.7, 0.4)
        climbs = rng.random(size) < likely
        columns = {"episode": np.arange(size), "x": height, "x_step": step, "action": climbs * 1}
        columns["chance"] = np.where(climbs, likely, 1 - likely)
        columns["reward"] = height - 0.5 * climbs + rng.normal(0, 0.5, size)
        steps.append(pd.DataFrame(columns))
        height = height + (climbs & (rng.random(size) < 0.8))
    return pd.concat(steps).sort_values(["episode", "x_step"])


# The logs, the rule that is estimated, and its true return.
TASKS = {
    "offers": (offers, lambda row: "large" if row["x"] > 0 else "none", 0.5),
    "clicks": (clicks, lambda row: 0, 0.03),
    "climb": (climb, lambda row: int(row["x_step"] < 2), 0.8 + 1.6 - 1),
}


class Trial(NamedTuple):
    holds: bool
    width: float
    doubts: list


def imported(table, out, ends="terminated", **columns):
    out.parent.mkdir(exist_ok=True)
    table.to_csv(f"{out}.csv", index=False)
    options = dict.fromkeys(["terminated", "time", "mask", "categories", "continuous"])
    options |= {"observation": "x*", "action": "action", "reward": "reward", "propensity": "chance"}
    options["episode"] = "episode" if "episode" in table else None
    import_table(f"{out}.csv", str(out), False, ends, **options | columns)
    return str(out)


def trial(task, seed, folder, size):
    make, rule, truth = TASKS[task]
    data = imported(make(np.random.default_rng(seed), size), Path(folder, f"{task}-{seed}"))
    found = rollick.evaluate(rule, data=data, seed=seed)
    if found["low"] is None:
        return Trial(False, np.nan, found["doubts"])
    holds = found["low"] <= truth <= found["high"]
    return Trial(holds, found["high"] - found["low"], found["doubts"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--episodes", type=int, default=1000)
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    print("| Task | Holds the truth | Median width | With a doubt |\n|---|---|---|---|")
    for task in TASKS:
        with tempfile.TemporaryDirectory() as folder:
            trials = [trial(task, seed, folder, args.episodes) for seed in range(args.logs)]
        held, doubted = sum(one.holds for one in trials), sum(bool(one.doubts) for one in trials)
        width = np.nanmedian([one.width for one in trials])
        print(f"| {task} | {held} of {args.logs} | {width:.2g} | {doubted} |", flush=True)


if __name__ == "__main__":
    main()
