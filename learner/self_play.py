"""Self-play: the pool of past policies, and the Elo rating that games against them give."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policies.config import Game, OpponentWeights, Weights
from policies.model import from_version_1
from policies.policy import Policy

FIRST_RATING = 1000.0
# Elo's K-factor, and the most games of one batch that move the rating.
K_FACTOR = 2.0
MOST_GAMES = 64
# How far one game moves our mean result against its opponent, and the least weight in a draw.
RESULT_RATE, LEAST_WEIGHT = 0.01, 0.02


@dataclass(frozen=True)
class SelfPlayConfig:
    seed: int
    size: int
    every_steps: int
    latest: float | None = None
    swap_steps: int | None = None


class OpponentPool:
    """The untrained policy always stays in the pool. It anchors the ratings, and makes the moves
    that no trained policy would.
    """

    def __init__(self, config: SelfPlayConfig, untrained: np.ndarray) -> None:
        self.config, self.rating = config, FIRST_RATING
        self.pool = [OpponentWeights(FIRST_RATING, untrained)]
        self.entries = 0
        self.results: dict[int, float] = {}  # our recent mean, by the opponent's number

    def rate(self, games: Sequence[Game]) -> None:
        for game in games:
            known = self.results.get(game.number, 0.5)
            self.results[game.number] = known + RESULT_RATE * (game.result - known)
        if games:
            theirs, results, _ = np.transpose(games)
            expected = 1 / (1 + 10 ** ((theirs - self.rating) / 400))
            self.rating += (
                K_FACTOR * min(len(games), MOST_GAMES) * (results - expected).mean().item()
            )

    def enter(self, steps: int, vector: np.ndarray) -> None:
        """Adds the policy, if one is due."""
        if steps // self.config.every_steps > self.entries:
            self.entries = steps // self.config.every_steps
            later = [*self.pool[1:], OpponentWeights(self.rating, vector, self.entries)]
            self.pool = [self.pool[0], *later[1 - self.config.size :]]

    def with_opponent(self, weights: Weights) -> Weights:
        """The newest `weights`, which enter the pool if that is due, and whom they play."""
        self.enter(weights.steps, weights.vector)
        config = self.config
        turn = weights.steps // config.swap_steps if config.swap_steps else weights.version
        if config.latest is None:
            return weights._replace(opponent=self.opponent(turn))
        rng = np.random.default_rng([config.seed, turn])
        present = OpponentWeights(self.rating, weights.vector, self.entries + 1)
        past = self.pool[rng.integers(len(self.pool))]
        return weights._replace(opponent=present if rng.random() < config.latest else past)

    def opponent(self, version: int) -> OpponentWeights:
        """The newest a quarter of the time, the untrained a quarter, and otherwise by the square of
        our share of losses to each (Vinyals et al. 2019).
        """
        rng = np.random.default_rng([self.config.seed, version])
        weights = (1 - np.array(self._pool_results())) ** 2 + LEAST_WEIGHT
        hard = rng.choice(len(self.pool), size=2, p=weights / weights.sum())
        return self.pool[rng.choice([-1, 0, *hard])]

    def _pool_results(self) -> list[float]:
        return [self.results.get(one.number, 0.5) for one in self.pool]

    def to_arrays(self) -> dict[str, Any]:
        return {
            "rating": self.rating,
            "entries": self.entries,
            "pool": [(one.rating, one.vector) for one in self.pool],
            "results": self._pool_results(),
        }

    def load_arrays(self, arrays: Mapping[str, Any], policies: Collection[Policy]) -> None:
        """A checkpoint of version 1 has no `results`."""
        self.rating, self.entries = arrays["rating"], arrays["entries"]
        size, self.pool = len(self.pool[0].vector), []
        for place, (rating, vector) in enumerate(arrays["pool"]):
            current = vector if len(vector) == size else from_version_1(vector, policies)
            self.pool.append(OpponentWeights(rating, current, -place))
        self.results = {-place: one for place, one in enumerate(arrays.get("results", ()))}
