"""Runs the batched workload with rsl_rl, in the peers' environment, and prints JSON."""

import json
import sys
import time

import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from benchmarks.point_masses import PointMasses


class Scored(PointMasses):
    """With TensorDicts, as rsl_rl needs. It keeps the returns of the latest episodes."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.scores = self.returns = torch.zeros(num_envs)

    def get_observations(self):
        return TensorDict(super().get_observations(), [self.num_envs])

    def step(self, actions):
        result = _, rewards, done, _ = super().step(actions)
        self.scores = self.scores + rewards
        self.returns = torch.cat([self.returns, self.scores[done]])[-100:]
        self.scores = self.scores * ~done
        return result


def main(env, steps, seed, threads, envs, unroll, algorithm):
    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    model = {"class_name": "MLPModel", "hidden_dims": [64, 64], "activation": "tanh"}
    config = {
        "num_steps_per_env": unroll,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO"} | algorithm,
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model,
    }
    runner, marks = OnPolicyRunner(simulator := Scored(envs), config), []
    runner.iteration_callbacks.append(
        lambda _, done, *__: marks.append(((done + 1) * envs * unroll, time.time()))
    )
    runner.learn(steps // (envs * unroll))
    print(json.dumps({"marks": marks, "return": simulator.returns.mean().item()}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
