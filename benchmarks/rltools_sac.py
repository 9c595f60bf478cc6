"""Runs one SAC workload with RLtools, in the peers' environment, and prints JSON."""

import json
import os
import statistics
import sys
import time

import gymnasium as gym
import numpy as np
import rltools

MARK_EVERY = 16
CAPACITY = 100_000


class Scored(gym.Wrapper):
    """Stretches RLtools' actions from [-1, 1] to the task's range, and keeps the returns.

    It does the work of Gymnasium's two wrappers for that at a fraction of their cost.
    """

    def __init__(self, env, returns):
        super().__init__(env)
        self.scale, self.returns, self.score = env.action_space.high, returns, 0.0
        self.action_space = gym.spaces.Box(-1, 1, env.action_space.shape, np.float32)

    def step(self, action):
        result = _, reward, terminated, truncated, _ = self.env.step(action * self.scale)
        self.score += reward
        if terminated or truncated:
            self.returns.append(float(self.score))
            self.score = 0.0
        return result


def main(env, steps, seed, threads, width, minibatch, warmup):
    os.environ |= {"MKL_NUM_THREADS": str(threads), "RL_TOOLS_FORCE_MKL": "1"}
    returns = []

    def make():
        made = Scored(gym.make(env, disable_env_checker=True), returns)
        made.reset(seed=seed)
        return made

    # The settings are compiled in, and the build is cached under `interface_name`.
    module = rltools.SAC(
        make,
        interface_name=f"width_{width}",
        enable_evaluation=False,
        STEP_LIMIT=CAPACITY,
        N_WARMUP_STEPS=warmup,
        ACTOR_BATCH_SIZE=minibatch,
        CRITIC_BATCH_SIZE=minibatch,
        ACTOR_HIDDEN_DIM=width,
        CRITIC_HIDDEN_DIM=width,
        ACTOR_NUM_LAYERS=3,  # the output layer counts
        CRITIC_NUM_LAYERS=3,
        ACTOR_TRAINING_INTERVAL=1,
        CRITIC_TRAINING_INTERVAL=1,
        CRITIC_TARGET_UPDATE_INTERVAL=1,
    )
    state, marks = module.State(seed), []
    for done in range(0, steps, MARK_EVERY):
        for _ in range(MARK_EVERY):
            state.step()
        marks.append((done + MARK_EVERY, time.time()))
    print(json.dumps({"marks": marks, "return": statistics.fmean(returns[-100:] or [0])}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
