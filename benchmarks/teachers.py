"""The demonstrators of the imitation rows. Each is trained once, and kept beside the results."""

import functools
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field

import filelock
import numpy as np

import rollick

EPISODES = 500
JUDGING_SEED = 3000
# In mixed logs, the share of a trained policy's actions that are random.
SLIPS = 0.1


@dataclass(frozen=True)
class Teacher:
    name: str
    algo: str
    env: str
    steps: int
    settings: dict = field(default_factory=dict)

    def run(self, folder):
        out, unfinished = folder / self.name, folder / f"{self.name}.unfinished"
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / f"{self.name}.lock"):
            if not out.exists():
                shutil.rmtree(unfinished, ignore_errors=True)
                options = {"steps": self.steps, "workers": 0, "settings": self.settings}
                rollick.train(self.algo, self.env, out=unfinished, **options)
                unfinished.rename(out)
        return out

    def normalised(self, score, folder):
        """0 for random play, and 1 for this demonstrator."""
        own, floor = own_return(self.run(folder)), random_return(self.env)
        return (score - floor) / (own - floor)


@dataclass(frozen=True)
class Demos:
    """`key` is the setting that takes the file.

    `shuffled` deals the actions out at random, and `script` plays in the teacher's place. With
    `others`, it is one of several who take turns, beside random play.
    """

    teacher: Teacher
    episodes: int
    key: str = "bc.demos"
    shuffled: bool = False
    script: Callable | None = None
    others: tuple[Teacher, ...] = ()

    def write(self, path, folder, seed):
        if self.script:
            env = rollick.make_env(self.teacher.env)
            with rollick.DemoWriter(path, self.teacher.env) as writer:
                for episode in range(self.episodes):
                    writer.add_episode(*play(env, self.script, episode)[:2])
            return
        run = self.teacher.run(folder)
        if self.others:
            agents = [rollick.load(one.run(folder)) for one in (self.teacher, *self.others)]
            write_mixed(path, [*agents, None], self.teacher.env, self.episodes, seed)
            return
        if not self.shuffled:
            rollick.record(run, self.episodes, path, seed=seed)
            return
        agent, env = rollick.load(run), rollick.make_env(self.teacher.env)
        episodes = [
            play(env, lambda obs, _: agent.act(obs)[0], episode) for episode in range(self.episodes)
        ]
        deck = [action for _, actions, _ in episodes for action in actions]
        np.random.default_rng(seed).shuffle(deck)
        with rollick.DemoWriter(path, self.teacher.env) as writer:
            for observations, actions, _ in episodes:
                writer.add_episode(observations, [deck.pop() for _ in actions])


def write_mixed(path, agents, name, episodes, seed):
    """Each of `agents` plays its share of the episodes, and None plays at random."""
    env, rng = rollick.make_env(name), np.random.default_rng(seed)
    env.action_space.seed(seed)
    with rollick.DemoWriter(path, name) as writer:
        for episode in range(episodes):
            agent = agents[episode % len(agents)]
            seen, actions, rewards = [env.reset(seed=seed * episodes + episode)[0]], [], []
            terminated = truncated = False
            while not (terminated or truncated):
                is_random = agent is None or rng.random() < SLIPS
                actions.append(env.action_space.sample() if is_random else agent.act(seen[-1])[0])
                obs, reward, terminated, truncated, _ = env.step(actions[-1])
                seen.append(obs)
                rewards.append(reward)
            writer.add_episode(seen, actions, rewards, terminated=terminated)


def brake(obs, _):
    """Pendulum's torque against its motion, which leaves it hanging."""
    return np.clip(-obs[2:], -2, 2)


def play(env, choose, seed):
    (obs, info), observations, actions, score, over = env.reset(seed=seed), [], [], 0.0, False
    while not over:
        observations.append(obs)
        actions.append(choose(obs, info))
        obs, reward, terminated, truncated, info = env.step(actions[-1])
        score, over = score + float(reward), terminated or truncated
    return observations, actions, score


@functools.cache
def own_return(run):
    return rollick.evaluate(run, EPISODES, seed=JUDGING_SEED)["return_mean"]


@functools.cache
def random_return(name):
    env = rollick.make_env(name)
    env.action_space.seed(0)

    def choose(obs, info):
        if "action_mask" not in info:
            return env.action_space.sample()
        return env.action_space.sample({"door": info["action_mask"].astype(np.int8), "dial": None})

    return float(np.mean([play(env, choose, seed)[2] for seed in range(EPISODES)]))
