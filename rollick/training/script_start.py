"""Records the scripted policy that a run starts from, for its learner to clone.

The script also plays with noise, while its own actions are written down (Laskey et al. 2017). That
shows the states which exploring will reach, and how much noise the script's return can bear.
"""

import dataclasses
import logging
from contextlib import closing
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from policies.errors import UsageError
from policies.spec import EnvSpec
from rollick.algorithms.spec import Algorithm
from rollick.code import user_code
from rollick.config.schema import Settings
from rollick.demos import fitting
from rollick.demos.file import Track
from rollick.demos.recorder import Recorder
from rollick.loading.environments import EnvSource
from rollick.training.learner_inputs import LearnerInputs, ScriptStart
from rollick.training.players import find_script
from rollout.scripts import Script

if TYPE_CHECKING:
    from rollout.evaluate import Evaluator

# The noise is the first of these that loses at most this share of the script's return.
NOISES, BEARABLE = (0.3, 0.1, 0.03, 0.01), 0.1
# Each recording takes this share of `steps`, within these limits, and at most this many bytes.
SHARE, FEWEST_STEPS, MOST_STEPS, MOST_BYTES = 0.025, 16, 5000, 2**27
# With a replay, the policy follows a critic that knows nothing yet. So cloning goes on for this
# share of `steps` after the warmup.
CLONING_SHARE = 0.2

log = logging.getLogger("rollick")


class Recording(NamedTuple):
    """`scores` are by the episodes' numbers."""

    tracks: list[Track]
    scores: dict[int, float]
    steps: int


def find(settings: Settings, algorithm: Algorithm) -> Script | None:
    """None if the run starts from nothing, or from another run."""
    if not (settings.start_from and (script := find_script(settings.start_from))):
        return None
    for what, is_set, fix in (
        ("`random`", script.policy is None, "Leave `start_from` out"),
        (settings.algo, algorithm.is_offline, "Use `rollick record`, and set `data` to its file"),
        ("`bc.demos`", settings.bc.demos, "Both are cloned, so set one"),
        ("`groups`", settings.groups, "Use `rollick record`, and set `bc.demos` to its file"),
    ):
        if is_set:
            raise UsageError(f"A start from a script cannot go with {what}. {fix}.")
    return script


def recorded(
    script: Script, settings: Settings, env_spec: EnvSpec, source: EnvSource, inputs: LearnerInputs
) -> LearnerInputs:
    """`inputs` with the script's play as what to clone."""
    from rollout.evaluate import Evaluator  # imports torch

    row_bytes = sum(np.prod(p.stored_shape) * np.dtype(p.dtype).itemsize for p in env_spec.parts)
    steps = int(max(min(SHARE * settings.steps, MOST_STEPS, MOST_BYTES / row_bytes), FEWEST_STEPS))
    copies = env_spec.batched.copies if env_spec.batched else 1
    match = Evaluator(
        name=source.name,
        make_env=source,
        env_spec=env_spec,
        player=script,
        episodes=max(steps, copies),
        seed=settings.seed,
        longest=max(2 * steps // copies, FEWEST_STEPS),
    )
    recordings = [plain := _record(match, steps)]
    for noise in NOISES:
        shaken = dataclasses.replace(match, player=dataclasses.replace(script, noise=noise))
        recordings.append(noisy := _record(shaken, steps))
        both = plain.scores.keys() & noisy.scores.keys()
        loss = sum(plain.scores[number] - noisy.scores[number] for number in both)
        if both and loss <= BEARABLE * sum(abs(plain.scores[number]) for number in both):
            break

    played = sum(recording.steps for recording in recordings)
    tracks = [track for recording in recordings for track in recording.tracks]
    log.info(
        "%s has a mean return of %.4g. It was recorded for %s steps, and is cloned with noise %g.",
        script.name,
        fmean(plain.scores.values()),
        f"{played:,}",
        noise,
    )
    spent, until = inputs.spent + played, 0
    if (warmup := getattr(settings, "warmup", None)) is not None:
        until = spent + warmup + int(CLONING_SHARE * settings.steps)
    return dataclasses.replace(
        inputs,
        demos=inputs.demos | {"bc": fitting.laid_out(script.name, env_spec, tracks, env_spec)},
        stored=inputs.stored | {"start_from": user_code.find("start_from", script.name)[0]},
        spent=spent,
        script=ScriptStart(noise, until),
    )


def _record(match: "Evaluator", steps: int) -> Recording:
    """Whole episodes, until there are that many `steps`."""
    recorder, tracks, scores, played = Recorder(match.env_spec), [], {}, 0
    with closing(match.steps()) as playing:
        for step in playing:
            meant = {g: one._replace(**one.extras or {}) for g, one in step.choices.items()}
            recorder.add(step._replace(choices=meant))
            played += int(step.before.live.sum())
            for episode in step.counted:
                tracks += recorder.tracks(episode.env)
                scores[episode.number] = episode.score
            for ended in step.ended:
                recorder.forget(ended)
            if step.counted and played >= steps:
                break
    return Recording(tracks, scores, played)
