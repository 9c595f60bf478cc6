"""Evaluates a run's policy, or a scripted one, by playing whole episodes."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

from policies.errors import UsageError
from policies.roles import Roles
from policies.spec import EnvSpec
from rollick.config.validation import given_settings
from rollick.demos.table_spaces import as_table
from rollick.loading import env_roles
from rollick.loading.environments import Env, EnvSource
from rollick.loading.probing import read_env
from rollick.loading.same_observations import refuse_other_observations
from rollick.loading.same_spaces import same_spaces
from rollick.loading.stored_run import open_run, open_without_run, required_env
from rollick.output import console
from rollick.store.checkpoints import WITHOUT_ENV, Checkpoint
from rollick.training.evaluating import default_copies
from rollick.training.players import (
    Player,
    find_script,
    open_opponent,
    refuse_other_game,
    side_of,
    teams_of,
)
from rollick.training.summary import summarize
from rollout.envs.entries import entry_parts
from rollout.envs.pool import Slot
from rollout.episodes import Episode
from rollout.evaluate import Evaluator
from rollout.scripts import Script

PathLike = str | os.PathLike[str]
Values = Mapping[str, Any]

log = logging.getLogger("rollick")


def evaluate(
    run: Player,
    episodes: int = 10,
    *,
    seed: int = 0,
    greedy: bool | None = None,
    sample: bool | None = None,
    best: bool = False,
    env: Env | None = None,
    opponent: Player | None = None,
    settings: Values | None = None,
    data: PathLike | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Plays `episodes` with a run's latest or `best` policy.

    The checkpoint says whether it plays greedily or by sampling, unless `greedy` or its opposite,
    `sample`, is given. In place of a run it takes "random", or a scripted `policy(obs, mask)` as a
    callable or as `path/to/file.py:name`. These need `env`.

    Returns `return_mean` with its 95% interval from `low` to `high`, `return_std`, `length_mean`
    and `episodes`, each episode's `returns` and `lengths`, and the mean of each number in the last
    `info` as `info_NAME`. With several agents a return is the mean over them, and
    `return_by_agent` is given too. In a game, we play each side in turn, and an `opponent` (a run
    or a script) plays the others; the return is then ours alone, with the shares `wins`, `draws`
    and `losses`. In a Unity scene, `total_return_mean` also has the group rewards, and its
    interval is from `total_low` to `total_high`.

    Under `constraints`, which it gives as `limits`, each has its mean episode sum as `NAME_mean`,
    from `NAME_low` to `NAME_high`. `limit_excess` is 0 if all are kept.

    A run plays its evaluation's environment. `env` and `settings`, such as
    `{"env_args.level": 9}`, override that for this call.

    With `data`, or for a run that has no environment, nothing is played: the return is estimated
    from logged episodes, and the result has the keys that docs/estimates.md lists. A script
    then needs no `env`, and "logged" is the policy that made the logs.
    """
    settings = given_settings(settings, data=data)
    data = settings.pop("data", None)
    how = Playing(
        seed=seed,
        greedy=greedy,
        sample=sample,
        best=best,
        env=env,
        opponent=opponent,
        settings=settings,
        trust=trust,
    )
    player = how.open_for_logs(run) if data else how.open(run)
    if isinstance(player, Checkpoint) and player.fingerprint == WITHOUT_ENV and not data:
        trained = player.trained_with
        data = None if player.settings["env"] else trained["data"] or trained["bc"]["demos"]
    if player and not data:
        match = match_for(player, episodes, how)
        return summarize_match(match, match.play())
    how.refuse_playing()
    assert data
    from rollick.estimation.estimates import estimate

    return estimate(player, os.fspath(data), seed)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Playing:
    """What every command that plays can be told. `evaluate` says what each means."""

    seed: int = 0
    greedy: bool | None = None
    sample: bool | None = None
    best: bool = False
    env: Env | None = None
    opponent: Player | None = None
    settings: Values | None = None
    trust: bool = False

    def open(self, run: Player) -> Checkpoint | Script:
        console.speak_up()
        settings = given_settings(self.settings)
        return self._in_mode(
            find_script(run)
            or open_run(_place(run), self.best, self.env, settings, True, trust=self.trust)
        )

    def open_for_logs(self, run: Player) -> Checkpoint | Script | None:
        """None for "logged", the policy that made the logs, unless a run has that name."""
        self.refuse_playing()
        return None if run == "logged" and not os.path.exists("logged") else self.open(run)

    def refuse_playing(self) -> None:
        if self.env or self.opponent:
            raise UsageError(
                "An estimate from `data` plays nothing, so takes no `env` or `opponent`."
            )

    def open_opponent(self) -> Checkpoint | Script | None:
        if self.opponent is None:
            return None
        return self._in_mode(open_opponent(self.opponent, self.trust))

    def _in_mode(self, player: Checkpoint | Script) -> Checkpoint | Script:
        if self.greedy is not None and self.greedy == self.sample:
            raise UsageError("`greedy` and `sample` are opposites. Give only one of them.")
        greedy = self.greedy if self.sample is None else not self.sample
        if greedy is None or isinstance(player, Script):
            return player
        return dataclasses.replace(player, greedy=greedy)


def open_match(run: Player, episodes: int, render: bool = False, **playing: Any) -> Evaluator:
    how = Playing(**playing)
    return match_for(how.open(run), episodes, how, render)


def match_for(
    player: Checkpoint | Script, episodes: int, how: Playing, render: bool = False
) -> Evaluator:
    values = player.settings if isinstance(player, Checkpoint) else script_settings(how)
    required_env(values["env"])
    chosen = env_roles.chosen(values)
    source = chosen.source.rendering() if render else chosen.source
    match = match_of(player, source, values, episodes, how)
    chosen.announce()
    if isinstance(player, Checkpoint) and not player.greedy:
        log.info("The policy is played by sampling.")
    return match


def summarize_match(match: Evaluator, played: list[Episode]) -> dict[str, Any]:
    if match.longest and any(episode.length >= match.longest for episode in played):
        log.info("An episode was cut at `eval.longest`, %s steps.", f"{match.longest:,}")
    return summarize(match.env_spec, played, match.limits)


def _place(run: Player) -> PathLike:
    assert not callable(run)
    return run


def script_settings(how: Playing) -> dict[str, Any]:
    values = open_without_run(how.env, given_settings(how.settings))
    if values["env"] is None:
        raise UsageError("A scripted policy needs an environment. Give --env, or env= in Python.")
    return values


def _sized_for(player: Checkpoint, env_spec: EnvSpec) -> Checkpoint:
    """With networks for these sets. They still tell apart the agents that they learned with."""
    trained = player.env_spec
    if trained.agents != env_spec.agents and (new := set(env_spec.agents) - set(trained.agents)):
        log.info("%d agents are new to this policy. Each plays as one of its kind.", len(new))
    return dataclasses.replace(player, env_spec=trained.with_sets_of(env_spec))


def match_of(
    player: Checkpoint | Script, source: EnvSource, values: Values, episodes: int, how: Playing
) -> Evaluator:
    """`values` are the settings that say how `source` is played."""
    if episodes < 1 or how.seed < 0:
        raise UsageError("`episodes` must be at least 1, and `seed` at least 0.")
    copies = min(values["eval"]["envs"] or values["envs_per_worker"], episodes)
    other = how.open_opponent()
    # The run against which a script plays says how the environment is read.
    if trained := next((one for one in (player, other) if isinstance(one, Checkpoint)), None):
        played = {**values, "model": trained.settings["model"], "envs_per_worker": copies}
        if trained.env_spec.table:
            source = as_table(source, trained.env_spec.spec_of(None))
        env_spec = same_spaces(trained.env_spec, source, played, plays_here=True, any_size=True)
        env_spec = trained.env_spec if trained.env_spec.table else env_spec
    else:
        roles = Roles(max_items=values["model"]["max_items"])
        env_spec = read_env(source, roles, values, Slot(copies), plays_here=True)
    if isinstance(player, Checkpoint):
        player = _sized_for(player, env_spec)
    envs = values["eval"]["envs"] or default_copies(source, values["envs_per_worker"]) or 1
    limits = values.get("constraints", {})
    match = Evaluator(
        name=source.name,
        make_env=source,
        env_spec=env_spec,
        player=side_of(player),
        episodes=episodes,
        seed=how.seed,
        longest=values["eval"]["longest"],
        envs=env_spec.batched.copies if env_spec.batched else envs,
        summed=entry_parts(dict.fromkeys(limits, ())),
        limits=limits,
    )
    if other is None:
        return match
    teams = teams_of(env_spec, trained.settings.get("teams") if trained else None)
    refuse_other_game(other, how.opponent, env_spec)
    if isinstance(other, Checkpoint):
        refuse_other_observations(other, how.opponent, values, env_spec, how.trust)
    return dataclasses.replace(match, opponent=side_of(other), teams=teams)
