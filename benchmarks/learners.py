"""What a second learner gains where the learner is the limit, and what an all-reduce costs.

Each learner has one thread. The runs alternate, and each figure is the median of `REPEATS`.
"""

import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import distributed, multiprocessing

import rollick
from rollick.system.process import starting_patient_threads

WORKLOADS = {
    "ppo": (
        "Pendulum-v1",
        {
            "model.hidden": [512, 512],
            "envs_per_worker": 32,
            "unroll": 32,
            "minibatch": 1024,
            "epochs": 10,
        },
    ),
    "sac": (
        "Pendulum-v1",
        {
            "model.hidden": [512, 512],
            "minibatch": 1024,
            "env_args.max_episode_steps": 4,  # a callback gets few lines before an episode ends
            "warmup": 16,
            "envs_per_worker": 2,
            "unroll": 1,
        },
    ),
    "dqn": ("CartPole-v1", {"warmup": 256}),
}
WARM_S, MEASURED_S, REPEATS = 2, 8, 3
# A header, and the gradients of the default network, of 2 x 512 units, and of the Nature CNN.
FLOATS = 256, 10_000, 530_000, 1_700_000
EXCHANGES = 200


def updates_per_s(algo, learners):
    env, settings = WORKLOADS[algo]
    marks = []

    def mark(line):
        if line["time_s"] > WARM_S and line["steps_per_s"]:  # a line at which the count moved
            marks.append((line["updates"], line["time_s"]))
        return line["time_s"] > WARM_S + MEASURED_S

    settings = settings | {"learners": learners, "threads": 1, "device": "cpu", "address": "local"}
    with tempfile.TemporaryDirectory() as out:
        rollick.train(algo, env, steps=10**9, workers=1, out=out, settings=settings, callback=mark)
    updates, seconds = (b - a for a, b in zip(marks[0], marks[-2], strict=True))
    return updates / seconds


def time_all_reduce(rank, file):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with starting_patient_threads():
        distributed.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    for floats in FLOATS:
        gradient = torch.zeros(floats)
        distributed.all_reduce(gradient)
        began = time.perf_counter()
        for _ in range(EXCHANGES):
            distributed.all_reduce(gradient)
        if not rank:
            each = 1000 * (time.perf_counter() - began) / EXCHANGES
            print(f"All-reduce of {4 * floats / 1e3:,.0f} kB: {each:.2f} ms", flush=True)
    distributed.destroy_process_group()


def main():
    logging.basicConfig(level=logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(time_all_reduce, (Path(folder, "store"),), nprocs=2)
    for algo in sys.argv[1:] or WORKLOADS:
        rates = [[updates_per_s(algo, learners) for learners in (1, 2)] for _ in range(REPEATS)]
        one, two = map(statistics.median, zip(*rates, strict=True))
        print(f"{algo}: {one:,.1f} updates/s, with two learners {two:,.1f}: {two / one:.2f} times")
        print("  Each pair:", ", ".join(f"{b / a:.2f}" for a, b in rates))


if __name__ == "__main__":
    main()
