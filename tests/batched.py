"""One small world in every protocol of batched simulators, and as single environments."""

import os
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorEnv

from rollout.batch import map_arrays
from rollout.envs.by_copy import map_leaves, stacked
from tests.helpers import only, parts


class Walk(gymnasium.Env):
    """It shows its copy, episode and step, and ends where those say, whatever the seed."""

    observation_space = spaces.Dict(at=spaces.Box(0, np.inf, (3,)), last=spaces.Discrete(3))
    action_space = spaces.Discrete(3)

    def __init__(self, env_index, mask="info"):
        self.copy, self.episode, self.where = env_index, -1, mask
        if mask == "method":
            self.action_masks = self.legal

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = 0 if seed is not None else self.episode + 1, 0
        return self.look(0)

    def step(self, action):
        assert self.legal()[action] or not self.where
        self.time += 1
        over = self.time > (self.copy + self.episode) % 4
        obs, info = self.look(action)
        cut = self.episode % 2 == 0
        return obs, self.time + action / 4, over and not cut, over and cut, info | {"n": self.time}

    def legal(self):
        return np.arange(3) != (self.time + self.copy) % 3

    def look(self, action):
        obs = {
            "at": np.array([self.copy, self.episode, self.time], np.float32),
            "last": int(action),
        }
        return obs, {"action_mask": self.legal()} if self.where == "info" else {}


def gymnasium_walks(num_envs, mode, mask="info"):
    makers = [partial(Walk, index, mask) for index in range(num_envs)]
    return SyncVectorEnv(makers, autoreset_mode=mode)


class TensorWalks(VectorEnv):
    """In tensors, with a final observation for every copy."""

    single_observation_space, single_action_space = Walk.observation_space, Walk.action_space

    def __init__(self, num_envs, mode):
        self.walks = gymnasium_walks(num_envs, mode)
        self.num_envs, self.metadata = num_envs, dict(self.walks.metadata)

    def reset(self, *, seed=None, options=None):
        return map_leaves(torch.as_tensor, self.walks.reset(seed=seed))

    def step(self, actions):
        *values, info = self.walks.step(actions.numpy())
        if "final_obs" in info:
            unset = {"at": np.full(3, np.nan, np.float32), "last": -1}
            info["final_obs"] = stacked([one or unset for one in info["final_obs"]])
        return map_leaves(torch.as_tensor, (*values, info))


class Sb3Walks:
    """The protocol of SB3's VecEnv."""

    observation_space, action_space, step_async = Walk.observation_space, Walk.action_space, None

    def __init__(self, num_envs):
        self.num_envs, self.envs = num_envs, [Walk(index) for index in range(num_envs)]

    def seed(self, seed):
        self.first_seed = seed

    def reset(self):
        obs, infos = zip(*(env.reset(seed=self.first_seed) for env in self.envs), strict=True)
        self.reset_infos = list(infos)
        return {key: np.array([one[key] for one in obs]) for key in obs[0]}

    def step(self, actions):
        rows = []
        for index, env in enumerate(self.envs):
            obs, reward, terminated, truncated, info = env.step(actions[index])
            if terminated or truncated:
                info |= {"terminal_observation": obs, "TimeLimit.truncated": truncated}
                obs, self.reset_infos[index] = env.reset()
            rows.append((obs, reward, terminated or truncated, info))
        obs, rewards, dones, infos = zip(*rows, strict=True)
        obs = {key: np.array([one[key] for one in obs]) for key in obs[0]}
        return obs, np.array(rewards), np.array(dones), list(infos)


class Reach:
    """The protocol of rsl_rl, in tensors. It has no reset, and can exist once in a process."""

    num_actions, max_episode_length, made = 2, 5, False
    single_action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, num_envs, log=None, device="cpu", final=False):
        self.final = final
        if log:
            assert not Reach.made, "it exists already"
            Reach.made = True
            with Path(log).open("a") as file:
                print(os.getpid(), file=file)
        self.num_envs, self.place = num_envs, torch.randn(num_envs, 2, device=device)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)

    def get_observations(self):
        return {"policy": self.place, "critic": self.episode_length_buf[:, None].float()}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) and actions.shape == (self.num_envs, 2)
        self.place += actions
        self.episode_length_buf += 1
        done = self.episode_length_buf == self.max_episode_length
        last = {"final_obs": map_leaves(torch.clone, self.get_observations())} if self.final else {}
        self.episode_length_buf *= ~done
        self.place.copy_(torch.where(done[:, None], torch.randn_like(self.place), self.place))
        rewards = torch.ones_like(self.place[:, 0])
        return self.get_observations(), rewards, done.long(), {"time_outs": done} | last


class Teams(VectorEnv):
    """Two like agents and another, in tensors. Each is paid its own number times its action."""

    def __init__(self, num_envs, keyed=False, device="cpu"):
        self.device = device
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": "SameStep"}
        self.names = ["a", "b", "c"] if keyed else None
        seen = [spaces.Box(0, 9, (size,)) for size in (1, 1, 2)]
        self.single_observation_space = self.space(seen)
        self.single_action_space = self.space([spaces.Discrete(2)] * 3)

    def space(self, own):
        return spaces.Dict(self.by_agent(own)) if self.names else spaces.Tuple(own)

    def by_agent(self, values):
        return dict(zip(self.names, values, strict=True)) if self.names else values

    def reset(self, *, seed=None, options=None):
        self.time = torch.zeros(self.num_envs, 1, device=self.device)
        return self.look(), {}

    def look(self):
        return self.by_agent([self.time.clone(), self.time + 1, self.time.repeat(1, 2)])

    def step(self, actions):
        actions = [actions[name] for name in self.names or range(3)]
        self.time += 1
        cut = self.time[:, 0] > 1 + torch.arange(self.num_envs, device=self.device) % 2
        info = {"final_obs": self.look()}
        self.time *= ~cut[:, None]
        rewards = self.by_agent([(n + 1.0) * action for n, action in enumerate(actions)])
        return self.look(), rewards, torch.zeros_like(cut), cut, info


def transitions(env, **settings):
    """By copy, episode and step: all that a learner reads of it, but for the action's effect."""
    worker, learner = parts("ppo", env, **settings)
    found, steps, episodes = {}, 0, {}
    for _ in range(60 // worker.config.unroll):
        rollout, stats = worker.collect(learner.weights())
        batch, steps = map_arrays(np.asarray, only(rollout)), steps + rollout.steps
        at, last = (batch.obs[f"observation[{key!r}]"] for key in ("at", "last"))
        for row, *column in np.argwhere(batch.live):
            now, then = (row, *column), (row + 1, *column)
            (action,) = batch.discrete[now]
            assert last[then] == action and tuple(at[now]) not in found
            found[tuple(at[now])] = (
                (batch.first[now], batch.reward[now] - action / 4, batch.terminated[now]),
                (batch.first[then], *at[then], *batch.mask[now], *batch.mask[then]),
            )
        for episode in stats.episodes:
            episodes.setdefault(episode.env, []).append((episode.length, episode.info["n"]))
    (buffer,) = worker.gatherer.rows.buffers.values()  # a device may have stepped ahead
    assert steps == len(found) + buffer.rows.live.sum()
    return {key: x for key, x in found.items() if key[1] < 6}, [episodes[n][:6] for n in range(3)]
