"""How appo scales over workers, and what each batch and broadcast costs the driver and learner.

The environment sleeps 10 ms a step, so that two cores can stand for many.
"""

import argparse
import logging
import tempfile
import time

import psutil

import rollick

ENV = "benchmarks/tasks.py:slow_cartpole"
SETTINGS = {"env_args.delay": 0.01, "envs_per_worker": 8, "unroll": 32, "batch": 256}
ROLLOUT = 256
WARM_S, MEASURED_S = 8, 40
# Workers that do almost nothing, so that the learner and the driver are the limit.
FLAT_OUT = {
    "one rollout of 256 steps": {"envs_per_worker": 256, "unroll": 1, "batch": 256},
    "2,048 steps, in one pass": {
        "envs_per_worker": 256,
        "unroll": 8,
        "batch": 2048,
        "minibatch": 2048,
        "epochs": 1,
    },
}


def processes(name):
    return [p for p in psutil.Process().children(recursive=True) if p.name().startswith(name)]


def measure(workers, env=ENV, settings=SETTINGS, rollout=ROLLOUT, seconds=MEASURED_S):
    """The rate, the GB in use, and the milliseconds of CPU that one rollout costs each party."""
    marks, learner, free = [], [], psutil.virtual_memory().available

    def mark(line):
        # Only a line at which the count moved says when a rollout came.
        if line["time_s"] > WARM_S and line["steps_per_s"]:
            learner[:] = learner or processes("ray::Learner")
            costs = time.process_time(), sum(learner[0].cpu_times()[:2])
            marks.append((line["steps"], line["time_s"], *costs, psutil.virtual_memory().available))
        return line["time_s"] > WARM_S + seconds

    with tempfile.TemporaryDirectory() as out:
        settings = settings | {"address": "local", "checkpoint_every_s": 3600}
        given = {"steps": 10**9, "workers": workers, "out": out, "settings": settings}
        rollick.train("appo", env, callback=mark, **given)
    steps, seconds, *costs, _ = (b - a for a, b in zip(marks[0], marks[-3], strict=True))
    each = [1000 * cost / (steps / rollout) for cost in costs]
    return steps / seconds, (free - marks[-3][-1]) / 1e9, *each


def broadcast_ms():
    """Packing the weights of the default network, and of the Nature CNN."""
    for name in ("CartPole-v1", "ALE/Pong-v5"):
        _, learner = rollick.build("appo", name, {"envs_per_worker": 1})
        began = time.perf_counter()
        size = [learner.weights().vector.nbytes for _ in range(100)][0]  # noqa: RUF015
        yield f"{name}: {size / 1e3:,.0f} kB, packed in {10 * (time.perf_counter() - began):.3f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=64)
    workers = parser.parse_args().workers
    logging.basicConfig(level=logging.ERROR)
    (one, *_), (many, memory, driver, learner) = measure(1), measure(workers)
    share = many / one / workers
    print(f"1 worker: {one:,.0f} steps/s; {workers}: {many:,.0f}, {share:.1%} of linear.")
    print(f"{memory:.1f} GB. CPU for a rollout: driver {driver:.1f} ms, learner {learner:.1f} ms.")
    for name, settings in FLAT_OUT.items():
        rate, _, driver, learner = measure(2, "CartPole-v1", settings, settings["batch"], 8)
        print(
            f"Flat out, with batches of {name}: {rate:,.0f} steps/s. "
            f"CPU for a rollout: driver {driver:.2f} ms, learner {learner:.2f} ms."
        )
    print(*broadcast_ms(), sep="\n")


if __name__ == "__main__":
    main()
