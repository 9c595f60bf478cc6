"""Finds the scripts and runs that play a game, and the teams that its agents form."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from policies.errors import UsageError
from policies.spec import EnvSpec
from rollick.code import user_code
from rollick.config.schema import RewardedSettings, Settings
from rollick.loading import env_roles
from rollick.loading.same_observations import refuse_other_observations
from rollick.loading.same_spaces import with_others
from rollick.loading.stored_run import open_run
from rollick.store import places
from rollick.store.checkpoints import Checkpoint
from rollick.store.object_store import parse_url
from rollick.system import paths
from rollout.scripts import RANDOM, Script

if TYPE_CHECKING:
    from rollout.opponents import Opposition, Side
    from rollout.seats import Teams

Player = str | os.PathLike[str] | Callable[..., Any]


def find_script(given: Player) -> Script | None:
    """None for a run. A folder or a file of the same name wins over a script."""
    if callable(given):
        return Script(getattr(given, "__name__", type(given).__name__), given)
    if not isinstance(given, str) or parse_url(given) or paths.existing(given).exists():
        return None
    if given == RANDOM.name:
        return RANDOM
    place, _, name = given.rpartition(":")
    is_module = all(word.isidentifier() for word in place.split("."))
    if name.isidentifier() and (place.endswith(".py") or is_module):
        return Script(given, user_code.loaded(user_code.find("policy", given)[1]))
    return None


def open_opponent(given: Any, trust: bool = False) -> Script | Checkpoint:
    return find_script(given) or open_run(given, trust=trust)


def refuse_other_game(opponent: Script | Checkpoint, name: object, env_spec: EnvSpec) -> None:
    if not isinstance(opponent, Checkpoint):
        return
    if with_others(opponent.env_spec, env_spec)[0].as_played() != env_spec.as_played():
        raise UsageError(f"{name} learned with other agents or spaces. Choose another.")


def side_of(player: Script | Checkpoint) -> "Side":
    from rollick.agent import restore_model  # imports torch
    from rollout.opponents import Trained

    if isinstance(player, Script):
        return player
    return Trained(restore_model(player).policies, player.greedy)


def teams_of(env_spec: EnvSpec, named: Sequence[Sequence[Any]] | None) -> "Teams":
    """By default agents named like `red_0` and `blue_0` form teams, and others each play alone."""
    if env_spec.is_scene:
        if named or len(env_spec.sides) < 2:
            raise UsageError(
                "In a Unity scene, opponents and `self_play` take the sides from the agents' Team "
                "Ids. Give them two or more, and leave `teams` out."
            )
        return tuple((side,) for side in env_spec.sides)
    if env_spec.pooled:
        raise UsageError(
            "Opponents and `self_play` need to know each agent's side, and these agents come and "
            "go under any names. List them in `possible_agents`, and train with those settings."
        )
    agents = list(map(str, env_spec.agents))
    if named:
        if sorted(str(agent) for team in named for agent in team) != sorted(agents):
            raise UsageError(f"`teams` must name each of the agents once. They are: {agents}.")
        teams = [[agents.index(str(agent)) for agent in team] for team in named if team]
    else:
        by_stem: dict[str, list[int]] = {}
        for place, agent in enumerate(agents):
            by_stem.setdefault(re.sub(r"_\d+$", "", agent), []).append(place)
        teams = list(by_stem.values()) if len(by_stem) > 1 else [[n] for n in range(len(agents))]
    if len(teams) < 2:
        raise UsageError(
            "Opponents and `self_play` need a game of two sides or more, and this has one."
        )
    return tuple(map(tuple, teams))


@dataclass(frozen=True)
class Players:
    """A run's opponents, as they are sent to workers. `stored` is how its settings name them."""

    teams: "Teams"
    self_play: bool
    fixed: list[Script | Checkpoint]
    evaluated: list[Script | Checkpoint]
    stored: Mapping[str, Any]
    side_steps: int | None

    def opposition(self) -> "Opposition":
        from rollout.opponents import Opposition

        fixed = list(map(side_of, self.fixed))
        evaluated = list(map(side_of, self.evaluated)) or fixed or [RANDOM]
        return Opposition(self.teams, self.self_play, fixed, evaluated, self.side_steps)


def find_players(
    settings: Settings, env_spec: EnvSpec, trust: bool = False, env: Any = None
) -> Players | None:
    """None unless the run plays against opponents. `env` is the environment as it was given."""
    if not (isinstance(settings, RewardedSettings) and settings.is_game):
        return None
    values = settings.to_dict() | {"env": settings.env if env is None else env}
    trained, evaluated = env_roles.trained(values, 0), env_roles.evaluated(values)
    given = {"opponents": settings.opponents, "eval.opponents": settings.eval.opponents}
    found = [
        [_opened(key, one, env_spec, played, trust) for one in many]
        for (key, many), played in zip(given.items(), (trained, evaluated), strict=True)
    ]
    stored = {key: list(map(_reference, many)) for key, many in given.items()}
    teams = teams_of(env_spec, settings.teams)
    side_steps = settings.self_play_side_steps if settings.self_play and env_spec.sides else None
    return Players(teams, settings.self_play, found[0], found[1], stored, side_steps)


def _opened(
    key: str, given: Any, env_spec: EnvSpec, played: Mapping[str, Any], trust: bool
) -> Script | Checkpoint:
    if not (callable(given) or isinstance(given, str | os.PathLike)):
        why = "The run could not store one" if given is None else f"{given!r} is none"
        raise UsageError(f"`{key}` takes runs, scripts and `random`. {why}, so give them again.")
    refuse_other_game(opponent := open_opponent(given, trust), given, env_spec)
    if isinstance(opponent, Script):
        return opponent
    if played["env"] is not None:
        refuse_other_observations(opponent, given, played, env_spec, trust)
    return dataclasses.replace(opponent, learner={"model": opponent.learner["model"]})


def _reference(given: Any) -> str | None:
    if (script := find_script(given)) is None:
        return places.persistent_path(given)
    return user_code.find("opponents", given)[0] if script.policy else script.name
