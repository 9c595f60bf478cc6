"""Judges a run's policy by playing whole episodes."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from policies import selectors
from policies.errors import UsageError
from policies.spec import World
from rollick import checkpoints, console
from rollick.agent import restore_model
from rollick.environments import Env, find_env
from rollick.plan import refuse_other_spaces, stored_env
from rollout.actor import Select
from rollout.episodes import Episode
from rollout.play import Match


def evaluate(
    run: str | os.PathLike[str],
    episodes: int = 10,
    *,
    seed: int = 0,
    sample: bool = False,
    best: bool = False,
    env: Env | None = None,
) -> dict[str, Any]:
    """Plays `episodes` with a run's latest or `best` policy, greedily unless `sample` is true.

    Returns `return_mean`, `return_std`, `length_mean` and `episodes`. With several agents a
    return is the mean over them, and `return_by_agent` is given too.
    """
    match = open_match(run, episodes, seed, sample, best, env)
    return summarize(match.world, match.play())


def open_match(
    run: str | os.PathLike[str], episodes: int, seed: int, sample: bool, best: bool, env: Env | None
) -> Match:
    if episodes < 1 or seed < 0:
        raise UsageError("`episodes` must be at least 1, and `seed` at least 0.")
    console.speak_up()
    checkpoint = checkpoints.choose(run, best)
    source = find_env(stored_env(checkpoint.settings, env), checkpoint.settings["env_args"])
    refuse_other_spaces(checkpoint.world, source, checkpoint.settings)
    noise = selectors.Noise(seed)
    select: Select = partial(selectors.sample, noise=noise) if sample else selectors.greedy
    policies = restore_model(checkpoint).policies
    return Match(source.name, source, checkpoint.world, policies, select, episodes, seed)


def summarize(world: World, played: Sequence[Episode]) -> dict[str, Any]:
    scores = [episode.score for episode in played]
    result: dict[str, Any] = {
        "return_mean": float(np.mean(scores)),
        "return_std": float(np.std(scores)),
        "length_mean": float(np.mean([episode.length for episode in played])),
        "episodes": len(played),
    }
    if world.kind != "single":
        means = np.mean([episode.returns for episode in played], axis=0).tolist()
        result["return_by_agent"] = dict(zip(map(str, world.agents), means, strict=True))
    return result
