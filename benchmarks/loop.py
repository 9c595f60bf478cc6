"""What one pass of the worker's loop costs, beyond the simulator and the network.

The simulators here do nothing, and their own time and the network's are measured apart and taken
off. Each figure is the best of several rollouts, in microseconds.
"""

import time

import gymnasium
import numpy as np
from gymnasium import spaces

import rollick

UNROLL, EPISODE, REPEATS = 128, 200, 60
SEEN, DONE = spaces.Box(-1, 1, (4,)), spaces.Discrete(2)


class Idle(gymnasium.Env):
    observation_space, action_space = SEEN, DONE

    def __init__(self, env_index):
        self.obs, self.time = np.zeros(4, np.float32), 3 * env_index

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        self.time += 1
        return self.obs, 1.0, self.time % EPISODE == 0, False, {}


class IdleBatch(gymnasium.vector.VectorEnv):
    single_observation_space, single_action_space = SEEN, DONE

    def __init__(self, num_envs):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": "NextStep"}
        self.obs, self.reward = np.zeros((num_envs, 4), np.float32), np.ones(num_envs, np.float32)
        self.ends = (np.arange(EPISODE)[:, None] + 3 * np.arange(num_envs)) % EPISODE == 0
        self.never, self.time = np.zeros(num_envs, bool), 0

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, actions):
        self.time += 1
        return self.obs, self.reward, self.ends[self.time % EPISODE], self.never, {}


def microseconds(call, times):
    """Of processor time, for each of `times` things that one `call` does."""
    found = []
    for _ in range(REPEATS):
        began = time.thread_time()
        call()
        found.append(time.thread_time() - began)
    return min(found) / times * 1e6


def measure(env, copies):
    worker, learner = rollick.build("ppo", env, {"envs_per_worker": copies, "unroll": UNROLL})
    weights, dense = learner.weights(), worker.policies["group_0"].head.dense
    features, simulators = np.zeros((copies, 4), np.float32), worker.pool.envs
    with worker.process:  # as in a worker's own process, no caller's state is saved each time
        whole = microseconds(lambda: worker.collect(weights), UNROLL)
    network = microseconds(lambda: [dense(features) for _ in range(UNROLL)], UNROLL)
    simulator = microseconds(lambda: [s.step(0) for s in simulators * UNROLL], UNROLL)
    worker.close()
    return whole - network - simulator, network


def main():
    print("| Simulator | Copies | The loop | The network |\n|---|---|---|---|")
    for name, env in ("Separate", Idle), ("Batched", IdleBatch):
        for copies in (1, 16, 64):
            own, network = measure(env, copies)
            print(f"| {name} | {copies} | {own:.0f} | {network:.0f} |", flush=True)


if __name__ == "__main__":
    main()
