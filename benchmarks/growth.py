"""How the cost of one sample grows with ten times the size of something. All in this process."""

import statistics
import time
import tracemalloc
from functools import partial

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import rollick


class Swarm(ParallelEnv):
    """Agents that cost next to nothing, so that what is measured is Rollick."""

    def __init__(self, agents):
        self.possible_agents = [f"agent_{index}" for index in range(agents)]
        self.seen, self.done = spaces.Box(0, 1, (8,)), spaces.Discrete(4)

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.done

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.each(np.zeros(8, np.float32)), self.each({})

    def step(self, actions):
        self.time += 1
        obs, over = np.full(8, self.time / 25, np.float32), self.time == 25
        self.agents = [] if over else self.agents
        return tuple(map(self.each, (obs, 1.0, over, False, {})))

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)


def median_s(function, times):
    seconds = []
    for _ in range(times):
        began = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def cost(algo, env, **settings):
    """Microseconds, and peak bytes of numpy and torch, for each agent's step."""
    worker, learner = rollick.build(algo, env, {"vectorize": "loop", "threads": 1} | settings)

    def once():
        rollout, _ = worker.collect(learner.weights())
        learner.learn(rollout)
        return sum(batch.live.size for batch in rollout.rows.groups.values())

    samples, seconds = once(), median_s(once, 5)
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()  # only now, as the profiler's first start imports much
        once()
        arrays = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    tensors = np.cumsum([event.self_cpu_memory_usage for event in events]).max()
    return 1e6 * seconds / samples, (arrays + tensors) / samples


def prioritised_draw_s(size):
    settings = {"replay_size": size, "warmup": 10**9, "envs_per_worker": 64, "unroll": 64}
    worker, learner = rollick.build("apex", "CartPole-v1", settings)
    rollout, _ = worker.collect(learner.weights())
    while learner.steps < size:
        learner.learn(rollout := rollout._replace(serial=rollout.serial + 1))
    replay, rng = learner.update.replay, np.random.default_rng(0)
    return median_s(lambda: replay.prioritize(replay.draw(128).items, rng.random(128)), 500)


def main():
    small, large = map(prioritised_draw_s, (100_000, 1_000_000))
    print(f"Drawing 128 by priority: {small * 1e6:.0f} us from 100k, {large * 1e6:.0f} from 1M.")
    team = {"envs_per_worker": 4, "unroll": 16}
    cases = {
        "environments": lambda n: cost("ppo", "CartPole-v1", envs_per_worker=16 * n),
        "batch": lambda n: cost("ppo", "CartPole-v1", envs_per_worker=16, unroll=32 * n),
        "agents, ppo": lambda n: cost("ppo", partial(Swarm, 8 * n), **team),
        "agents, iql": lambda n: cost("iql", partial(Swarm, 8 * n), warmup=0, **team),
    }
    print("| Ten times the | Microseconds a sample | Bytes a sample |\n|---|---|---|")
    for name, case in cases.items():
        (time_1, bytes_1), (time_10, bytes_10) = case(1), case(10)
        print(f"| {name} | {time_1:.1f} to {time_10:.1f} | {bytes_1:,.0f} to {bytes_10:,.0f} |")


if __name__ == "__main__":
    main()
