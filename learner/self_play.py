"""Self-play: the pool of past policies, and the Elo rating that games against them give."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policies.config import OpponentWeights
from policies.model import from_version_1
from policies.policy import Policy

FIRST_RATING = 1000.0
# Elo's K-factor, and the most games of one batch that move the rating.
K_FACTOR = 2.0
MOST_GAMES = 64


@dataclass(frozen=True)
class SelfPlayConfig:
    seed: int
    size: int
    every_steps: int


class OpponentPool:
    """The untrained policy always stays in the pool. It anchors the ratings, and makes the moves
    that no trained policy would.
    """

    def __init__(self, config: SelfPlayConfig, untrained: np.ndarray) -> None:
        self.config, self.rating = config, FIRST_RATING
        self.pool = [OpponentWeights(FIRST_RATING, untrained)]
        self.entries = 0

    def rate(self, games: Sequence[tuple[float, float]]) -> None:
        """Each game is the opponent's rating, and our result: 1, a half, or 0."""
        if games:
            theirs, results = np.transpose(games)
            expected = 1 / (1 + 10 ** ((theirs - self.rating) / 400))
            self.rating += (
                K_FACTOR * min(len(games), MOST_GAMES) * (results - expected).mean().item()
            )

    def enter(self, steps: int, vector: np.ndarray) -> None:
        """Adds the policy, if one is due."""
        if steps // self.config.every_steps > self.entries:
            self.entries = steps // self.config.every_steps
            later = [*self.pool[1:], OpponentWeights(self.rating, vector)]
            self.pool = [self.pool[0], *later[1 - self.config.size :]]

    def opponent(self, version: int) -> OpponentWeights:
        """The newest a quarter of the time, the untrained a quarter, and otherwise any."""
        rng = np.random.default_rng([self.config.seed, version])
        return self.pool[rng.choice([-1, 0, *rng.integers(len(self.pool), size=2)])]

    def to_arrays(self) -> dict[str, Any]:
        return {"rating": self.rating, "entries": self.entries, "pool": list(map(tuple, self.pool))}

    def load_arrays(self, arrays: Mapping[str, Any], policies: Collection[Policy]) -> None:
        self.rating, self.entries = arrays["rating"], arrays["entries"]
        size, self.pool = len(self.pool[0].vector), []
        for rating, vector in arrays["pool"]:
            current = vector if len(vector) == size else from_version_1(vector, policies)
            self.pool.append(OpponentWeights(rating, current))
