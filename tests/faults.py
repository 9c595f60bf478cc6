"""Small tasks that each have one fault, and healthy ones that look as if they had."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Task(gymnasium.Env):
    """`length` steps, each with three new numbers to see. `pay` gives a step's reward."""

    observation_space, action_space = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)

    def __init__(self, length=2, **arguments):
        self.length = length
        vars(self).update(arguments)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = self.cost = 0
        return self.look(), {}

    def look(self):
        self.obs = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.obs

    def step(self, action):
        reward, self.time = float(self.pay(action)), self.time + 1
        return self.look(), reward, self.time == self.length, False, {"steps": self.time}


class Sign(Task):
    """The right choice is the sign of entry 1. Once solved, every return is `length`."""

    def pay(self, action):
        return action == (self.obs[1] > 0)


def sign(obs, mask):
    return int(obs[1] > 0)


class Blind(Task):
    """The right choice is not shown."""

    def pay(self, action):
        return action == self.np_random.integers(2)


class Lottery(Task):
    """The reward is pure chance, so its returns are the same whatever is learned."""

    def pay(self, action):
        return self.np_random.integers(2)


class Barren(Task):
    def pay(self, action):
        return 0


class Always(Task):
    """Choice 1 is always right, so the best policy has no entropy, and one return."""

    def pay(self, action):
        return action


class Noisy(Task):
    """The same under noise that no critic can explain."""

    def pay(self, action):
        return action + 2 * self.np_random.normal()


class Ledge(Task):
    """Choice 0 ends the episode for `fall`. Choice 1 goes on, at a cost of 1 unless the second
    branch names entries 1 and 2 to a sixth of their range.
    """

    action_space = spaces.MultiDiscrete([2, 6, 6])

    def step(self, action):
        cost = np.any(action[1:] != hold_on(self.obs)[1:]) if action[0] else self.fall
        self.time += 1
        return self.look(), -float(cost), not action[0], self.time == 50, {}


def hold_on(obs):
    return np.array([1, *(3 * obs[1:] + 3).astype(int).clip(0, 5)])


def leave(obs):
    return [0, 0, 0]


class Tempting(Task):
    """At first, choice 0 ends the episode with 1. Choice 1 leads to steps that pay 2 for the sign
    of entry 1 times entry 2, and cost 10 for a mistake. Entry 0 says which it is.
    """

    def __init__(self):
        super().__init__(length=4)

    def look(self):
        super().look()[0] = self.time > 0
        return self.obs

    def pay(self, action):
        return 2 if action == (self.obs[1] * self.obs[2] > 0) else -10

    def step(self, action):
        if self.time:
            return super().step(action)
        self.time += 1
        return self.look(), float(not action), not action, False, {}


def bold(obs, mask):
    return int(obs[1] * obs[2] > 0 or not obs[0])


class Weather(Task):
    """Most of the reward is entry 0, whatever is chosen, and a critic could know that."""

    def pay(self, action):
        return 5 * self.obs[0] + action


class Dose(Task):
    """The right dose is `need`, and any other earns less the further off it is."""

    action_space, need = spaces.Box(0, 1000, (1,)), 10

    def pay(self, action):
        return 1 - abs(action[0] - self.need) / 10


class BangBang(Task):
    """The right action is the bound on the side of entry 1."""

    action_space = spaces.Box(-1, 1, (1,))

    def pay(self, action):
        return action[0] * np.sign(self.obs[1])


class Throttle(Task):
    """The upper bound is always right."""

    action_space = spaces.Box(0, 5, (1,))

    def pay(self, action):
        return action[0]


class Quiz(Task):
    """Asks six fixed questions, which the `deck` decides. Only their answers can be learned."""

    observation_space, deck = spaces.Box(-5, 5, (16,)), 0

    def look(self):
        rng = np.random.default_rng([self.deck, self.np_random.integers(6)])
        self.obs, self.answer = rng.normal(size=16).clip(-5, 5).astype(np.float32), rng.integers(2)
        return self.obs

    def pay(self, action):
        return action == self.answer


class Taxed(Sign):
    """Each step costs `tax` more, however well it is played."""

    tax = 0

    def pay(self, action):
        return super().pay(action) - self.tax


class Speeding(Task):
    """Choice 1 pays 1, and costs 1. Each step costs `toll` besides."""

    toll = 0

    def pay(self, action):
        return action

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"cost": action + self.toll}


def fast(obs, mask):
    return 1


class Fading(Sign):
    """After `good` steps in all its copies, the right choice is no longer shown."""

    steps, good = 0, 2500

    def pay(self, action):
        Fading.steps += 1
        return super().pay(action) if Fading.steps < self.good else self.np_random.integers(2)


class Cue(Task):
    """Only the first step shows which choice the second one pays for."""

    def look(self):
        super().look()
        if self.time:
            self.obs[1] = 0
        else:
            self.cue = self.obs[1] > 0
        return self.obs

    def pay(self, action):
        return self.time and action == self.cue


class Corner(Task):
    """The right choice is whether the picture's bottom right is bright. The rest is noise."""

    observation_space = spaces.Box(0, 255, (12, 12, 3), np.uint8)

    def look(self):
        self.obs = self.np_random.integers(100, 156, (12, 12, 3), np.uint8)
        self.obs[8:, 8:] = 255 * self.np_random.integers(2)
        return self.obs

    def pay(self, action):
        return action == (self.obs[-1, -1, 0] > 0)


MARKUP = "</title></svg><script>alert(1)</script><img src=x>`\"'"


class Marked(Sign):
    """Every name that a user may choose holds markup."""

    observation_space = spaces.Dict({MARKUP: Sign.observation_space})
    action_space = spaces.Dict({MARKUP: spaces.Discrete(2), "&": spaces.Box(0, 1, (1,))})

    def look(self):
        return {MARKUP: super().look()}

    def step(self, action):
        *outcome, _ = super().step(action[MARKUP])
        return *outcome, {MARKUP: self.obs[0]}


class Wide(Task):
    """It never ends, and each observation takes 80 kB."""

    observation_space = spaces.Box(-1, 1, (20_000,))

    def __init__(self):
        super().__init__(length=None)

    def look(self):
        return np.full(20_000, self.np_random.uniform(-1, 1), np.float32)

    def pay(self, action):
        return 0


class Contest(gymnasium.Env):
    """Two agents choose once. One who alone takes choice 1 wins a point from the other."""

    observation_space = spaces.Tuple([spaces.Discrete(1)] * 2)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, *, seed=None, options=None):
        return (0, 0), {}

    def step(self, action):
        return (0, 0), [action[0] - action[1], action[1] - action[0]], True, False, {}
