"""Learning from mixed logs beside cloning and d3rlpy, going on online from them, estimates beside
true returns, and `import`.

Logs are played in turns by a trained policy, a half-trained one and at random.
"""

import argparse
import itertools
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rollick
from benchmarks.learn import TEACHERS
from benchmarks.rows import BALANCING, HOPPING, LANDER, SWINGING, example, mixed
from benchmarks.teachers import Teacher
from rollick.demos import file
from rollick.system.process import keep_freed_memory

EPISODES, SEED = 50, 1000
# Hopper's policies differ only after a hundred steps, and values take longer to carry that back.
UPDATES = {"pendulum": 10_000, "hopper": 30_000, "cartpole": 10_000}
TASKS = {"pendulum": SWINGING, "hopper": HOPPING, "cartpole": BALANCING}
CAR = Teacher("mountaincar", "dqn", "MountainCar-v0", 100_000, example("mountaincar"))
# The algorithm, its logs, the return to reach, the budget, and the steps between evaluations.
ONLINE = {
    "mountaincar": ("dqn", mixed(CAR, 30_000, 150), -120, 500_000, 5000),
    "lander": ("dqn", mixed(LANDER, 100_000, 150), 200, 500_000, 10_000),
    "pendulum": ("sac", SWINGING, -200, 30_000, 250),
}


def logs_of(demos):
    if not (path := TEACHERS / f"{demos.teacher.name}.mixed").exists():
        demos.write(path, TEACHERS, 0)
    return str(path)


def learn(name, seed, folder):
    demos = TASKS[name]
    env, data = demos.teacher.env, logs_of(demos)
    found = {"logs": np.mean([track.reward.sum() for track in file.read(Path(data))[1]])}
    for algo in ("bc", "cql" if name == "cartpole" else "offline_iql"):
        settings = {"data": data, "threads": 1}
        run = rollick.train(
            algo, steps=UPDATES[name], seed=seed, out=folder / algo, settings=settings
        )
        found[algo] = rollick.evaluate(run.out, EPISODES, seed=SEED, env=env)["return_mean"]
        found[f"{algo}_s"] = run.metrics["time_s"]
    return found


def peer(name, seed, folder):
    """d3rlpy's IQL has our sizes and rates, and is given standardised data."""
    import d3rlpy
    import torch

    torch.set_num_threads(1)
    env, tracks = (
        rollick.make_env(TASKS[name].teacher.env),
        file.read(Path(logs_of(TASKS[name])))[1],
    )
    episodes = [
        d3rlpy.dataset.Episode(
            *(array.copy() for array in (one.obs["observation"][:-1], one.continuous)),
            one.reward[:, None].copy(),
            one.terminated,
        )
        for one in tracks
    ]
    unit = np.sqrt(np.mean(np.square(np.concatenate([one.reward for one in tracks]))))
    hidden = d3rlpy.models.VectorEncoderFactory([128, 128])
    d3rlpy.seed(seed)
    iql = d3rlpy.algos.IQLConfig(
        **{f"{part}_encoder_factory": hidden for part in ("actor", "critic", "value")},
        **{f"{part}_learning_rate": 1e-3 for part in ("actor", "critic")},
        tau=0.01,
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
        reward_scaler=d3rlpy.preprocessing.MultiplyRewardScaler(float(1 / unit)),
    ).create("cpu:0")
    buffer, began = d3rlpy.dataset.create_infinite_replay_buffer(episodes), time.monotonic()
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    iql.fit(buffer, UPDATES[name], UPDATES[name], **quiet)
    seconds = time.monotonic() - began

    def policy(obs):
        return iql.predict(np.float32([obs]))[0] * env.action_space.high

    played = rollick.evaluate(policy, EPISODES, seed=SEED, env=TASKS[name].teacher.env)
    return {"d3rlpy": played["return_mean"], "d3rlpy_s": seconds}


def online(name, seed, folder):
    """The steps until an evaluation passes, without the logs and with them."""
    (algo, demos, target, steps, every), found = ONLINE[name], {}

    def has_passed(metrics):
        return metrics.get("eval_return_mean", -np.inf) >= target

    for key, data in ("alone", None), ("with_logs", logs_of(demos)):
        evaluation = {"every_steps": every, "episodes": 20}
        options = {"steps": steps, "seed": seed, "workers": 0, "callback": has_passed}
        settings = {"data": data, "eval": evaluation, "threads": 1}
        run = rollick.train(algo, demos.teacher.env, out=folder / key, settings=settings, **options)
        found[key] = run.metrics["steps"] if run.reason == "callback" else None
    return found


def estimates(name, seed, folder):
    """For each of three policies: the estimate, its bounds, and the true discounted return."""
    demos, found = TASKS[name], {}
    runs = {one.name: one.run(TEACHERS) for one in (demos.teacher, *demos.others)}
    untrained = {"steps": 1, "workers": 0, "settings": {"lr": 1e-30}}
    runs["untrained"] = rollick.train("ppo", demos.teacher.env, out=folder / "a", **untrained).out
    for key, run in runs.items():
        estimate = rollick.evaluate(run, seed=seed, data=logs_of(demos))
        lengths = np.array(rollick.evaluate(run, 100, seed=SEED)["lengths"])
        true = np.where(lengths < 500, 100 * (1 - 0.99**lengths), 100).mean()
        found[key] = [*(estimate[part] for part in ("return_mean", "low", "high")), true]
    return found


def table(name, seed, folder, rows=10_000_000):
    import pyarrow as pa
    from pyarrow import csv

    rng, names = np.random.default_rng(seed), [f"x_{at}" for at in range(8)]
    columns = {one: rng.normal(size=rows).round(5) for one in [*names, "reward"]}
    columns |= {"action": rng.integers(4, size=rows), "episode": np.arange(rows) // 10}
    csv.write_csv(pa.table(columns), folder / "table.csv")
    del columns
    options = [f"--{one}={one}" for one in ("action", "reward", "episode")] + ["--observation=x_*"]
    command = [sys.executable, "-m", "rollick", "import", folder / "table.csv", *options]
    command += ["--ends=cut"]
    began, process = time.monotonic(), subprocess.Popen([*command, "--out", folder / "data"])
    _, status, usage = os.wait4(process.pid, 0)
    assert not status
    return {"seconds": time.monotonic() - began, "peak_gb": usage.ru_maxrss / 1e6}


CASES = {name: (learn, name) for name in TASKS}
CASES |= {f"{name}-d3rlpy": (peer, name) for name in ("pendulum", "hopper")}
CASES |= {f"{name}-online": (online, name) for name in ONLINE}
CASES |= {"estimates": (estimates, "cartpole"), "import": (table, None)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"of {', '.join(CASES)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--updates", type=int, help="for every task, in place of its own")
    args = parser.parse_args()
    if args.updates:
        UPDATES.update(dict.fromkeys(UPDATES, args.updates))
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no case is named {unknown.pop()}")
    logging.basicConfig(level=logging.ERROR)
    keep_freed_memory()  # as the command does
    for case, seed in itertools.product(args.cases, args.seeds):
        function, task = CASES[case]
        with tempfile.TemporaryDirectory() as folder:
            found = function(task, seed, Path(folder))
        print(f"{case}, seed {seed}:", json.dumps(found, default=float), flush=True)


if __name__ == "__main__":
    main()
