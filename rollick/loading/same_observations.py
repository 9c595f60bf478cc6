"""Refuses an opponent that would get other observations than it learned from."""

import itertools
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from policies.errors import UsageError
from policies.spec import EnvSpec
from rollick.loading import env_roles
from rollick.loading.env_settings import task_of
from rollick.loading.stored_run import open_run
from rollick.store.checkpoints import Checkpoint
from rollout.scripts import RANDOM

COMPARED_STEPS = 200


def refuse_other_observations(
    opponent: Checkpoint, given: Any, played: Mapping[str, Any], env_spec: EnvSpec, trust: bool
) -> None:
    """`played` has the `env`, `env_args` and `wrappers` of the game, which all its players share.

    The opponent's own wrappers may differ, if random play sees the same through both.
    """
    ours, wrappers = env_roles.chosen(played), opponent.settings["wrappers"]
    if task_of(ours.stored) == task_of(ours.stored | {"wrappers": wrappers}):
        return
    if wrappers:  # opened to play, they are checked for trust
        wrappers = open_run(given, evaluated=True, trust=trust).settings["wrappers"]
    theirs = env_roles.chosen({**played, "wrappers": wrappers})
    if _observed(ours.source, env_spec) != _observed(theirs.source, env_spec):
        raise UsageError(
            f"{given} learned in other `wrappers`, and would get other observations here. The "
            "players of a game share one environment, so choose an opponent with the same."
        )


def _observed(source: Any, env_spec: EnvSpec) -> list[bytes]:
    from rollout.evaluate import Evaluator  # imports torch

    match = Evaluator(
        name=source.name,
        make_env=source,
        env_spec=env_spec,
        player=RANDOM,
        episodes=COMPARED_STEPS,
        seed=0,
        longest=None,
        envs=env_spec.batched.copies if env_spec.batched else 1,
    )
    with closing(match.steps()) as steps:
        return [
            part.tobytes()
            for step in itertools.islice(steps, COMPARED_STEPS)
            for group_step in step.before.groups.values()
            for part in group_step.obs.values()
        ]
