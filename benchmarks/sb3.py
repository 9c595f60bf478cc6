"""Runs one workload with Stable-Baselines3, in the peers' environment, and prints JSON."""

import json
import sys
import time

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack


class Watch(BaseCallback):
    """Notes the time after each update that follows `skip` steps, and stops at a return."""

    def __init__(self, skip, stop_return):
        super().__init__()
        self.skip, self.stop_return, self.marks, self.solved = skip, stop_return, [], False

    def mean(self):
        return float(np.mean([episode["r"] for episode in self.model.ep_info_buffer] or [0]))

    def _on_rollout_start(self):
        if self.num_timesteps >= self.skip:
            self.marks.append((self.num_timesteps, time.perf_counter()))

    def _on_step(self):
        if self.stop_return and self.locals["dones"].any():
            self.solved = len(self.model.ep_info_buffer) == 100 and self.mean() >= self.stop_return
        return not self.solved


def main(algo, env, steps, seed, skip, envs, threads, stop_return=None, decay=(), **settings):
    torch.set_num_threads(threads)
    for name in decay:
        settings[name] = lambda left, start=settings[name]: left * start
    policy, unchecked = "MlpPolicy", {"disable_env_checker": True}
    if env.startswith("ALE/"):
        policy, plain = "CnnPolicy", {"terminal_on_life_loss": False}
        vector = make_atari_env(f"ale_py:{env}", envs, seed, 0, None, plain, {"frameskip": 1})
        vector = VecFrameStack(vector, 4)
    else:
        vector = make_vec_env(env, envs, seed, env_kwargs=unchecked)
    kind = sb3
    if algo == "RecurrentPPO":
        import sb3_contrib as kind

        policy = "MlpLstmPolicy"
    model = getattr(kind, algo)(policy, vector, seed=seed, device="cpu", **settings)
    watch = Watch(skip, stop_return)
    model.learn(steps, callback=watch)
    (steps_0, time_0), (steps_1, time_1) = watch.marks[0], watch.marks[-1]
    rate = (steps_1 - steps_0) / (time_1 - time_0)
    print(json.dumps({"rate": rate, "return": watch.mean()}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
