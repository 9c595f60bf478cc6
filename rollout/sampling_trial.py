"""Plays a policy greedily and by sampling, to see if sampling wins beyond the noise.

The driver uses this too, so it imports no torch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from rollout.episodes import Episode, by_team
from rollout.limits import FEWEST_EPISODES, Limits, may_play_greedily

# Each way of playing first gets this share of the trial's steps, but at most the steps of a few
# episodes or `FIRST_STEPS`, whichever is more. Each later round is twice as long.
FIRST_SHARE, FIRST_EPISODES, FIRST_STEPS = 1 / 16, 4, 1000
MOST_EPISODES = 256
# A copy that has played its share steps on until all have, which costs little with this many each.
EPISODES_PER_COPY = 12
# In standard errors, the lead from which sampling gets another round, and from which it is tested.
PROMISING, CLEAR = 0.7, 2.0
# Where sampling has won before, a tie counts against it only after this many of its episodes.
TO_GO_BACK = 30
# How rarely chance may give such a lead. It is low because every round is a new chance.
LEVEL, SHUFFLES = 0.002, 5000

# `play(greedy, first, count, longest)` gives the episodes with the numbers from `first` on.
Play = Callable[[bool, int, int, int], list[Episode]]


@dataclass(frozen=True)
class Trial:
    """It takes about `steps` at most, and plays at least `together` episodes at a time.

    Training's recent episodes had a mean `length`, and none had a return above `ceiling`. A greedy
    policy may never end an episode, so those are cut at `longest`. If sampling `has_won` before,
    it stays unless there is evidence against it. Under `limits`, it wins unless greedy play clearly
    keeps them.
    """

    seed: int
    steps: int
    length: float
    longest: int
    ceiling: float
    together: int = 1
    has_won: bool = False
    limits: Limits = field(default_factory=dict)

    @property
    def first_round(self) -> float:
        """The fewest steps that the first round may need."""
        return self.together * (self.longest + self.length)


@dataclass
class _Results:
    """`scores` are independent of each other, so teammates have one together."""

    greedy: bool
    length: float
    played: list[Episode] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    @property
    def lengths(self) -> list[int]:
        return [episode.length for episode in self.played]

    def extend(self, play: Play, trial: Trial, steps: float) -> None:
        """Whole episodes, whose number is set beforehand, so that short ones are not favoured."""
        count = min(int(steps / self.length), MOST_EPISODES - len(self.played))
        count = max(count - count % trial.together, 0 if self.scores else trial.together)
        if count:
            self.played += play(self.greedy, len(self.played), count, trial.longest)
            self.scores = [episode.score for episode in by_team(self.played)]
            self.length = fmean(self.lengths)


def sampling_wins(trial: Trial, play: Play) -> bool:
    """Both play the same seeds. Unless sampling leads, the trial ends after its first round."""
    if trial.limits:
        return not _greedy_keeps_limits(trial, play)
    greedy, sampled = _Results(True, trial.longest), _Results(False, trial.length)
    steps = min(FIRST_SHARE * trial.steps, max(FIRST_EPISODES * trial.longest, FIRST_STEPS))
    while True:
        greedy.extend(play, trial, steps)
        is_known = not trial.has_won or len(greedy.scores) >= FIRST_EPISODES
        if is_known and fmean(greedy.scores) >= trial.ceiling:
            return False
        sampled.extend(play, trial, steps)
        lead, chance = _lead(np.array(sampled.scores), np.array(greedy.scores), trial.seed)
        left = trial.steps - sum(greedy.lengths) - sum(sampled.lengths)
        if chance <= LEVEL or (trial.has_won and lead >= PROMISING):
            break
        is_open = trial.has_won and lead > -CLEAR and len(sampled.scores) < TO_GO_BACK
        if left <= 2 * steps or (lead < PROMISING and not is_open):
            return is_open
        steps = min(2 * steps, left / 2)
    if max(greedy.lengths) < trial.longest or (longest := left // trial.together) <= trial.longest:
        return True
    # An episode that was cut may be one that pays late.
    whole = play(True, len(greedy.played), trial.together, longest)
    return fmean(episode.score for episode in whole) < fmean(sampled.scores)


def _greedy_keeps_limits(trial: Trial, play: Play) -> bool:
    def whole(greedy: bool, first: int, count: int) -> list[Episode]:
        played = play(greedy, first, count, trial.longest)
        return played if all(one.length < trial.longest for one in played) else []

    least = FEWEST_EPISODES + -FEWEST_EPISODES % trial.together
    most = min(int(trial.steps / trial.length / 2), max(MOST_EPISODES, least))
    most -= most % trial.together
    return most >= least and may_play_greedily(trial.limits, whole, least, most)


def _lead(sampled: np.ndarray, greedy: np.ndarray, seed: int) -> tuple[float, float]:
    """Sampling's lead in standard errors, and the chance of such a lead between equals.

    Both are from the better of two permutation tests, which hold for returns of any distribution.
    One shuffles all returns, and one swaps those of the same seed, which removes their luck.
    """
    both, pairs = np.concatenate([sampled, greedy]), min(len(sampled), len(greedy))
    both, gaps = both - both.mean(), sampled[:pairs] - greedy[:pairs]
    total, gap = both[: len(sampled)].sum(), gaps.sum()
    variance = both.var(ddof=1) * len(sampled) * len(greedy) / len(both)
    lead = max(total / (np.sqrt(variance) or np.inf), gap / (np.linalg.norm(gaps) or np.inf))
    if lead < CLEAR:
        return float(lead), 1.0
    rng, rounding = np.random.default_rng(seed), 1e-9 * np.abs(both).sum()
    totals = rng.permuted(np.tile(both, (SHUFFLES, 1)), axis=1)[:, : len(sampled)].sum(1)
    swapped = rng.choice([-1.0, 1.0], (SHUFFLES, pairs)) @ gaps
    chances = np.mean(totals >= total - rounding), np.mean(swapped >= gap - rounding)
    return float(lead), float(min(chances))
