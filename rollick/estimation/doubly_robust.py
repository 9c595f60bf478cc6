"""The doubly robust estimate (Dudík et al. 2011; Jiang and Li 2016), from logs with propensities.

Each episode gives one term: the fitted value of its start, plus each step's error of the fit times
the step's importance weight. The terms' mean is right however poor the fit is, so their spread
gives a confidence interval. Returns are undiscounted, and end where the log of an episode does.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from learner.fitted_q import Steps, fit
from policies.backends.compiled import obstacle
from rollick.estimation.choices import Choices
from rollick.estimation.logs import Logs
from rollick.training.intervals import Margins, margins_of_gaps, margins_of_weighted

FOLDS = 2
# Under the first effective sample size there is no estimate, and under the second it is doubted.
FEWEST, ENOUGH = 5, 30
# The ratios' mean should be 1. It is off if it is this many standard errors away, and doubted if
# that is also more than rounded propensities explain.
OFF, ROUNDING = 3.5, 0.02
# Of the episodes, this share may be cut early without a doubt.
MOST_CUT_EARLY = 0.02


class Weights(NamedTuple):
    """The `ratios` of the policy's probability to the logged one, for each step that was taken.

    `by_row` is their product up to each row, and `by_episode` that of each whole episode.
    """

    ratios: Tensor
    by_row: Tensor
    by_episode: Tensor

    @property
    def effective_sample_size(self) -> float:
        """As how many equally weighted episodes they count (Kish 1965)."""
        shares = self.by_episode / self.by_episode.max()
        return float((shares.sum().square() / shares.square().sum()).nan_to_num(0))


class Terms(NamedTuple):
    """For each episode: its term in an estimate, its weight, and the fit's unweighted error."""

    values: Tensor
    weights: Tensor
    errors: Tensor


class Robust(NamedTuple):
    """`weighted_mean` is plain importance sampling's estimate."""

    terms: Terms
    margins: Margins | None
    weighted_mean: float
    doubts: list[str]


def weights_of(logs: Logs, choices: Choices) -> Weights:
    rows = logs.rows
    assert rows.propensity is not None
    ratios = torch.where(rows.live, choices.probability.double() / rows.propensity, 1)
    by_row = ratios.clone()
    for turn in logs.by_step[1:]:
        by_row[turn] *= by_row[turn - 1]
    return Weights(ratios[rows.live], by_row, by_row[logs.finals])


def estimate(logs: Logs, choices: Choices, weights: Weights) -> Robust:
    taken, value = _calibrated(logs, *_cross_fitted(logs, choices))
    errors = torch.where(logs.rows.live, logs.rows.reward + value.roll(-1) - taken, 0)
    values = value[logs.starts] + logs.by_episode(weights.by_row * errors)
    terms = Terms(values, weights.by_episode, logs.by_episode(errors))
    size = weights.effective_sample_size
    margins = margins_of_weighted(values.tolist(), terms.errors.tolist(), size)
    if unseen := _unseen_share(weights):  # there the fit only guesses
        reach = unseen * float(logs.returns.max() - logs.returns.min())
        margins = Margins(*(side + reach for side in margins or (0, 0)))
    weighted_mean = float(logs.by_episode(weights.by_row * logs.rows.reward).mean())
    return Robust(terms, margins, weighted_mean, _doubts(logs, weights))


def margins_of_difference(one: Terms, other: Terms) -> Margins | None:
    """Episode by episode. Those that weigh more for either may hold none of a rare outcome."""
    gaps = (one.values - other.values).tolist()
    found = [margins_of_gaps(gaps, 0.0)]
    for sign, own in (1, one), (-1, other):
        if (excess := (sign * (one.weights - other.weights)).relu()).any():
            effective = len(gaps) * float(excess.sum() / excess.square().sum())
            found.append(margins_of_weighted(gaps, (sign * own.errors).tolist(), effective))
    known = [margins for margins in found if margins]
    return Margins(*map(max, zip(*known, strict=True))) if known else None


def _cross_fitted(logs: Logs, choices: Choices) -> tuple[Tensor, Tensor]:
    """The Q-values of the logged and of the chosen actions, each by a fit to other episodes."""
    rows, longest = logs.rows, len(logs.by_step) - 1
    logged = choices.with_action(logs, rows.continuous, rows.discrete)
    chosen = choices.with_action(logs, choices.continuous, choices.discrete)
    goes_on = rows.live.roll(-1).float()
    scale = float(rows.reward[rows.live].double().square().mean().sqrt()) * longest**0.5 or 1.0
    fold = (torch.randperm(len(logs.starts)) % FOLDS)[logs.episode]
    taken, value = torch.zeros(2, len(fold)).double()
    for held_out in (fold == one for one in range(FOLDS)):
        steps = Steps(logged, chosen, rows.reward, goes_on, (rows.live & ~held_out).nonzero()[:, 0])
        q = fit(steps, longest, scale, obstacle() is None)
        taken[held_out], value[held_out] = (
            q(logged[held_out]).double(),
            q(chosen[held_out]).double(),
        )
    return taken, value


def _calibrated(logs: Logs, taken: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Both values, after a regression of what followed on `taken`, for each step from the last.

    A fit that has learned noise so shrinks to a constant, and adds no variance. A final row's value
    is 0.
    """
    rows = logs.rows
    taken, value = taken.clone(), torch.where(rows.live, value, 0)
    for turn in reversed(logs.by_step[:-1]):
        turn = turn[rows.live[turn]]
        target, center = rows.reward[turn] + value[turn + 1], taken[turn].mean()
        spread = taken[turn] - center
        slope = (spread @ target / spread.square().sum()).nan_to_num(0).clamp(0, 1)
        slope *= len(turn) >= ENOUGH
        taken[turn] = target.mean() + slope * spread
        value[turn] = target.mean() + slope * (value[turn] - center)
    return taken, value


def _is_off(weights: Weights) -> bool:
    error = weights.ratios.std() / math.sqrt(len(weights.ratios))
    return bool((weights.ratios.mean() - 1).abs() > OFF * error + 1e-6)


def _unseen_share(weights: Weights) -> float:
    """Of the policy's episodes, those with an action that the logging policy never takes."""
    lowest = float(min(weights.ratios.mean(), weights.by_episode.mean()))
    return max(1 - lowest, 0) if _is_off(weights) else 0.0


def _doubts(logs: Logs, weights: Weights) -> list[str]:
    doubts, mean = [], float(weights.ratios.mean())
    if (size := weights.effective_sample_size) < ENOUGH:
        doubts.append(f"The logs count as only {size:.0f} episodes of this policy.")
    if _is_off(weights) and abs(mean - 1) > ROUNDING:
        cause = "the logging policy never takes some of its actions, or " if mean < 1 else ""
        doubts.append(
            f"The importance weights average {mean:.2f} and not 1, so {cause}the propensities are "
            "not those with which the actions were chosen."
        )
    return doubts + cut_early(logs)


def cut_early(logs: Logs) -> list[str]:
    """Episodes that a time limit cuts are whole. Those that the log's end cuts lack rewards."""
    lengths = logs.finals - logs.starts
    is_early = ~logs.rows.terminated[logs.finals - 1] & (lengths < lengths.max())
    if (share := float(is_early.float().mean())) <= MOST_CUT_EARLY:
        return []
    return [f"{share:.0%} of the episodes were cut early, and lack their later rewards."]
