"""A task with known values and choices, in every form that an environment can take.

Steps alternate. The first shows a cue, and the second asks for it and pays for the right answer.
"""

from dataclasses import dataclass
from functools import partial

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from pettingzoo import ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec

import rollick
from tests.data.samples import numbers
from tests.envs import ACTIONS, branches_of

OBSERVATIONS = {
    "vector": spaces.Box(-np.inf, np.inf, (2,), np.float32),
    "image": spaces.Box(0, 255, (4, 4, 3), np.uint8),
    "nested": spaces.Dict(
        asks=spaces.Discrete(2, start=-1),
        rest=spaces.Tuple((spaces.Box(-5, 5, (2, 2), np.float64), spaces.MultiBinary(2))),
    ),
    "set": spaces.Sequence(spaces.Box(-1, 1, (2,), np.float32)),
}
# The entries of an action that are paid for: the index, whether it follows or opposes the cue, the
# middle of its range, and how far from there it is wholly right.
PAID = {
    "discrete": [(0, 1, 0, 1)],
    "branches": [(0, 1, 0.5, 0.5), (2, -1, 0, 1)],
    "binary": [(0, 1, 0.5, 0.5), (5, -1, 0.5, 0.5)],
    "box": [(0, 1, 6, 2), (1, -1, 6, 2)],
    "hybrid": [(0, 1, 0, 1), (3, -1, 0, 0.5)],
}
# What each agent gets for a right answer. They share a network, and so must be told apart.
PAY = (4.0, 6.0)


@dataclass(frozen=True)
class Rules:
    action: str
    observation: str
    mask: str
    memory: str
    ending: str


class Quiz(gymnasium.Env):
    """One agent's task. It raises on an action that its mask forbids.

    - The action's first entry should follow the cue, and another entry oppose it.
    - With memory, the cue is gone when it is asked for.
    - With a mask, the right first entry is forbidden every other time. Observations do not show it.
    - It terminates after one answer. Or it is truncated after 1, 3 or 5 steps, where an answer is
      due: there the final observation is worth more than the one before it and than the next reset.

    An `exam` has one question, whose answer is allowed.
    """

    def __init__(self, rules, pay=PAY[0], exam=False):
        self.rules, self.pay, self.exam = rules, pay, exam
        self.action_space = ACTIONS[rules.action]
        self.observation_space = OBSERVATIONS[rules.observation]
        branches = branches_of(self.action_space)
        self.sizes = [int(size) for size, _ in branches]
        self.offsets = [sum(self.sizes[:n]) - int(start) for n, (_, start) in enumerate(branches)]
        if rules.mask == "observation":
            self.observation_space = spaces.Dict(
                observation=self.observation_space,
                action_mask=spaces.MultiBinary(sum(self.sizes)),
            )
        if rules.mask == "method":
            self.action_masks = lambda: self.legal
        self.episodes = self.answers = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if not self.episodes:  # copies are out of step
            self.answers = self.np_random.integers(2)
        self.episodes += 1
        self.time, self.earned, self.cue = 0, 0.0, self.draw_cue()
        return self.look(asks=False, forbids=False)

    def step(self, action):
        entries, reward = numbers(action), 0.0
        for entry, offset in zip(entries, self.offsets, strict=False):  # discrete ones come first
            assert self.legal[int(entry) + offset], f"{action} is illegal under {self.legal}"
        if self.time % 2:
            scores = [
                min(sign * self.cue * (entries[index] - middle) / reach, 1)
                for index, sign, middle, reach in PAID[self.rules.action]
            ]
            if self.sizes:  # a forbidden answer leaves none that is worse than 0
                scores[0] = max(scores[0], 0)
            reward = self.pay * sum(scores) / len(scores)
            self.answers += 1
            self.cue = self.draw_cue()
        self.time += 1
        self.earned += reward
        if self.rules.ending == "truncated" and not self.exam:
            terminated, truncated = False, self.time == 1 + 2 * (self.episodes % 3)
        else:
            terminated = self.time == 2
            truncated = terminated and self.rules.ending == "both"
        obs, info = self.look(asks=self.time % 2, forbids=self.answers % 2 and not self.exam)
        if terminated and self.rules.mask != "none":
            self.legal[:] = 0  # a game that is over has no moves
        return obs, reward, terminated, truncated, info | {"earned": self.earned}

    def draw_cue(self):
        return 1 if self.np_random.random() < 0.5 else -1

    def look(self, asks, forbids):
        cue = 0 if asks and self.rules.memory != "none" else self.cue
        self.legal = np.ones(sum(self.sizes), np.int8)
        if asks and forbids and self.rules.mask != "none":
            self.legal[self.sizes[0] - 1 if self.cue > 0 else 0] = 0
        obs = getattr(self, f"as_{self.rules.observation}")(int(asks), cue)
        if self.rules.mask == "observation":
            return {"observation": obs, "action_mask": self.legal}, {}
        return obs, {"action_mask": self.legal} if self.rules.mask == "info" else {}

    def as_vector(self, asks, cue):
        return np.float32([1000 + asks, cue / 1000])

    def as_image(self, asks, cue):
        image = np.full((4, 4, 3), 7, np.uint8)
        image[1, 2, 0], image[3, 0, 2] = 200 * asks, 100 + 100 * cue
        return image

    def as_nested(self, asks, cue):
        return {"rest": (np.diag([1.0, cue]), np.int8([0, 1])), "asks": asks - 1}

    def as_set(self, asks, cue):
        return (np.float32([asks, cue]),) * self.np_random.integers(1, 3)


class Team(ParallelEnv):
    """Two agents, each with a quiz and a cue of its own."""

    possible_agents, metadata, render_mode = ["a", "b"], {}, None

    def __init__(self, rules, exam=False):
        self.quizzes = {name: Quiz(rules, pay, exam) for name, pay in zip("ab", PAY, strict=True)}

    def observation_space(self, agent):
        return self.quizzes[agent].observation_space

    def action_space(self, agent):
        return self.quizzes[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.quizzes)
        seeds = [None, None] if seed is None else [2 * seed, 2 * seed + 1]
        pairs = zip(self.quizzes.values(), seeds, strict=True)
        return self.by_agent([quiz.reset(seed=seed) for quiz, seed in pairs])

    def step(self, actions):
        results = [quiz.step(actions[name]) for name, quiz in self.quizzes.items()]
        if any(results[0][2:4]):
            self.agents = []
        return self.by_agent(results)

    def by_agent(self, results):
        return tuple(dict(zip("ab", one, strict=True)) for one in zip(*results, strict=True))


class TupleTeam(gymnasium.Env):
    """The team as a copy of a `SyncVectorEnv`, which has room for only one reward."""

    def __init__(self, rules, exam=False):
        self.team, self.unpaid = Team(rules, exam), [0.0, 0.0]
        self.observation_space = spaces.Tuple(map(self.team.observation_space, "ab"))
        self.action_space = spaces.Tuple(map(self.team.action_space, "ab"))

    def reset(self, *, seed=None, options=None):
        obs, infos = self.team.reset(seed=seed)
        return tuple(obs.values()), self.joined(infos)

    def step(self, actions):
        obs, rewards, ended, cut, infos = self.team.step(dict(zip("ab", actions, strict=True)))
        self.unpaid = list(rewards.values())
        return tuple(obs.values()), 0.0, ended["a"], cut["a"], self.joined(infos)

    def joined(self, infos):
        info = {key: np.array([one[key] for one in infos.values()]) for key in infos["a"]}
        return info | ({"earned": sum(info["earned"]) / 2} if "earned" in info else {})


class PaidByAgent(VectorWrapper):
    def step(self, actions):
        obs, _, *rest = self.env.step(actions)
        rewards = np.array([copy.unpaid for copy in self.env.envs])
        for copy in self.env.envs:
            copy.unpaid = [0.0, 0.0]
        return obs, rewards, *rest


def factory(rules, agents, autoreset, exam=False):
    """What `rollick.train` takes as its environment."""

    def batched(num_envs):
        copy = partial(Quiz if agents == "one" else TupleTeam, rules, exam=exam)
        copies = SyncVectorEnv([copy] * num_envs, autoreset_mode=autoreset)
        return copies if agents == "one" else PaidByAgent(copies)

    if autoreset != "none":
        return batched
    if agents == "turns":  # the first agent is paid only once the second has moved
        return lambda: parallel_to_aec(Team(rules, exam))
    return partial(Quiz if agents == "one" else Team, rules, exam=exam)


class Wage(rollick.RewardSignal):
    """A stream that pays 1 for every step."""

    def reward(self, steps):
        return torch.ones_like(steps.live, dtype=torch.float32)

    def losses(self, steps):
        return {}
