"""Steps that go straight into the rollout: for each, one call to act and the simulator.

It serves one agent whose vectors the kernels act on. What the general loop works out at every step
is done here once for a whole stretch: who was live, the episodes, and the check of the numbers.
Tests hold the two to the same rows.
"""

import time
from typing import NamedTuple

import numpy as np

from policies.action_selection import Choice
from policies.errors import RunError
from policies.parts import BadValue, all_true
from policies.spec import Spec
from rollout.buffer import Buffer
from rollout.compiled_inference import Chooser
from rollout.envs.base import DirectEnvs, GroupStep, Stretch, TimeStep, blamed
from rollout.envs.returned import finite_rewards
from rollout.episodes import Episode, EpisodeTracker


class Played(NamedTuple):
    """If an environment raised, `crash` is the step after `time_step`, and has not been written."""

    time_step: TimeStep
    episodes: list[Episode]
    stepping_s: float
    crash: tuple[Choice, TimeStep] | None


def play_directly(
    envs: DirectEnvs, chooser: Chooser, buffer: Buffer, tracker: EpisodeTracker, before: TimeStep
) -> Played:
    """From `before`, until the buffer is full or an environment raises."""
    rows, start = buffer.rows, buffer.at
    truncated = np.zeros_like(rows.terminated)
    stretch = Stretch(rows.obs, rows.mask, rows.reward, rows.terminated, truncated, {})
    choose, step_into, clock = chooser.writer_into(rows), envs.step_into, time.perf_counter
    row, stepping_s, crashed = start, 0.0, None
    while row < buffer.unroll and (action := choose(row)):
        began = clock()
        crashed = step_into(action, stretch, row)
        stepping_s += clock() - began
        if crashed:
            break
        row += 1

    ((group, spec),) = envs.env_spec.groups.items()
    _refuse_other_than_numbers(envs.pool.name, spec, stretch, start, row)
    episodes: list[Episode] = []
    if row > start:
        done = slice(start, row)
        ended = stretch.terminated[done] | stretch.truncated[done]
        live = buffer.complete(before.live, ended)
        infos = {(at - start, env): info for (at, env), info in stretch.infos.items()}
        episodes = tracker.add_stretch(live, rows.reward[done], ended, infos)
        envs.pool.credit(ended.size)
        before = _time_step(group, buffer, ~ended[-1])
    if not crashed:
        envs.go_on_from(before)
        return Played(before, episodes, stepping_s, None)
    choice = Choice(rows.continuous[row], rows.discrete[row], rows.log_prob[row])
    return Played(before, episodes, stepping_s, (choice, crashed))


def _refuse_other_than_numbers(
    name: str, spec: Spec, stretch: Stretch, start: int, end: int
) -> None:
    """No action has followed an observation that is not finite, as the kernel refuses that."""
    try:
        for part in spec.parts:
            obs = stretch.obs[part.name][start : end + 1]
            if part.kind == "vector" and not all_true(np.isfinite(obs)):
                raise BadValue(0, f"{part.name} holds NaN or infinity")
        finite_rewards(stretch.reward[start:end].ravel())
    except BadValue as error:
        raise RunError(blamed(name, spec.agents, error)) from None


def _time_step(group: str, buffer: Buffer, live: np.ndarray) -> TimeStep:
    """At the buffer's latest observation."""
    rows, row = buffer.rows, buffer.at
    obs = {name: part[row].copy() for name, part in rows.obs.items()}
    mask = None if rows.mask is None else rows.mask[row].copy()
    reward, terminated = rows.reward[row - 1].copy(), rows.terminated[row - 1].copy()
    step = GroupStep(obs, mask, rows.first[row].copy(), live, reward, terminated)
    return TimeStep({group: step}, {}, live, terminated)
