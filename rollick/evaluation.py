"""Evaluates a run's policy, or a scripted one, by playing whole episodes."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from policies import action_selection
from policies.errors import UsageError
from policies.spec import EnvSpec
from rollick.agent import restore_model
from rollick.config import env_roles
from rollick.config.env_settings import ChosenEnv
from rollick.config.validation import given_settings
from rollick.loading import user_code
from rollick.loading.environments import Env, timeout_here
from rollick.loading.same_spaces import same_spaces
from rollick.store import paths
from rollick.store.checkpoints import Checkpoint
from rollick.store.object_store import parse_url
from rollick.store.stored_run import open_run, open_without_run, required_env
from rollick.training import console
from rollick.training.summary import summarize
from rollout.envs.probe import probe
from rollout.evaluate import Evaluator, random_play
from rollout.inference import Select
from rollout.scripts import Script

PathLike = str | os.PathLike[str]
Player = PathLike | Callable[..., Any]
Values = Mapping[str, Any]

RANDOM = "random"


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
) -> dict[str, Any]:
    """Plays `episodes` with a run's latest or `best` policy, greedily unless `sample` is true.

    In place of a run it takes "random", or a scripted `policy(obs, mask)` as a callable or as
    `path/to/file.py:name`. These need `env`.

    Returns `return_mean` with its 95% interval from `low` to `high`, `return_std`, `length_mean`
    and `episodes`, each episode's `returns` and `lengths`, and the mean of each number in the last
    `info` as `info_NAME`. With several agents a return is the mean over them, and
    `return_by_agent` is given too. In a game of two, an `opponent` (a run or a script) takes each
    seat in turn; the return is then ours alone, with the shares `wins`, `draws` and `losses`.

    A run plays its evaluation's environment. `env` and `settings`, such as
    `{"env_args.level": 9}`, override that for this call.
    """
    match = open_match(run, episodes, seed, sample, best, env, opponent, settings=settings)
    return summarize(match.env_spec, match.play())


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


def find_script(given: Player) -> Script | None:
    """None for a run. A folder or a file of the same name wins over a script."""
    if callable(given):
        return Script(getattr(given, "__name__", type(given).__name__), given)
    if not isinstance(given, str) or parse_url(given) or paths.existing(given).exists():
        return None
    if given == RANDOM:
        return Script(RANDOM)
    place, _, name = given.rpartition(":")
    is_module = all(word.isidentifier() for word in place.split("."))
    if name.isidentifier() and (place.endswith(".py") or is_module):
        return Script(given, user_code.loaded(user_code.find("policy", given)[1]))
    return None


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
    source, envs = chosen.source, values["eval"]["envs"] or values["envs_per_worker"]
    noise = action_selection.Noise(seed)
    select: Select = (
        partial(action_selection.sample, noise=noise) if sample else action_selection.greedy
    )
    # The run against which a script plays says how the environment is read.
    other = None if opponent is None else find_script(opponent) or open_run(_place(opponent))
    if trained := next((one for one in (player, other) if isinstance(one, Checkpoint)), None):
        same_spaces(trained.env_spec, source, {**values, "model": trained.settings["model"]})
        env_spec = trained.env_spec
    else:
        env_spec = probe(source.name, source, timeout_s=timeout_here(values))
    policies = player if isinstance(player, Script) else restore_model(player).policies
    other_side = _other_side(other, opponent, env_spec, select)
    if other == Script(RANDOM) and not isinstance(policies, Script):
        other_side = policies, random_play(seed + 1)
    if any(isinstance(one, Script) and one.policy for one in (player, other)):
        envs = 1  # a function may keep a state of its own
    described = source.name, source.rendering() if render else source, env_spec, policies, select
    return Evaluator(*described, episodes, seed, values["eval"]["longest"], other_side, envs=envs)


def _other_side(
    other: Checkpoint | Script | None, name: object, env_spec: EnvSpec, select: Select
) -> Any:
    if other is None:
        return None
    if len(env_spec.agents) != 2:
        raise UsageError(f"An opponent needs a game of two, and this has {len(env_spec.agents)}.")
    if isinstance(other, Script):
        return other, select
    if other.env_spec != env_spec:
        raise UsageError(f"{name} learned with other agents or spaces. Choose another.")
    return restore_model(other).policies, select
