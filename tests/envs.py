"""Tiny environments whose right numbers can be worked out by hand."""

import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

try:
    from pettingzoo import AECEnv, ParallelEnv
except ModuleNotFoundError:  # the GPU tests run without extras, and need only Crowd
    AECEnv = ParallelEnv = object

NUMBER = spaces.Box(-np.inf, np.inf, (1,), np.float32)
PICTURE = spaces.Box(0, 255, (12, 12, 3), np.uint8)
HYBRID = spaces.Tuple(
    (spaces.Discrete(3, start=-1), spaces.Tuple((spaces.Box(2, 10, (2,)), spaces.Box(-1, 1, ()))))
)
ACTIONS = {
    "discrete": spaces.Discrete(3, start=-1),
    "branches": spaces.MultiDiscrete([[2, 4], [3, 2]], start=[[0, 1], [-1, 0]]),
    "binary": spaces.MultiBinary([3, 2]),
    "box": spaces.Box(2, 10, (2,), np.float64),
    "hybrid": HYBRID,
}
NESTED = spaces.Dict(
    picture=PICTURE,
    rest=spaces.Tuple((spaces.Box(-5, 5, (2, 2), np.float64), spaces.Discrete(3, start=-1))),
    bits=spaces.MultiBinary([3, 2]),
    grid=spaces.MultiDiscrete([[2, 100], [3, 2]]),
)


class Counter(gymnasium.Env):
    """Counts its steps in one array that it overwrites, and pays `reward` for each."""

    observation_space, action_space = NUMBER, spaces.Discrete(2)

    def __init__(self, length=3, ending="terminated", reward=1.0, blind=False):
        self.length, self.ending, self.reward, self.blind = length, ending, reward, blind
        self.obs = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = self.obs[0] = 0
        return self.obs, {}

    def step(self, action):
        self.time += 1
        self.obs[0] = 0 if self.blind else self.time
        over = self.time == self.length
        flags = over and self.ending != "truncated", over and self.ending != "terminated"
        return self.obs, self.reward, *flags, {}


def branches_of(space):
    """The size and the first value of each discrete entry."""
    if isinstance(space, spaces.Tuple):
        return [branch for child in space for branch in branches_of(child)]
    if isinstance(space, spaces.Discrete):
        return [(space.n, space.start)]
    if isinstance(space, spaces.MultiDiscrete):
        return list(zip(space.nvec.flat, space.start.flat, strict=True))
    return [(2, 0)] * int(np.prod(space.shape)) if isinstance(space, spaces.MultiBinary) else []


def entries_of(space, action):
    if isinstance(space, spaces.Tuple):
        return [e for pair in zip(space, action, strict=True) for e in entries_of(*pair)]
    return [] if isinstance(space, spaces.Box) else list(np.ravel(action))


class Strict(gymnasium.Env):
    """Random observations and masks. It raises on an action outside its space or its mask.

    It is truncated at `length`, with a real mask, or terminated earlier, with an empty one.
    """

    def __init__(self, action="discrete", mask=None, seen=None, length=5):
        self.action_space = ACTIONS[action] if isinstance(action, str) else action
        self.seen = NESTED if seen == "nested" else seen or spaces.Box(-1, 1, (3,))
        self.observation_space, self.where, self.length = self.seen, mask, length
        self.branches = branches_of(self.action_space)
        if mask == "observation":
            width = int(sum(size for size, _ in self.branches))
            self.observation_space = spaces.Dict(
                observation=self.seen, action_mask=spaces.MultiBinary(width)
            )
        if mask == "method":
            self.action_masks = lambda: np.concatenate(self.mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._look()

    def step(self, action):
        assert self.action_space.contains(action), action
        entries = entries_of(self.action_space, action)
        for entry, (_, start), legal in zip(entries, self.branches, self.mask, strict=True):
            assert not self.where or legal[entry - start], f"{entry} is illegal under {legal}"
        self.time += 1
        cut = self.time >= self.length
        over = cut or self.np_random.random() < 0.1
        obs, info = self._look(over, cut)
        return obs, float(self.np_random.random()), over and not cut, cut, info

    def _look(self, over=False, cut=False):
        rng = self.np_random
        self.mask = [
            rng.permutation(n) < rng.integers(1, n + 1) * (cut or not over)
            for n, _ in self.branches
        ]
        obs = draw(self.seen, rng)
        if self.where == "observation":
            return {
                "observation": obs,
                "action_mask": np.concatenate(self.mask).astype(np.int8),
            }, {}
        return obs, {"action_mask": self.mask} if self.where == "info" and self.mask else {}


def draw(space, rng):
    """Like `space.sample()`, from the environment's own stream, with dict keys in any order."""
    if isinstance(space, spaces.Dict):
        values = {key: draw(child, rng) for key, child in space.spaces.items()}
        return {str(key): values[key] for key in rng.permutation(list(values))}
    if isinstance(space, spaces.Tuple):
        return tuple(draw(child, rng) for child in space)
    space._np_random = rng
    return space.sample()


class Faulty(Counter):
    """Goes wrong at its `at`-th step ever."""

    def __init__(self, fault, at=3):
        super().__init__(length=5)
        self.fault, self.left = fault, at

    def reset(self, **kwargs):
        obs, _ = super().reset(**kwargs)
        return obs, {"action_mask": [1, 1]} if self.fault in ("no-legal", "lost-mask") else {}

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        self.left -= 1
        now = self.left == 0
        if self.fault == "no-legal":
            info = {"action_mask": [not now, 0]}
        elif self.fault == "lost-mask" and not now:
            info = {"action_mask": [1, 1]}
        elif now and self.fault == "raise":
            raise KeyError("the simulator broke")
        elif now and self.fault == "late-mask":
            info = {"action_mask": [1, 0]}
        elif now:
            obs = {"nan": [np.nan], "inf": [np.inf], "shape": [1, 2]}.get(self.fault, obs)
            reward = np.nan if self.fault == "reward" else reward
        return obs, reward, terminated, truncated, info


class Recorded(Counter):
    """Leaves a file in `folder` for each seed that it gets, and for each opening and closing."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)
        self.name = f"{os.getpid()}-{os.urandom(4).hex()}"
        (self.folder / f"opened-{self.name}").touch()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            (self.folder / f"seed-{seed}-{self.name}").touch()
        return super().reset(seed=seed)

    def close(self):
        (self.folder / f"closed-{self.name}").touch()


class Crowd(ParallelEnv):
    """Strict environments side by side. Each agent ends on its own, and `late` joins at step 2."""

    def __init__(self, action="discrete", mask=None, seen=None):
        self.envs = {
            "a": Strict(action, mask, seen),
            "late": Strict(action, mask, seen),
            "other": Strict(action, mask, spaces.Discrete(4), length=7),
        }
        self.possible_agents = list(self.envs)

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["a", "other"]
        self.starts = {
            agent: env.reset(seed=None if seed is None else seed + index)
            for index, (agent, env) in enumerate(self.envs.items())
        }
        return tuple({agent: self.starts[agent][i] for agent in self.agents} for i in (0, 1))

    def step(self, actions):
        assert set(actions) == set(self.agents)
        results = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        self.time += 1
        if self.time == 2:
            results["late"] = self.starts["late"][0], 0.0, False, False, self.starts["late"][1]
        self.agents = [agent for agent, result in results.items() if not any(result[2:4])]
        return tuple({agent: result[i] for agent, result in results.items()} for i in range(5))


class Relay(ParallelEnv):
    """Four steps. `early` dies at step 2 with 5; `late` joins at step 2 and gets 1 a step.

    `ghost` appears at step 1 already ended. Observations are the time; the state is 10 times it.
    """

    def __init__(self, ending="terminated"):
        self.possible_agents, self.ending = ["early", "late", "ghost"], ending

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return np.array([10.0 * self.time])

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["early"]
        return {"early": [0.0]}, {"early": {}}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        rewards = [{"early": 0, "ghost": 0}, {"early": 5, "late": 0}, {"late": 1}, {"late": 1}]
        rewards = rewards[self.time - 1]
        ended = {1: "ghost", 2: "early", 4: "late"}.get(self.time)
        self.agents = [agent for agent in rewards if agent != ended]
        cut = self.time == 4 and self.ending == "truncated"
        flags = ({a: a == ended and cut == which for a in rewards} for which in (False, True))
        return {a: [float(self.time)] for a in rewards}, rewards, *flags, {a: {} for a in rewards}


class Pair(gymnasium.Env):
    """Two agents in Gymnasium's tuples. Agent i is paid for action i; action 2 is illegal."""

    observation_space = spaces.Tuple((NUMBER, NUMBER))
    action_space = spaces.Tuple((spaces.Discrete(3), spaces.Discrete(3)))

    def reset(self, *, seed=None, options=None):
        return ([0.0], [0.0]), {"action_mask": [[1, 1, 0], [1, 1, 0]]}

    def step(self, action):
        assert 2 not in action
        return ([1.0], [1.0]), [float(action[0] == 0), float(action[1] == 1)], True, False, {}


class Turns(AECEnv):
    """Moves go a, a, b, a, a, b, a. Each pays the other agent its number; observations count."""

    ORDER = "aabaaba"

    def __init__(self):
        self.possible_agents = ["a", "b"]

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.array([self.moves], np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.moves, self.agent_selection = ["a", "b"], 0, "a"
        self.rewards, self._cumulative_rewards = {"a": 0, "b": 0}, {"a": 0, "b": 0}
        self.terminations, self.truncations = ({"a": False, "b": False} for _ in range(2))
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        self.moves += 1
        self._cumulative_rewards[agent] = 0
        self.rewards = {other: self.moves * (other != agent) for other in self.agents}
        self._accumulate_rewards()
        if self.moves == len(self.ORDER):
            self.terminations = {"a": True, "b": True}
        else:
            self.agent_selection = self.ORDER[self.moves]
