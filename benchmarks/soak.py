"""Trains for 20 minutes, and kills a worker every 10 seconds.

The policy must learn, and the process tree's memory must grow by less than 10% after the third
minute. Memory is the median PSS over a minute, as it dips whenever a worker is replaced.
"""

import argparse
import contextlib
import random
import statistics
import sys
import tempfile

import psutil

import rollick

KILL_EVERY_S = 10
SETTLED_S = 180
MOST_GROWTH = 0.1
SOLVED = 475
SETTINGS = {"env_args.delay": 0.0005, "envs_per_worker": 8, "address": "local"}


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    seconds = 60 * parser.parse_args().minutes
    rng, memory, kills = random.Random(0), {}, []

    def harass(line):
        now, total, workers = line["time_s"], 0, []
        if now < (len(kills) + 1) * KILL_EVERY_S:
            return False
        for process in family():
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
                workers += [process] * " ".join(process.cmdline()).startswith("ray::Worker")
        memory.setdefault(int(now // 60), []).append(total)
        if now < seconds and workers:
            rng.choice(workers).kill()
            kills.append(now)
        return now >= seconds

    with tempfile.TemporaryDirectory() as out:
        env, steps = "benchmarks/tasks.py:slow_cartpole", int(5000 * seconds)
        options = {"workers": 2, "out": out, "settings": SETTINGS, "callback": harass}
        last = rollick.train("ppo", env, steps=steps, **options).metrics
        score = rollick.evaluate(out, 100, env=lambda delay: rollick.make_env("CartPole-v1"))
    by_minute = [statistics.median(samples) / 1e6 for samples in memory.values()]
    settled, *later = by_minute[SETTLED_S // 60 - 1 : int(seconds // 60)]
    growth = max(later) / settled - 1
    print(f"Memory by minute, in MB: {[round(one) for one in by_minute]}")
    print(
        f"{len(kills)} kills, {last['workers_lost']} workers replaced, {last['steps']:,} steps, "
        f"return {score['return_mean']:.0f}, memory growth {growth:+.1%}."
    )
    sys.exit(growth >= MOST_GROWTH or score["return_mean"] < SOLVED)


if __name__ == "__main__":
    main()
