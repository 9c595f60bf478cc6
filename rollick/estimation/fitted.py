"""Fitted Q evaluation, for logs without propensities.

All returns are discounted, and those of cut episodes go on beyond the cut.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from learner.coverage import Coverage
from learner.fitted_q import Steps, fit
from policies.backends.compiled import obstacle
from rollick.demos import fitting
from rollick.estimation.choices import Choices
from rollick.estimation.logs import Logs

FITS = 3
# Continuous actions agree if they are this close, in halves of the logged ones' span.
NEAR = 0.25
# An action's value is guessed if fewer similar steps show it.
ENOUGH_STEPS = 30
# Above this share of guessed steps, or above this error beside the returns' size, trust is low.
OFTEN, LARGE_ERROR = 0.1, 0.25


class Fitted(NamedTuple):
    """`logged_returns` has each episode's own return, in the same terms as `mean`."""

    mean: float
    margin: float
    logged_returns: Tensor
    doubts: list[str]


def estimate(logs: Logs, choices: Choices, gamma: float, has_memory: bool) -> Fitted:
    fitting.refuse_valueless(logs.name, logs.arrays)
    demos, starts, episode = logs.rows, logs.starts, logs.episode
    rows = demos.followed.nonzero()[:, 0]
    discount = torch.where(demos.terminated, 0, gamma)
    logged = choices.with_action(logs, demos.continuous, demos.discrete)
    chosen = choices.with_action(logs, choices.continuous, choices.discrete)
    steps = Steps(logged, chosen, demos.reward, discount, rows)
    longest = len(logs.by_step)
    horizon = 1 / (1 - gamma) if gamma < 1 else longest
    if demos.terminated.sum() == len(starts):
        horizon = min(horizon, 2 * longest)
    scale = float(demos.reward.double().square().mean().sqrt()) * horizon / 10 or 1.0
    how = horizon, scale, obstacle() is None

    fits = []
    for _ in range(FITS):  # each on another draw of the episodes
        counts = torch.bincount(torch.randint(len(starts), starts.shape), minlength=len(starts))
        drawn = rows.repeat_interleave(counts[episode[rows]])
        q = fit(steps._replace(rows=drawn if len(drawn) else rows), *how)
        fits.append(q(chosen[starts]).mean().item())

    # The same method on the logged actions, whose returns are known, shows how far it errs.
    last, action = logs.finals, slice(choices.features.shape[1], None)
    repeated = logged.clone()
    repeated[last, action] = logged[last - 1, action]
    values = fit(steps._replace(chosen=repeated), *how)(repeated)
    goes_on = demos.first | (demos.followed & ~demos.terminated).roll(1)
    paid = torch.where(demos.followed, demos.reward, torch.where(goes_on, values, 0))
    returns = logs.by_episode(gamma ** logs.step.double() * paid)
    bias = abs(values[starts].mean().item() - returns.mean().item())

    mean, margin = float(np.mean(fits)), bias + 2 * float(np.std(fits, ddof=1))
    relative = margin / max(returns.abs().mean().item(), 1e-30)
    doubts = _doubts(_guessed_share(logs, choices, has_memory), relative, len(starts))
    return Fitted(mean, margin, returns, doubts)


def agrees(logs: Logs, choices: Choices) -> Tensor:
    """The rows in which the chosen action is the logged one."""
    _, half = logs.amounts
    near = ((choices.continuous - logs.rows.continuous).abs() <= NEAR * half).all(1)
    return near & (choices.discrete == logs.rows.discrete).all(1)


def _guessed_share(logs: Logs, choices: Choices, has_memory: bool) -> float:
    coverage = Coverage(logs.arrays, logs.spec, horizon=1, has_memory=has_memory)
    covered = coverage.forward(torch.from_numpy(coverage.part))
    count = coverage.share_of(covered, choices.continuous, choices.discrete) * covered.similar
    centre, half = logs.amounts
    count *= ((choices.continuous - centre).abs() <= (1 + NEAR) * half).all(1)
    return (~agrees(logs, choices) & (count < ENOUGH_STEPS))[logs.rows.live].float().mean().item()


def _doubts(guessed: float, relative_error: float, episodes: int) -> list[str]:
    doubts = []
    if guessed > OFTEN:
        doubts.append(
            f"In {guessed:.0%} of the steps, the logs have too few examples of what the policy "
            "does, so its values are guessed."
        )
    if relative_error > LARGE_ERROR:
        doubts.append("The fits disagree with each other, or with the logged returns.")
    if episodes < 30:
        doubts.append("There are fewer than 30 episodes.")
    return doubts
