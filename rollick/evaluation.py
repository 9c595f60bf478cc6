"""Plays whole episodes with a trained policy."""

import logging
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from policies import selectors
from policies.errors import UsageError
from policies.model import Model
from rollick import checkpoints, console
from rollick.agent import restore_model
from rollick.environments import Env, EnvSource, find_env
from rollick.plan import refuse_other_spaces, stored_env
from rollout.actor import Actor, Select
from rollout.envs import open_envs
from rollout.episodes import Episode, Scoreboard

MOST_ENVS = 25
LONGEST_EPISODE = 100_000
# Keeps evaluation's seeds apart from every worker's.
SEED_STREAM = 2

log = logging.getLogger("rollick")


def evaluate(
    run: str | os.PathLike[str],
    episodes: int = 10,
    *,
    seed: int = 0,
    sample: bool = False,
    env: Env | None = None,
) -> dict[str, Any]:
    """Plays `episodes` with a run's latest policy, greedily unless `sample` is true.

    Returns `return_mean`, `return_std`, `length_mean` and `episodes`. With several agents a
    return is the mean over them, and `return_by_agent` is given too.
    """
    if episodes < 1 or seed < 0:
        raise UsageError("`episodes` must be at least 1, and `seed` at least 0.")
    console.speak_up()
    checkpoint = checkpoints.latest(Path(run).expanduser())
    source = find_env(stored_env(checkpoint.settings, env), _lists(checkpoint.settings["env_args"]))
    refuse_other_spaces(checkpoint.world, source, checkpoint.settings)
    noise = selectors.Noise(seed)
    select: Select = partial(selectors.sample, noise=noise) if sample else selectors.greedy
    played = list(_play(restore_model(checkpoint), source, episodes, seed, select))
    scores = [episode.score for episode in played]
    result: dict[str, Any] = {
        "return_mean": float(np.mean(scores)),
        "return_std": float(np.std(scores)),
        "length_mean": float(np.mean([episode.length for episode in played])),
        "episodes": len(played),
    }
    if checkpoint.world.kind != "single":
        means = np.mean([episode.returns for episode in played], axis=0).tolist()
        result["return_by_agent"] = dict(zip(map(str, checkpoint.world.agents), means, strict=True))
    return result


def _lists(value: Any) -> Any:
    """A checkpoint gives tuples where the settings had lists."""
    if isinstance(value, dict):
        return {key: _lists(inner) for key, inner in value.items()}
    return [_lists(inner) for inner in value] if isinstance(value, tuple) else value


@torch.no_grad()
def _play(
    model: Model, source: EnvSource, episodes: int, seed: int, select: Select
) -> Iterator[Episode]:
    """Each environment plays a set share: the first episodes to finish are the short ones."""
    while episodes:
        count = min(episodes, MOST_ENVS)
        owed = [len(range(env, episodes, count)) for env in range(count)]
        actors = {group: Actor(policy, count) for group, policy in model.policies.items()}
        scoreboard = Scoreboard(model.world, count)
        seeds = np.random.SeedSequence((seed, episodes, 0, SEED_STREAM)).generate_state(count)
        with open_envs(source.name, source, model.world, count) as envs:
            tick, cut = envs.reset(seeds.tolist()), list[Episode]()
            while episodes and not cut:
                actions = {}
                for group, actor in actors.items():
                    choice = actor.choose(tick.groups[group], select)
                    actions[group] = actor.policy.spec.decode(choice.continuous, choice.discrete)
                stepped, tick = tick.live, envs.step(actions)
                ended = scoreboard.add(stepped, tick)
                if scoreboard.lengths.max() >= LONGEST_EPISODE:  # then all start afresh
                    log.warning("An episode did not end, and was cut at %d steps.", LONGEST_EPISODE)
                    endless = np.flatnonzero(scoreboard.lengths >= LONGEST_EPISODE).tolist()
                    cut = [scoreboard.close(env) for env in endless]
                for episode in ended + cut:
                    if owed[episode.env]:
                        owed[episode.env] -= 1
                        episodes -= 1
                        yield episode
