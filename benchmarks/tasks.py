"""Environments and controls that the benchmarks need."""

import time

import gymnasium
import numpy as np
from gymnasium.wrappers import TransformObservation, TransformReward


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


class Slow(gymnasium.Wrapper):
    def __init__(self, env, delay):
        super().__init__(env)
        self.delay = delay

    def step(self, action):
        time.sleep(self.delay)
        return self.env.step(action)


def slow_cartpole(delay):
    return Slow(gymnasium.make("CartPole-v1", disable_env_checker=True), delay)


def rescaled_cartpole(reward, constant=None):
    """With its rewards times `reward`, and a fifth entry that is always `constant`."""
    env = gymnasium.make("CartPole-v1", disable_env_checker=True)
    if constant is not None:
        space = gymnasium.spaces.Box(-np.inf, np.inf, (5,))
        env = TransformObservation(env, lambda obs: np.append(obs, constant), space)
    return TransformReward(env, lambda paid: paid * reward)


def rescaled_pendulum(reward):
    env = gymnasium.make("Pendulum-v1", disable_env_checker=True)
    return TransformReward(env, lambda paid: paid * reward)


class SpeedLimit(gymnasium.Wrapper):
    """Safety-Gymnasium's velocity task: a cost of 1 for each step above its speed."""

    def __init__(self):
        super().__init__(gymnasium.make("HalfCheetah-v5", disable_env_checker=True))

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, {"cost": info["x_velocity"] > 3.2096}


class StockOuts(gymnasium.Wrapper):
    """An inventory that says whether a period ended with demand that was not met."""

    def __init__(self):
        super().__init__(gymnasium.make("gym_invmgmt:GymInvMgmt/Serial-v0"))

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"stockout": info["total_backlog"] > 0}


def wide_pendulum():
    """Its bounds are 1,000 times the torque that it can apply."""
    env = gymnasium.Wrapper(gymnasium.make("Pendulum-v1", disable_env_checker=True))
    env.action_space = gymnasium.spaces.Box(-2000, 2000, (1,))
    return env


class Recall(gymnasium.Env):
    """Shows one of four cues, and pays 1 for naming it six steps later."""

    observation_space = gymnasium.spaces.Box(0, 1, (5,))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(4), 0
        return np.eye(5)[self.cue], {}

    def step(self, action):
        self.time += 1
        over, asks = self.time > 6, self.time == 6
        return np.eye(5)[4] * asks, float(over and action == self.cue), over, False, {}


def smax(name="3m"):
    """JaxMARL's SMAX against its scripted enemies. An episode's last `info` says if it was won."""
    from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario

    class Scored(HeuristicEnemySMAX):
        def step_env(self, key, state, actions):
            obs, state, rewards, dones, info = super().step_env(key, state, actions)
            alive = state.state.unit_alive
            won = alive[: self.num_allies].any() & ~alive[self.num_allies :].any()
            return obs, state, rewards, dones, info | {"won": won}

    return Scored(scenario=map_name_to_scenario(name))
