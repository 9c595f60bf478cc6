"""What each episode under way remembers."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from rollick.serving.deciding import Carried, Player

# An episode's name, and an agent in it.
Key = tuple[str, Any]


class Kept(NamedTuple):
    """Only the weights that made a memory can read it, so an episode keeps its `player`."""

    player: Player
    carried: Carried
    steps: int
    last_id: str
    time: float


class Episodes:
    """One is forgotten when it terminates, after `seconds` without a decision, or to keep `most`.

    `forgotten` counts the last two, as `expired` and `evicted`.
    """

    def __init__(self, seconds: float, most: int) -> None:
        self._seconds, self._most = seconds, most
        self.clock: Callable[[], float] = time.monotonic
        self._kept: OrderedDict[Key, Kept] = OrderedDict()  # the longest idle comes first
        self._keys: dict[str, Key] = {}  # by the id of the last decision
        self.forgotten: Counter[str] = Counter(expired=0, evicted=0)

    def __len__(self) -> int:
        return len(self._kept)

    def get(self, key: Key) -> Kept | None:
        self.expire()
        return self._kept.get(key)

    def keep(self, key: Key, player: Player, carried: Carried, steps: int, last_id: str) -> None:
        if key in self._kept:
            self._drop(key)
        elif len(self._kept) >= self._most:
            self._drop(next(iter(self._kept)))
            self.forgotten["evicted"] += 1
        self._kept[key] = Kept(player, carried, steps, last_id, self.clock())
        self._keys[last_id] = key

    def end(self, last_id: str) -> None:
        if last_id in self._keys:
            self._drop(self._keys[last_id])

    def expire(self) -> None:
        oldest = self.clock() - self._seconds
        while self._kept and self._kept[key := next(iter(self._kept))].time < oldest:
            self._drop(key)
            self.forgotten["expired"] += 1

    def _drop(self, key: Key) -> None:
        del self._keys[self._kept.pop(key).last_id]
