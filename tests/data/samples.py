"""The environments of the stored runs `run-2/ALGO`, and the questions that those runs answered.

The runs hold what these classes showed them, so change nothing here.
"""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

ANY = spaces.Box(-np.inf, np.inf, (3,), np.float32)
POINT = spaces.Box(-1, 1, (2,), np.float32)
OBSERVATIONS = {
    "vector": ANY,
    "float64": spaces.Dict(time=spaces.Box(0, np.inf, (2,), np.float64), rest=ANY),
    "cube": spaces.Box(-np.inf, np.inf, (3, 4, 5), np.float32),
    "text": spaces.Dict(mission=spaces.Text(4), rest=ANY),
    "screen": spaces.Box(0, 255, (136, 144, 1), np.uint8),
    "items": spaces.Box(-1, 1, (3, 2), np.float32),
    "goal": spaces.Dict(achieved_goal=POINT, desired_goal=POINT, observation=ANY),
}
ACTIONS = {
    "choice": spaces.Discrete(3),
    "branches": spaces.MultiDiscrete([3, 2]),
    "amount": spaces.Box(2, 10, (2,), np.float32),
    "hybrid": spaces.Tuple((spaces.Discrete(3), spaces.Box(2, 10, (1,), np.float32))),
}


def numbers(value):
    """An action as a flat list."""
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple):
        return [number for part in value for number in numbers(part)]
    return np.ravel(value).tolist()


class Sample(gymnasium.Env):
    """Four random observations. With the option `far`, some lie hundreds of deviations out."""

    def __init__(self, seen="vector", action="choice", masked=False, api_key=None):
        self.observation_space, self.action_space = OBSERVATIONS[seen], ACTIONS[action]
        self.seen, self.masked = seen, masked
        assert api_key == ("not-a-real-key" if seen == "text" else None)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.far = 0, bool(options)
        self.goal = np.float32(self.np_random.uniform(-1, 1, 2))
        return self.look()

    def step(self, action):
        self.time += 1
        obs, info = self.look()
        reward = float(np.dot(self.np_random.normal(size=3), np.resize(numbers(action), 3)))
        if self.seen == "goal":
            reward = float(self.compute_reward(obs["achieved_goal"], self.goal, {}))
        return obs, reward, self.time == 4 and reward > 0, self.time == 4, info

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > 0.5)

    def look(self):
        rng, scale = self.np_random, 300 if self.far and self.time % 2 else 1
        rest = np.float32(rng.normal(size=3) * [scale, 1, 1])
        items = np.float32(rng.uniform(-1, 1, (3, 2)))
        items[self.time % 3] = 0
        obs = {
            "vector": rest,
            "float64": {"time": np.add([1.7e9, 0.1], rng.uniform(0, [3000, 1])), "rest": rest},
            "cube": np.float32(rng.normal(size=(3, 4, 5)) * scale + [1000, 0, 0, 0, 0]),
            "text": {"mission": ["left", "up"][rng.integers(2)], "rest": rest},
            "screen": rng.integers(0, 250 if scale > 1 else 9, (136, 144, 1), np.uint8),
            "items": items,
            "goal": {"achieved_goal": items.sum(0) / 2, "desired_goal": self.goal}
            | {"observation": rest},
        }[self.seen]
        # Of the items, the row of zeros is legal.
        mask = np.arange(3) != (self.time + 1) % 3
        return obs, {"action_mask": mask} if self.masked else {}


class Two(ParallelEnv):
    """Two samples side by side."""

    possible_agents = ("red", "blue")

    def __init__(self, **arguments):
        self.envs = {agent: Sample(**arguments) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.envs)
        seeds = [None, None] if seed is None else [seed, seed + 1]
        pairs = zip(self.envs.values(), seeds, strict=True)
        return self.keyed([env.reset(seed=seed, options=options) for env, seed in pairs])

    def step(self, actions):
        results = [env.step(actions[agent]) for agent, env in self.envs.items()]
        self.agents = [] if results[0][3] else self.agents
        return self.keyed(results)

    def keyed(self, results):
        return tuple(dict(zip(self.envs, one, strict=True)) for one in zip(*results, strict=True))


ROWS = [
    {"stock": stock, "season": season}
    for stock in (0.5, 2.5, 900.0)
    for season in ("summer", "winter")
]


def answers(agent, env, asked):
    """What `agent` says along two episodes, or without `env` to `ROWS`, as lists by method."""
    found = {method: [] for method in asked}

    def ask(obs, state, mask, step):
        action, after = agent.act(obs, state, mask)
        found["act"].append(numbers(action))
        if "logits" in asked:
            logits = np.array(numbers(agent.logits(obs, state, mask)))
            found["logits"].append(np.nan_to_num(logits, neginf=-99).tolist())
        if "value" in asked:
            found["value"].append(numbers(agent.value(obs, state, mask, step=step)))
        return action, after

    if env is None:
        for row in ROWS:
            ask(row, None, None, 0)
        return found
    for seed in range(2):
        (obs, info), state = env.reset(seed=seed, options={"far": True}), None
        for step in range(4):
            if isinstance(env, Two):
                mask = {name: one.get("action_mask") for name, one in info.items()}
            else:
                mask = info.get("action_mask")
            action, state = ask(obs, state, mask, step)
            obs, *_, info = env.step(action)
    return found
