"""Runs one workload with RLlib, in the peers' environment, and prints JSON."""

import json
import os
import sys
import time

import ray
from ray.rllib import algorithms
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig


def main(algo, env, steps, seed, runners, envs, unroll, hidden, activation, **training):
    if not os.environ.get("ROLLICK_TEST_ISOLATED"):
        sys.exit("RLlib's Ray reaches for the network. Run this under .ci/isolated.")
    ray.init("local", num_cpus=4, include_dashboard=False, log_to_driver=False)
    config = getattr(algorithms, f"{algo}Config")().environment(env).debugging(seed=seed)
    config.env_runners(
        num_env_runners=runners, num_envs_per_env_runner=envs, rollout_fragment_length=unroll
    )
    model = {"fcnet_hiddens": hidden, "fcnet_activation": activation, "vf_share_layers": False}
    config.rl_module(model_config=DefaultModelConfig(**model))
    config.reporting(min_time_s_per_iteration=1, min_sample_timesteps_per_iteration=0)
    if algo in ("DQN", "SAC"):  # their default draws by priority
        training["replay_buffer_config"] = {"type": "EpisodeReplayBuffer", "capacity": 100_000}
    trainer, marks, done = config.training(**training).build_algo(), [], 0
    while done < steps or len(marks) < 2:
        played = trainer.train().get("env_runners", {})
        done = int(played.get("num_env_steps_sampled_lifetime", done))
        marks.append((done, time.time()))
    print(json.dumps({"marks": marks, "return": float(played.get("episode_return_mean", 0))}))
    trainer.stop()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
