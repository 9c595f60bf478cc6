"""Finds the range of continuous actions that is worth exploring, by playing without a policy.

Bounds often say what a device can do, and are far wider than any action that makes sense. A range
is narrowed on two kinds of evidence: the environment ignores all that lies beyond it, or random
actions ruin the return until they are much smaller than the bounds.

The driver uses this, so it imports no torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from policies.errors import RunError
from policies.spec import EnvSpec
from rollout.envs.pool import Pool
from rollout.envs.single import SingleAgentEnvs

# One range is played for at most this many steps and episodes. With fewer steps there is no trial.
MOST_STEPS, MOST_EPISODES, FEWEST_STEPS = 500, 32, 16
# About how many ranges a whole trial plays, and how many more for each group of dimensions.
PLAYS, PLAYS_PER_GROUP = 16, 3
# With more dimensions than this, those that have the same bounds keep one range.
MOST_GROUPS = 8

# An action must show in the observation within this many steps.
LONGEST_LAG = 8
# Each round looks at this many parts of the range that is left.
PARTS = 8
# What an environment heeds is taken as the range if it is between these shares of the bounds. Below
# the first, the action is a switch.
HEEDED = 2**-14, 1 / 4

# Level k has `1 / FACTOR**k` of the whole range. At level REST, the action is constant.
FACTOR, LEVELS, REST = 4.0, range(7), np.inf
# Of the best return, the shares whose loss is ruin, and that count as no change.
RUIN, NO_CHANGE = 0.5, 0.1
# Random play also loses within right bounds. So this many levels must be ruin: where some action is
# needed, where actions cost a multiple of the return, and where they only upset a balance.
NEEDED, COSTLY, UPSETTING = 2, 3, 4
# In levels, so it doubles a range.
ROOM = 0.5

# From uniform numbers in [0, 1), an action `[C]` in the environment's units.
Act = Callable[[np.ndarray], np.ndarray]


class Played(NamedTuple):
    """An episode: `rewards [T]`, and each later observation as bytes."""

    rewards: np.ndarray
    seen: list[bytes]


class Player:
    """Plays one environment, and counts its `steps`. Each episode's number fixes its start and its
    random numbers, so that two ranges are compared on the same luck.
    """

    def __init__(self, pool: Pool, env_spec: EnvSpec, seed: int) -> None:
        self.envs, self.seed, self.steps = SingleAgentEnvs(pool, env_spec), seed, 0
        self.spec = self.envs.spec

    def play(self, act: Act, number: int, longest: int) -> Played | None:
        """None if the environment fails, as one may under huge actions."""
        try:
            return self._play(act, np.random.default_rng([self.seed, number]), longest)
        except RunError:
            self.envs.pool.close()
            return None

    def _play(self, act: Act, rng: np.random.Generator, longest: int) -> Played:
        envs, spec, rewards, seen = self.envs, self.spec, list[float](), []
        centre, half, _, _ = spec.scaling
        step = envs.reset([int(rng.integers(2**32))]).groups[envs.group]
        while len(rewards) < longest and step.live[0]:
            continuous = (act(rng.random(spec.continuous)) - centre) / half
            scores = rng.random(sum(spec.branches)) + (0 if step.mask is None else step.mask[0])
            branches = np.split(scores, spec.branch_starts[1:]) if spec.branches else []
            discrete = np.array([[branch.argmax() for branch in branches]], np.int64)
            self.steps += 1
            step = envs.step({envs.group: (continuous[None], discrete)}).groups[envs.group]
            rewards.append(float(step.reward[0]))
            seen.append(b"".join(part.tobytes() for part in step.obs.values()))
        return Played(np.array(rewards), seen)


def find_range(player: Player, steps: int, is_cap: bool) -> np.ndarray:
    """`[2, C]`, within the bounds. It plays for about `steps` at most.

    The range `is_cap` for a policy that cannot act beyond it, and is then wider.
    """
    ends = player.spec.range
    is_open = np.isfinite(ends).all(0) & (ends[0] < ends[1])
    groups = _groups(ends, is_open)
    each = min(steps // (PLAYS + PLAYS_PER_GROUP * len(groups)), MOST_STEPS)
    if each < FEWEST_STEPS or not groups:
        return ends
    # The other dimensions are played as a new policy would play them.
    centre, half, low, high = player.spec.scaling
    whole = np.where(is_open, ends, np.clip([centre - half, centre + half], low, high))
    whole = _heeded(player, whole, groups, each)
    return np.where(is_open, _bearable(player, whole, groups, each, is_cap), ends)


def _within(ends: np.ndarray, uniform: np.ndarray, sides: Act = np.asarray) -> np.ndarray:
    action: np.ndarray = ends[0] + sides(uniform) * (ends[1] - ends[0])
    return action


def _groups(ends: np.ndarray, is_open: np.ndarray) -> list[np.ndarray]:
    """The dimensions that are narrowed together, as masks `[C]`."""
    names = np.arange(len(is_open))
    if is_open.sum() > MOST_GROUPS:
        names = np.unique(ends, axis=1, return_inverse=True)[1].ravel()
    groups = [is_open & (names == name) for name in np.unique(names[is_open])]
    return groups if len(groups) <= MOST_GROUPS else [is_open]


def _heeded(player: Player, whole: np.ndarray, groups: list[np.ndarray], steps: int) -> np.ndarray:
    """Leaves out what the environment cuts off.

    That shows in an episode's first steps. Longer play must confirm it, since a limit on a rate
    or on a stock looks the same at first.
    """
    ends = whole.copy()
    for group in groups:
        ends[:, group] = _unsaturated(player, whole, group)[:, group]
    if (ends == whole).all():
        return whole
    number = 0
    for sides in (np.zeros_like, np.ones_like, np.round):
        until = player.steps + steps
        for _ in range(MOST_EPISODES):
            acts = (partial(_within, at, sides=sides) for at in (whole, ends))
            wide, narrow = (player.play(act, number, steps // 2) for act in acts)
            if not wide or not narrow or wide.seen != narrow.seen:
                return whole
            if narrow.rewards.sum() < wide.rewards.sum():
                return whole
            number += 1
            if player.steps + len(wide.seen) >= until:
                break
    return ends


def _unsaturated(player: Player, whole: np.ndarray, group: np.ndarray) -> np.ndarray:
    """`whole`, or the part of it beyond which the dimensions of `group` change no observation."""
    low, width = whole[0], whole[1] - whole[0]

    @cache
    def seen(place: float, steps: int) -> list[bytes] | None:
        action = np.where(group, low + place * width, np.clip(0, *whole))
        played = player.play(lambda _: action, 0, steps)
        return played and played.seen

    lag = next((n for n in (1, LONGEST_LAG) if seen(0.0, n) != seen(1.0, n)), 0)
    first, last = 0.0, 1.0
    while lag and last - first > HEEDED[0]:
        places = np.linspace(first, last, PARTS + 1).tolist()
        while seen(places[1], lag) == seen(0.0, lag):
            del places[0]
        while len(places) > 2 and seen(places[-2], lag) == seen(1.0, lag):
            del places[-1]
        if len(places) >= PARTS:
            break
        first, last = places[0], places[-1]
    if not HEEDED[0] < last - first <= HEEDED[1]:
        return whole
    margin = (last - first) / PARTS / 2  # a tanh never quite reaches the ends
    return low + np.clip([[first - margin], [last + margin]], 0, 1) * width


@dataclass(frozen=True)
class _Outcome:
    """`rewards [episodes, T]` are 0 after an episode's end. There are none after a failure."""

    rewards: np.ndarray | None
    steps: int = 0

    @property
    def total(self) -> float:
        return -np.inf if self.rewards is None else float(self.rewards.sum())

    @property
    def stake(self) -> float:
        return 0.0 if self.rewards is None else float(np.abs(self.rewards.sum(1)).sum())

    def is_ruin_beside(self, best: "_Outcome") -> bool:
        """Chance gives gains as well as losses. Ruin gives mostly losses, or an early end."""
        if self.rewards is None or best.rewards is None:
            return best.rewards is not None
        loss, changes = best.total - self.total, np.abs(best.rewards - self.rewards).sum()
        return loss > RUIN * best.stake and (2 * loss >= changes or 2 * self.steps <= best.steps)


class _Ladder:
    """Uniform random play in ranges that shrink from `whole` towards the action `rest`."""

    def __init__(
        self, player: Player, whole: np.ndarray, rest: np.ndarray, dims: np.ndarray, steps: int
    ) -> None:
        self.player, self.whole, self.rest, self.dims = player, whole, rest, dims
        self.is_one_sided = (rest == whole).any(0)
        first = player.play(partial(_within, self.ends(REST)), 0, steps)
        self.episodes = min(steps // len(first.rewards), MOST_EPISODES) if first else 1
        # Episodes that last longer than the first must not take the trial far past its steps.
        self.longest, self._first = min(2 * steps // self.episodes, steps), first

    def ends(self, levels: np.ndarray | float) -> np.ndarray:
        share = np.where(self.dims, FACTOR**-levels, 1)
        return np.where(share < 1, self.rest + (self.whole - self.rest) * share, self.whole)

    def play(self, levels: np.ndarray | float, fresh: bool = False) -> _Outcome:
        ends, steps = self.ends(levels), 0
        rewards = np.zeros((self.episodes, self.longest))
        for row in range(self.episodes):
            number, played = row + fresh * self.episodes, self._first
            if number or np.any(levels != REST):
                played = self.player.play(partial(_within, ends), number, self.longest)
            if not played:
                return _Outcome(None)
            rewards[row, : len(played.rewards)] = played.rewards
            steps += len(played.rewards)
        return _Outcome(rewards, steps)


def _bearable(
    player: Player, whole: np.ndarray, groups: list[np.ndarray], steps: int, is_cap: bool
) -> np.ndarray:
    """Leaves out what ruins the return. Good actions are sought near zero, and near the middle."""
    dims, zero, middle = np.any(groups, axis=0), np.clip(0, *whole), whole.mean(0)
    are_apart = np.abs(middle - zero) > (whole[1] - whole[0]) * FACTOR ** -LEVELS[-1]
    for rest in (zero, middle) if are_apart[dims].any() else (zero,):
        ladder = _Ladder(player, whole, rest, dims, steps)
        if (level := _widest_bearable(ladder)) is not None:
            # A policy has a use for larger actions than noise can bear. Where `rest` is a bound,
            # the range's middle is its first action, and must stay bearable.
            room = ROOM * (~ladder.is_one_sided).astype(float) + ROOM * is_cap
            return ladder.ends(_widened_apart(ladder, level, groups) - room)
    return whole


def _widest_bearable(ladder: _Ladder) -> int | None:
    """The level, if it is so far from the bounds that those cannot be right."""
    outcome = cache(ladder.play)
    is_centred = np.allclose(ladder.rest, ladder.whole.mean(0))
    if is_centred and not outcome(COSTLY - 1).is_ruin_beside(outcome(REST)):
        return None
    best = max((*LEVELS, REST), key=lambda level: outcome(level).total)
    level = _ruined(outcome, best)
    if outcome(REST).is_ruin_beside(outcome(best)):
        needed = NEEDED
    elif outcome(best).total - outcome(COSTLY - 1).total > outcome(best).stake / RUIN:
        needed = COSTLY
    else:
        needed = UPSETTING
    # With no bearable level, actions only cost, and nothing says how large they should be.
    if not needed <= level < len(LEVELS):
        return None
    again = cache(partial(ladder.play, fresh=True))
    return level if _ruined(again, best, needed) == needed else None


def _ruined(outcome: Callable[[float], _Outcome], best: float, most: int = len(LEVELS)) -> int:
    """How many of the widest levels are ruin. One that ends late may be as bad as the widest."""
    for level in range(most):
        found, top, widest = outcome(level), outcome(best), outcome(0)
        is_as_bad = level and top.total - found.total > (1 - NO_CHANGE) * (top.total - widest.total)
        if not (found.is_ruin_beside(top) or (is_as_bad and found.steps < top.steps)):
            return level
    return most


def _widened_apart(ladder: _Ladder, level: int, groups: list[np.ndarray]) -> np.ndarray:
    """Each dimension's level, `[C]`. Not all bounds need be too wide, or by as much.

    A group that the return depends on is widened while that gains, and another while it is free.
    """
    levels = np.full(len(ladder.dims), float(level))
    if len(groups) == 1:
        return levels
    now = ladder.play(levels)
    tolerance = NO_CHANGE * now.stake
    for group in groups:
        is_used = ladder.play(np.where(group, REST, levels)).total < now.total - tolerance
        least = now.total + (tolerance if is_used else -tolerance)
        while levels[group].min() > 0 and (wider := ladder.play(levels - group)).total >= least:
            levels, now = levels - group, wider
            least = now.total + tolerance if is_used else max(least, now.total - tolerance)
    return levels
