"""Holds the environments themselves: makes them, replaces one that raises, and closes them."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import numpy as np

from policies.errors import RunError, UsageError
from rollout.ticks import MakeEnv, crashed
from rollout.watchdog import Watchdog

Start = TypeVar("Start")
# Crashes more frequent than one in this many steps are not "now and then".
STEPS_PER_CRASH = 200


class Pool:
    """Without a `seed` for their successors, an environment's exception is raised at once.

    With one, each environment may crash twice, and there may be three crashes more, before an
    episode must have ended or enough steps must have passed.
    """

    def __init__(
        self,
        name: str,
        make_env: MakeEnv,
        count: int,
        seed: int | None = None,
        watchdog: Watchdog | None = None,
    ) -> None:
        self.name, self.watchdog = name, watchdog or Watchdog()
        self.envs: list[Any] = [None] * count
        self.crashes: list[str] = []
        self._make_env = make_env
        self._rng = None if seed is None else np.random.default_rng(seed)
        self._tolerated = 2 * count + 3
        self._since_episode, self._debt = 0, 0.0

    def beside(self, make_env: MakeEnv, count: int, seed: int) -> "Pool":
        """Another pool, that is watched and forgiven as this one is."""
        return Pool(self.name, make_env, count, seed if self._rng else None, self.watchdog)

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def begin(self, index: int, reset: Callable[[Any, int], Start], seed: int) -> Start:
        """Makes the environment at `index`, and returns what `reset(env, seed)` does."""
        while True:
            try:
                with self.watchdog.watching(making=True):
                    self.envs[index] = self._make_env()
                return reset(self.envs[index], seed)
            except Exception as error:
                seed = self._discard(index, error)

    def replace(self, index: int, reset: Callable[[Any, int], Start], error: Exception) -> Start:
        return self.begin(index, reset, self._discard(index, error))

    def credit(self, steps: int, episode_ended: bool) -> None:
        self._debt = max(self._debt - steps / STEPS_PER_CRASH, 0)
        self._since_episode *= not episode_ended

    def _discard(self, index: int, error: Exception) -> int:
        """Returns the seed of the successor, if there is to be one."""
        problem = crashed(self.name, error)
        if self._rng is None or isinstance(error, RunError | UsageError):
            raise problem from None
        self._since_episode, self._debt = self._since_episode + 1, self._debt + 1
        if max(self._since_episode, self._debt) > self._tolerated:
            raise RunError(f"Too many failures to go on. {problem}") from None
        self.crashes.append(str(problem))
        broken, self.envs[index] = self.envs[index], None
        with suppress(Exception):
            broken.close()
        return int(self._rng.integers(2**32))

    def close(self) -> None:
        """Every environment is closed, even if another's `close` raises."""
        with ExitStack() as stack:
            for env in self.envs:
                if env is not None:
                    stack.callback(env.close)
