"""Writes a run's own play as demonstrations."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollick.demos import file
from rollick.demos.recorder import Recorder
from rollick.evaluation import open_match, summarize_match
from rollick.loading.environments import Env
from rollick.store import places
from rollick.training.players import Player
from rollout.evaluate import Evaluator

log = logging.getLogger("rollick")


def record(
    run: Player,
    episodes: int,
    out: str | os.PathLike[str],
    *,
    seed: int = 0,
    greedy: bool | None = None,
    sample: bool | None = None,
    best: bool = False,
    env: Env | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Plays as `evaluate` does, and returns its figures. Each episode goes to `out` as it ends."""
    with places.new_file(out) as path:
        match = open_match(
            run,
            episodes,
            seed=seed,
            greedy=greedy,
            sample=sample,
            best=best,
            env=env,
            settings=settings,
            trust=trust,
        )
        return _record(match, path)


def _record(match: Evaluator, path: Path) -> dict[str, Any]:
    recorder, appender, played = Recorder(match.env_spec), file.Appender(path, match.env_spec), []
    try:
        for step in match.steps():
            recorder.add(step)
            for episode in step.counted:
                appender.append(recorder.tracks(episode.env))
                played.append(episode)
            for ended in step.ended:
                recorder.forget(ended)
    except BaseException:
        if played:
            log.warning("The %d episodes that were finished are in %s.", len(played), path)
        raise
    finally:
        appender.finish()
    return summarize_match(match, played)
