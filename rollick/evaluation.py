"""Evaluates a run's policy, or a scripted one, by playing whole episodes."""

import dataclasses
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from policies import action_selection
from policies.errors import UsageError
from policies.roles import Roles
from rollick.config import env_roles
from rollick.config.env_settings import ChosenEnv
from rollick.config.validation import given_settings
from rollick.demos.table_spaces import as_table
from rollick.loading.environments import Env
from rollick.loading.players import (
    Player,
    find_script,
    open_opponent,
    refuse_other_game,
    side_of,
    teams_of,
)
from rollick.loading.probing import read_env
from rollick.loading.same_spaces import same_spaces
from rollick.store.checkpoints import WITHOUT_ENV, Checkpoint
from rollick.store.stored_run import open_run, open_without_run, required_env
from rollick.training import console
from rollick.training.summary import summarize
from rollout.envs.pool import Slot
from rollout.evaluate import Evaluator, random_play
from rollout.inference import Select
from rollout.scripts import RANDOM, Script

PathLike = str | os.PathLike[str]
Values = Mapping[str, Any]


def evaluate(
    run: Player,
    episodes: int = 10,
    *,
    seed: int = 0,
    sample: bool = False,
    best: bool = False,
    env: Env | None = None,
    opponent: Player | None = None,
    settings: Values | None = None,
    data: PathLike | None = None,
) -> dict[str, Any]:
    """Plays `episodes` with a run's latest or `best` policy, greedily unless `sample` is true.

    In place of a run it takes "random", or a scripted `policy(obs, mask)` as a callable or as
    `path/to/file.py:name`. These need `env`.

    Returns `return_mean` with its 95% interval from `low` to `high`, `return_std`, `length_mean`
    and `episodes`, each episode's `returns` and `lengths`, and the mean of each number in the last
    `info` as `info_NAME`. With several agents a return is the mean over them, and
    `return_by_agent` is given too. In a game, we play each side in turn, and an `opponent` (a run
    or a script) plays the others; the return is then ours alone, with the shares `wins`, `draws`
    and `losses`.

    A run plays its evaluation's environment. `env` and `settings`, such as
    `{"env_args.level": 9}`, override that for this call.

    With `data`, or for a run that has no environment, nothing is played: the return is estimated
    from logged episodes, and the result has the keys that docs/offline.md lists.
    """
    settings = given_settings(settings, data=data)
    data = settings.pop("data", None)
    console.speak_up()
    player = open_player(run, best, env, settings)
    if isinstance(player, Checkpoint) and player.fingerprint == WITHOUT_ENV and not data:
        trained = player.trained_with
        data = None if player.settings["env"] else trained["data"] or trained["bc"]["demos"]
    if not data:
        match = _match_for(player, episodes, seed, sample, env, opponent, False, settings)
        return summarize(match.env_spec, match.play())
    if not isinstance(player, Checkpoint) or env or sample or opponent:
        raise UsageError(
            "An estimate from `data` is of a run's greedy policy. It takes no script, `env`, "
            "`sample` or `opponent`."
        )
    from rollick.estimation import estimate

    return estimate(player, os.fspath(data), seed)


def open_match(
    run: Player,
    episodes: int,
    seed: int,
    sample: bool,
    best: bool,
    env: Env | None,
    opponent: Player | None = None,
    render: bool = False,
    settings: Values | None = None,
) -> Evaluator:
    console.speak_up()
    player = open_player(run, best, env, settings)
    return _match_for(player, episodes, seed, sample, env, opponent, render, settings)


def _match_for(
    player: Checkpoint | Script,
    episodes: int,
    seed: int,
    sample: bool,
    env: Env | None,
    opponent: Player | None,
    render: bool,
    settings: Values | None,
) -> Evaluator:
    values = player.settings if isinstance(player, Checkpoint) else script_settings(env, settings)
    required_env(values["env"])
    chosen = env_roles.chosen(values)
    match = match_of(player, chosen, values, episodes, seed, sample, opponent, render)
    chosen.announce()
    return match


def open_player(
    run: Player, best: bool, env: Env | None, settings: Values | None
) -> Checkpoint | Script:
    return find_script(run) or open_run(_place(run), best, env, given_settings(settings), True)


def _place(run: Player) -> PathLike:
    assert not callable(run)
    return run


def script_settings(env: Env | None, settings: Values | None) -> dict[str, Any]:
    values = open_without_run(env, given_settings(settings))
    if values["env"] is None:
        raise UsageError("A scripted policy needs an environment. Give --env, or env= in Python.")
    return values


def match_of(
    player: Checkpoint | Script,
    chosen: ChosenEnv,
    values: Values,
    episodes: int,
    seed: int,
    sample: bool,
    opponent: Player | None = None,
    render: bool = False,
) -> Evaluator:
    """`values` are the settings that say how `chosen` is played."""
    if episodes < 1 or seed < 0:
        raise UsageError("`episodes` must be at least 1, and `seed` at least 0.")
    source = chosen.source.rendering() if render else chosen.source
    envs = values["eval"]["envs"] or values["envs_per_worker"]
    noise = action_selection.Noise(seed)
    select: Select = (
        partial(action_selection.sample, noise=noise) if sample else action_selection.greedy
    )
    other = None if opponent is None else open_opponent(opponent)
    # The run against which a script plays says how the environment is read.
    if trained := next((one for one in (player, other) if isinstance(one, Checkpoint)), None):
        model = trained.settings["model"]
        played = {**values, "model": model, "envs_per_worker": min(envs, episodes)}
        if trained.env_spec.table:
            source = as_table(source, trained.env_spec.spec_of(None))
        env_spec = same_spaces(trained.env_spec, source, played, plays_here=True, any_items=True)
        env_spec = trained.env_spec if trained.env_spec.table else env_spec
    else:
        env_spec = read_env(source, Roles(), values, Slot(min(envs, episodes)), plays_here=True)
    if isinstance(player, Checkpoint):
        player = dataclasses.replace(player, env_spec=env_spec)
    policies = side_of(player)
    if env_spec.batched:
        envs = env_spec.batched.copies
    elif any(isinstance(one, Script) and one.policy for one in (player, other)):
        envs = 1  # a function may keep a state of its own
    described = source.name, source, env_spec, policies, select
    match = Evaluator(*described, episodes, seed, values["eval"]["longest"], envs=envs)
    if other is None:
        return match
    teams = teams_of(env_spec, trained.settings.get("teams") if trained else None)
    refuse_other_game(other, opponent, env_spec)
    if other == RANDOM and not isinstance(policies, Script):
        return dataclasses.replace(match, opponent=(policies, random_play(seed + 1)), teams=teams)
    return dataclasses.replace(match, opponent=(side_of(other), select), teams=teams)
