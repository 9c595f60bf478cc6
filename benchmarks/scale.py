"""How appo scales over workers, and what each batch and broadcast costs the driver and learner.

The environment sleeps 5 ms a step, so that two cores can stand for many.
"""

import logging
import tempfile
import time

import psutil

import rollick

ENV = "benchmarks/tasks.py:slow_cartpole"
SETTINGS = {"env_args.delay": 0.005, "envs_per_worker": 8, "unroll": 32, "batch": 256}
ROLLOUT = 256
WARM_S, MEASURED_S = 4, 26


def cpu_s(name):
    own = [p for p in psutil.Process().children(recursive=True) if p.name().startswith(name)]
    return sum(sum(process.cpu_times()[:2]) for process in own)


def measure(workers):
    """The rate, and the milliseconds of CPU that one rollout costs each party."""
    marks, learning_s = [], [0.0]

    def mark(line):
        learning_s[0] += line.get("learning_s", 0)
        # Only a line at which the count moved says when a rollout came.
        if line["time_s"] > WARM_S and line["steps_per_s"]:
            costs = time.process_time(), cpu_s("ray::Learner"), learning_s[0]
            marks.append((line["steps"], line["time_s"], *costs))
        return line["time_s"] > WARM_S + MEASURED_S

    with tempfile.TemporaryDirectory() as out:
        settings = SETTINGS | {"address": "local", "checkpoint_every_s": 3600}
        rollick.train("appo", ENV, workers=workers, out=out, settings=settings, callback=mark)
    steps, seconds, *costs = (b - a for a, b in zip(marks[0], marks[-2], strict=True))
    return steps / seconds, [1000 * cost / (steps / ROLLOUT) for cost in costs]


def broadcast_ms():
    """Packing the weights of the default network, and of the Nature CNN."""
    for name in ("CartPole-v1", "ALE/Pong-v5"):
        _, learner = rollick.build("appo", name, {"envs_per_worker": 1})
        began = time.perf_counter()
        size = [learner.weights().vector.nbytes for _ in range(100)][0]  # noqa: RUF015
        yield f"{name}: {size / 1e3:,.0f} kB, packed in {10 * (time.perf_counter() - began):.3f} ms"


def main():
    logging.basicConfig(level=logging.ERROR)
    (one, _), (many, (driver, learner, learning)) = measure(1), measure(16)
    print(f"1 worker: {one:,.0f} steps/s; 16: {many:,.0f}, {many / one / 16:.0%} of 16 times.")
    print(
        f"Each rollout and its broadcast: driver {driver:.1f} ms, learner {learner:.1f} ms, of "
        f"which learning is {learning:.1f} ms."
    )
    print(*broadcast_ms(), sep="\n")


if __name__ == "__main__":
    main()
