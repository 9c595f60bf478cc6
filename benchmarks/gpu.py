"""The learner alone, beside plain eager PyTorch, and then a whole run. It needs no extra.

Our side also pays for uploading each rollout, for its targets and for the broadcast.
"""

import argparse
import logging
import tempfile
import time
from functools import partial

import gymnasium
import numpy as np
import torch

import rollick
from benchmarks import eager
from benchmarks.workloads import PPO, SAC
from rollick.system.process import cores

PIXELS = {"algo": "ppo", "envs_per_worker": 32, "unroll": 32, "minibatch": 1024, "epochs": 4}
WHOLE_RUN = {"envs_per_worker": 1024, "unroll": 32, "epochs": 1, "minibatch": 8192}


class Screen(gymnasium.Env):
    """Atari's shapes, without the emulator."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(256, size=(4, 84, 84), dtype=np.uint8), action, 0, 0, {}


def rate(step, device, seconds):
    """`step` returns how many gradient steps it took, or None for one. The first pass warms up."""
    for _ in range(2):
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            count += step() or 1
        getattr(torch, device).synchronize()
    return count / (time.perf_counter() - began)


def ours(env, settings, device):
    worker, learner = rollick.build(settings["algo"], env, settings | {"device": device})
    while not learner.updates:
        learner.learn(rollout := worker.collect(learner.weights())[0])

    def step():
        before = learner.updates
        learner.learn(rollout._replace(serial=before))
        return learner.updates - before

    return step


def whole_run(device, seconds):
    lines = []
    with tempfile.TemporaryDirectory() as out:
        rollick.train(
            "appo",
            "CartPole-v1",
            steps=10**10,
            workers=max(cores() - 2, 1),
            out=out,
            settings=WHOLE_RUN | {"device": device, "address": "local"},
            callback=lambda line: lines.append(line) or line["time_s"] > 5 * seconds,
        )
    first, last = lines[len(lines) // 3], lines[-1]
    return (last["steps"] - first["steps"]) / (last["time_s"] - first["time_s"]), last


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--seconds", type=float, default=4, help="of each measurement")
    device, seconds = vars(parser.parse_args()).values()
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. --device cpu runs the same steps on the CPU.")
    logging.basicConfig(level=logging.WARNING)
    cases = {
        "ppo": ("CartPole-v1", PPO | {"envs_per_worker": 64}, eager.ppo),
        "sac": ("Pendulum-v1", SAC | {"envs_per_worker": 4}, eager.sac),
        "Nature CNN": (Screen, PIXELS, partial(eager.ppo, pixels=True)),
    }
    # First, as our learner changes torch's precision for the process.
    plain = {k: rate(c[2](device, c[1]["minibatch"]), device, seconds) for k, c in cases.items()}
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", f"with {cores()} cores")
    print("| Learner | Samples a second | Eager | Ratio |\n|---|---|---|---|")
    for name, (env, settings, _) in cases.items():
        tuned, size = rate(ours(env, settings, device), device, seconds), settings["minibatch"]
        cells = f"{tuned * size:,.0f} | {plain[name] * size:,.0f} | {tuned / plain[name]:.2f}"
        print(f"| {name} | {cells} |", flush=True)
    steps, last = whole_run(device, seconds)
    print(f"End to end: {steps:,.0f} CartPole steps a second, return {last['return_mean']:.0f}.")


if __name__ == "__main__":
    main()
