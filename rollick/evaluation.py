"""Evaluates a run's policy by playing whole episodes."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from policies import action_selection
from policies.errors import UsageError
from rollick.agent import restore_model
from rollick.config.env_settings import choose_env
from rollick.config.validation import given_settings
from rollick.loading.environments import Env
from rollick.loading.same_spaces import same_spaces
from rollick.store.stored_run import open_run, required_env
from rollick.training import console
from rollick.training.summary import summarize
from rollout.evaluate import Evaluator, random_play
from rollout.inference import Select

PathLike = str | os.PathLike[str]


def evaluate(
    run: PathLike,
    episodes: int = 10,
    *,
    seed: int = 0,
    sample: bool = False,
    best: bool = False,
    env: Env | None = None,
    opponent: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Plays `episodes` with a run's latest or `best` policy, greedily unless `sample` is true.

    Returns `return_mean`, `return_std`, `length_mean` and `episodes`, and the mean of each number
    in the last `info` as `info_NAME`. With several agents a return is the mean over them, and
    `return_by_agent` is given too. In a game of two, an `opponent` ("random", or another run) takes
    each seat in turn; the return is then ours alone, with the shares `wins`, `draws` and `losses`.

    `env` and `settings`, such as `{"env_args.level": 9}`, override the run's own for this call.
    """
    match = open_match(run, episodes, seed, sample, best, env, opponent, settings=settings)
    return summarize(match.env_spec, match.play())


def open_match(
    run: PathLike,
    episodes: int,
    seed: int,
    sample: bool,
    best: bool,
    env: Env | None,
    opponent: PathLike | None = None,
    render: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Evaluator:
    if episodes < 1 or seed < 0:
        raise UsageError("`episodes` must be at least 1, and `seed` at least 0.")
    console.speak_up()
    checkpoint = open_run(run, best, env, given_settings(settings))
    values, env_spec = checkpoint.settings, checkpoint.env_spec
    chosen = choose_env(required_env(values["env"]), values["env_args"], values["wrappers"])
    source = chosen.source
    same_spaces(env_spec, source, values)
    noise = action_selection.Noise(seed)
    select: Select = (
        partial(action_selection.sample, noise=noise) if sample else action_selection.greedy
    )
    policies, other_side = restore_model(checkpoint).policies, None
    if opponent is not None and len(env_spec.agents) != 2:
        raise UsageError(f"An opponent needs a game of two, and this has {len(env_spec.agents)}.")
    if opponent == "random":
        other_side = policies, random_play(seed + 1)
    elif opponent is not None:
        if (other := open_run(opponent)).env_spec != env_spec:
            raise UsageError(f"{opponent} learned with other agents or spaces. Choose another.")
        other_side = restore_model(other).policies, select
    chosen.announce()
    described = source.name, source.rendering() if render else source, env_spec, policies, select
    longest, envs = values["eval"]["longest"], values["envs_per_worker"]
    return Evaluator(*described, episodes, seed, longest, other_side, envs=envs)
