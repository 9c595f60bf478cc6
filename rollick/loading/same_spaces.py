"""Checks that an environment is like the one that a run learned in."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from policies.errors import UsageError
from policies.spec import EnvSpec
from rollick.loading.environments import EnvSource, timeout_here
from rollout.envs.probe import probe


def same_spaces(trained: EnvSpec, source: EnvSource, values: Mapping[str, Any]) -> EnvSpec:
    """The EnvSpec of `source`. It is refused if its spaces are not those `trained` in.

    Images and tables are read as the run read them.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they were given when the run began
        share, timeout_s = values["model"]["share"], timeout_here(values)
        found = probe(source.name, source, trained.parts, share, timeout_s)
    if found != trained:
        was, now = _first_difference(trained, found)
        raise UsageError(
            f"{source.name} is not like the environment that this run learned in. "
            f"The run has {was}, and this has {now}."
        )
    return found


def _first_difference(was: Any, now: Any) -> tuple[Any, Any]:
    if isinstance(was, EnvSpec) or hasattr(was, "controls"):
        was, now = ([getattr(x, f.name) for f in dataclasses.fields(x)] for x in (was, now))
    elif isinstance(was, dict) and was.keys() == now.keys():
        was, now = list(was.values()), list(now.values())
    if isinstance(was, list):
        return _first_difference(
            *next(pair for pair in zip(was, now, strict=True) if pair[0] != pair[1])
        )
    return was, now
