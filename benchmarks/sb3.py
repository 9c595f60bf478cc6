"""Runs one workload with Stable-Baselines3 or SBX, in the peers' environment, and prints JSON."""

import importlib
import json
import os
import sys
import time

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize


class Watch(BaseCallback):
    """Notes the steps and the time after each update, and stops at a return."""

    def __init__(self, stop_return):
        super().__init__()
        self.stop_return, self.marks, self.episode_ended = stop_return, [], False

    def mean(self):
        return float(np.mean([episode["r"] for episode in self.model.ep_info_buffer] or [0]))

    def reached(self):
        if self.stop_return is None or len(self.model.ep_info_buffer) < 100:
            return False
        return self.mean() >= self.stop_return

    def _on_rollout_start(self):
        self.marks.append((self.num_timesteps, time.time()))

    _on_training_end = _on_rollout_start

    def _on_step(self):
        if self.stop_return is None:
            return True
        # An episode enters the model's buffer only after the callback of its last step.
        stop = self.episode_ended and self.reached()
        self.episode_ended = self.locals["dones"].any()
        return not stop


def make_vector(env, envs, seed, subprocesses):
    stepping = {}
    if subprocesses:  # a forked process does not import torch again
        stepping = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    if not env.startswith("ALE/"):
        return make_vec_env(env, envs, seed, env_kwargs={"disable_env_checker": True}, **stepping)
    plain = {"wrapper_kwargs": {"terminal_on_life_loss": False}, "env_kwargs": {"frameskip": 1}}
    return VecFrameStack(make_atari_env(f"ale_py:{env}", envs, seed, **plain, **stepping), 4)


def relu(package):
    return importlib.import_module("jax.nn").relu if package == "sbx" else torch.nn.ReLU


def main(
    algo,
    env,
    steps,
    seed,
    envs,
    threads,
    package="stable_baselines3",
    policy="MlpPolicy",
    subprocesses=False,
    normalize=False,
    stop_return=None,
    decay=(),
    **settings,
):
    """The settings named in `decay` fall linearly to zero."""
    torch.set_num_threads(threads)
    if package == "sbx":  # JAX starts a thread for each core that the process may use
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    for name in decay:
        settings[name] = lambda left, start=settings[name]: left * start
    if settings.get("policy_kwargs", {}).get("activation_fn") == "relu":
        settings["policy_kwargs"]["activation_fn"] = relu(package)
    vector = make_vector(env, envs, seed, subprocesses)
    if normalize:
        vector = VecNormalize(vector, gamma=settings["gamma"])
    algorithm = getattr(importlib.import_module(package), algo)
    model, watch = (
        algorithm(policy, vector, seed=seed, device="cpu", **settings),
        Watch(stop_return),
    )
    model.learn(steps, callback=watch)
    vector.close()
    print(json.dumps({"marks": watch.marks, "return": watch.mean(), "reached": watch.reached()}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
