"""Environments and controls that the benchmarks need."""

import time

import gymnasium

import rollick


class NoIllegalActions(gymnasium.Wrapper):
    """Ends the run at the first action that the mask forbade."""

    def reset(self, **kwargs):
        obs, info = super().reset(**kwargs)
        self.mask = info["action_mask"].copy()
        return obs, info

    def step(self, action):
        if not self.mask[action]:
            raise AssertionError(f"action {action} is illegal under {self.mask}")
        *outcome, info = super().step(action)
        self.mask = info["action_mask"].copy()
        return *outcome, info


def strict_taxi():
    return NoIllegalActions(gymnasium.make("Taxi-v4"))


def hurried_car():
    """Within its usual 999 steps, random play finds the goal often enough for plain PPO."""
    return gymnasium.make("MountainCarContinuous-v0", 200, disable_env_checker=True)


class Constant(rollick.RewardSignal):
    """The control for GAIL: a reward for being alive, and nothing else."""

    def reward(self, steps):
        return steps.live.float()


class Slow(gymnasium.Wrapper):
    def __init__(self, env, delay):
        super().__init__(env)
        self.delay = delay

    def step(self, action):
        time.sleep(self.delay)
        return self.env.step(action)


def slow_cartpole(delay):
    return Slow(gymnasium.make("CartPole-v1", disable_env_checker=True), delay)
