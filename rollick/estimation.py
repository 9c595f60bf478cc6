"""Estimates a policy's return from logged episodes, where there is no simulator to play in."""

import logging
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learner.coverage import Coverage
from learner.fitted_q import Steps, fitted_values
from policies import action_selection
from policies.backends.compiled import obstacle
from policies.errors import UsageError
from policies.policy import Inputs, Policy
from rollick.agent import restore_model
from rollick.demos import fitting
from rollick.store.checkpoints import Checkpoint
from rollout.batch import Demos, map_arrays
from rollout.process_state import ProcessState

FITS, USUAL_GAMMA = 3, 0.99
MOST_ROWS, ROWS_AT_ONCE = 500_000, 4096
# Continuous actions agree if they are this close, in halves of their range.
NEAR = 0.25
# An action's value is guessed if fewer similar steps show it.
ENOUGH_STEPS = 30
# Above this share of guessed steps, or above this error beside the returns' size, trust is low.
OFTEN, LARGE_ERROR = 0.1, 0.25

log = logging.getLogger("rollick")


def estimate(
    checkpoint: Checkpoint, data: str, seed: int, greedy: bool | None = None
) -> dict[str, Any]:
    """All returns are discounted, and those of cut episodes go on beyond the cut.

    Without `greedy`, the policy chooses as its checkpoint says.
    """
    if checkpoint.env_spec.kind != "single":
        raise UsageError(
            "With several agents, the others' play is not fixed by a data set. Give --env."
        )
    (policy,) = restore_model(checkpoint).policies.values()
    (demos,) = fitting.load(data, checkpoint.env_spec, needs_values=True).values()
    episodes = int(demos.first.sum())
    if len(demos.live) > MOST_ROWS:
        demos = fitting.split(demos, MOST_ROWS / len(demos.live))[1]
    gamma = checkpoint.trained_with.get("gamma", USUAL_GAMMA)
    log.info(
        "Fitting the policy's values to %d of %d episodes of %s.", demos.first.sum(), episodes, data
    )
    with ProcessState(seed % 2**32, ours=True):
        return _estimate(policy, demos, gamma, checkpoint.greedy if greedy is None else greedy)


def _estimate(policy: Policy, demos: Demos, gamma: float, greedy: bool) -> dict[str, Any]:
    coverage = Coverage(demos, policy.spec, horizon=1, has_memory=policy.memory_size > 0)
    demos = map_arrays(torch.tensor, demos)
    starts, episode, step = _positions(demos.first)
    features, continuous, discrete = _replayed(policy, demos, episode, step, greedy)
    onward = gamma ** step.double()
    rewards = (
        torch.zeros(len(starts))
        .double()
        .index_add_(0, episode, onward * demos.reward * demos.followed)
    )

    def joined(continuous: Tensor, discrete: Tensor) -> Tensor:
        one_hot = [
            torch.nn.functional.one_hot(k, n)
            for k, n in zip(discrete.T, policy.spec.branches, strict=True)
        ]
        return torch.cat([features, policy.executed(continuous), *one_hot], dim=1)

    rows = demos.followed.nonzero()[:, 0]
    discount = torch.where(demos.terminated, 0, gamma)
    logged = joined(demos.continuous, demos.discrete)
    steps = Steps(logged, joined(continuous, discrete), demos.reward, discount, rows)
    longest = int(torch.bincount(episode).max())
    horizon = 1 / (1 - gamma) if gamma < 1 else longest
    if demos.terminated.sum() == len(starts):
        horizon = min(horizon, 2 * longest)
    scale = float(demos.reward.double().square().mean().sqrt()) * horizon / 10 or 1.0
    how = horizon, scale, obstacle() is None

    fits = []
    for _ in range(FITS):  # each on another draw of the episodes
        counts = torch.bincount(torch.randint(len(starts), starts.shape), minlength=len(starts))
        drawn = rows.repeat_interleave(counts[episode[rows]])
        values = fitted_values(steps._replace(rows=drawn if len(drawn) else rows), *how)
        fits.append(values[starts].mean().item())

    # The same method on the logged actions, whose returns are known, shows how far it errs.
    last = (~demos.live).nonzero()[:, 0]
    repeated = logged.index_copy(
        0, last, torch.cat([features[last], logged[last - 1, features.shape[1] :]], 1)
    )
    values = fitted_values(steps._replace(chosen=repeated), *how)
    goes_on = demos.first | (demos.followed & ~demos.terminated).roll(1)
    cuts = (goes_on & ~demos.followed).nonzero()[:, 0]
    returns = rewards.index_add(0, episode[cuts], onward[cuts] * values[cuts])
    bias = abs(values[starts].mean().item() - returns.mean().item())

    near = ((policy.executed(continuous) - demos.continuous).abs() <= NEAR).all(1)
    agrees = near & (discrete == demos.discrete).all(1)
    covered = coverage.forward(torch.from_numpy(coverage.part))
    count = coverage.share_of(covered, continuous, discrete) * covered.similar
    guessed = (~agrees & (count < ENOUGH_STEPS))[demos.live].float().mean().item()
    mean, error = float(np.mean(fits)), bias + 2 * float(np.std(fits, ddof=1))
    doubts = _doubts(guessed, error / max(returns.abs().mean().item(), 1e-30), len(starts))
    return {
        "return_mean": mean,
        "low": mean - error,
        "high": mean + error,
        "logged_return_mean": returns.mean().item(),
        "logged_undiscounted_return_mean": demos.reward.double().sum().item() / len(starts),
        "gamma": gamma,
        "episodes": len(starts),
        "cut_episodes": len(starts) - int(demos.terminated.sum()),
        "agreement": agrees[demos.live].float().mean().item(),
        "doubts": doubts,
    }


def _positions(first: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows at which episodes start, and each row's episode and step within it."""
    starts, episode = first.nonzero()[:, 0], first.cumsum(0) - 1
    return starts, episode, torch.arange(len(first)) - starts[episode]


@torch.no_grad()
def _replayed(
    policy: Policy, demos: Demos, episode: Tensor, step: Tensor, greedy: bool
) -> list[Tensor]:
    """The policy's features and action at every row. Its memory follows the logged actions."""
    previous = demos.continuous.roll(1, 0), demos.discrete.roll(1, 0)
    whole = Inputs(demos.obs, demos.mask, demos.first, *previous)
    # With memory, the episodes run side by side, a step at a time.
    turn = step if policy.memory_size else torch.zeros_like(step)
    order, found = turn.argsort(stable=True), []
    memory = torch.zeros(int(demos.first.sum()), policy.memory_size)
    for together in order.split(torch.bincount(turn).tolist()):
        for rows in together.split(ROWS_AT_ONCE):
            inputs = map_arrays(itemgetter(rows), whole)
            output = policy.forward(inputs._replace(memory=memory[episode[rows]]))
            if output.memory is not None:
                memory[episode[rows]] = output.memory
            choice = (
                action_selection.greedy(policy, output)
                if greedy
                else action_selection.sample(policy, output)
            )
            found.append((output.features, *choice[:2]))
    as_logged = order.argsort()
    return [torch.cat(column)[as_logged] for column in zip(*found, strict=True)]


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


def as_text(result: dict[str, Any]) -> str:
    lines = [
        "Estimated return {return_mean:.4g}, discounted by {gamma:g}, and likely from {low:.4g} to "
        "{high:.4g}.",
        "Logged return {logged_return_mean:.4g} in the same terms, and "
        "{logged_undiscounted_return_mean:.4g} undiscounted.",
        "Of {episodes:,} episodes, {cut_episodes:,} were cut, and count as going on.",
        "The policy takes the logged action in {agreement:.0%} of the steps.",
    ]
    trust = "Do not trust this estimate." if result["doubts"] else "It serves to rank policies."
    caveat = "It holds only if the observations show all that the logged actions depended on."
    return "\n".join(
        [*(line.format(**result) for line in lines), " ".join([trust, *result["doubts"], caveat])]
    )
