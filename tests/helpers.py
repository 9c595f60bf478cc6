import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch

import rollick
from rollick import algorithms
from rollout.batch import map_arrays
from tests import warm

ROOT = Path(__file__).parent.parent
ENVS = f"{ROOT}/tests/envs.py"
DDPG = f"{ROOT}/examples/own_algorithm.py:DDPG"
HABIT = f"{ROOT}/examples/own_loss.py:Habit"
ROLLICK = [sys.executable, "-m", "rollick"]
BUILT_IN = algorithms.ALGORITHMS
# Those that learn from logs, and those that take only continuous actions, have tests of their own.
ONLINE = [algo for algo in BUILT_IN if not BUILT_IN[algo].is_offline]
ALGORITHMS = [algo for algo in ONLINE if "discrete" not in BUILT_IN[algo].refuses]
# These differ from another only in their defaults, and in how rollouts reach the learner.
VARIANTS = "appo", "a2c", "a3c", "apex", "iql"
DISTINCT = [algo for algo in ALGORITHMS if algo not in VARIANTS]
ON_POLICY = [algo for algo in BUILT_IN if BUILT_IN[algo].data == "rollouts"]
ACTOR_CRITIC = [algo for algo in ON_POLICY if BUILT_IN[algo].head != "q"]


def small(algo, **settings):
    """Settings under which a few hundred steps take a fraction of a second and include updates."""
    values = {"envs_per_worker": 3, "unroll": 8, "minibatch": 24, "model.hidden": [16]}
    values |= {"model.memory_size": 8, "threads": 1}  # tests run side by side
    if algo not in BUILT_IN or BUILT_IN[algo].data == "replay":
        values |= {"warmup": 20, "updates_per_step": 0.125, "replay_size": 200}
    if algo == "xqc":
        values["model.critic_hidden"] = [16]
    return values | {key.replace("__", "."): value for key, value in settings.items()}


def train(out, algo, env, steps=100, **settings):
    """A small run in this process."""
    return rollick.train(
        algo, env, steps=steps, workers=0, out=out, settings=small(algo, **settings)
    )


def demonstrate(folder, env, episodes=3):
    """A demonstrations file of nearly random play."""
    train(folder / "teacher", "ppo", env, steps=1)
    rollick.record(folder / "teacher", episodes, folder / "demos.msgpack", sample=True, env=env)
    return str(folder / "demos.msgpack")


def parts(algo, env, **settings):
    return rollick.build(algo, env, small(algo, **settings))


def rounds(worker, learner, count):
    """Runs the plain loop, and returns its last rollout."""
    for _ in range(count):
        rollout, _ = worker.collect(learner.weights())
        learner.learn(rollout)
    return rollout


def only(rollout):
    (batch,) = rollout.rows.groups.values()
    return batch


def decisions(worker, learner, count):
    """Each column's live rows over several rollouts: seen, reward, terminated, seen next."""
    columns = {}
    for _ in range(count):
        batch = only(worker.collect(learner.weights())[0])
        (obs,) = batch.obs.values()
        for t, b, a in np.argwhere(batch.live):
            row = obs[t, b, a], batch.reward[t, b, a], batch.terminated[t, b, a], obs[t + 1, b, a]
            columns.setdefault((b, a), []).append(tuple(np.hstack([np.ravel(one) for one in row])))
    return columns


def tensors(rollout):
    return map_arrays(torch.tensor, rollout.rows)


def assert_same(one, other):
    map_arrays(np.testing.assert_array_equal, one, other)


def assert_near(found, wanted, floor=0.0):
    """Each pair of tensors agrees to 2e-5 of its largest entry, and has NaN in the same places."""
    for one, other in zip(found, wanted, strict=True):
        largest = other.detach().nan_to_num(0, 0, 0).abs().max().item() if other.numel() else 0
        torch.testing.assert_close(one, other, rtol=0, atol=2e-5 * largest + floor, equal_nan=True)


def metrics(out):
    """Without a line that is still being written."""
    return list(map(json.loads, Path(out, "metrics.jsonl").read_text().split("\n")[:-1]))


def cli(*arguments, env=None, cold=False, **options):
    """Unless `cold`, it starts with torch and Ray imported, and so do its actors."""
    command = [*ROLLICK, *map(str, arguments)]
    environment = os.environ | ({} if cold else warm.variables()) | (env or {})
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


def wait_for(condition, seconds=120, every=0.1):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(every)
    return found


def assert_all_end(processes, seconds=30):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(ended, processes)), seconds)
