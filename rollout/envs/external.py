"""Makes a Gymnasium environment of a simulator that runs its own loop and asks for decisions."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import gymnasium
from gymnasium import spaces

from policies.errors import RunError
from policies.spec import MASK_KEY

CLOSING_S = 10.0


class _Abandoned(BaseException):
    """Unwinds an episode that nobody will finish. It passes through `except Exception`."""


class ExternalEnv(gymnasium.Env[Any, Any]):
    """`simulate(decide, seed)` runs one episode, in a thread of its own.

    It calls `decide(obs, reward=0.0, mask=None)` for each action, with the reward since the one
    before. It returns what the last `step` would: observation, reward, terminated, truncated and
    info. If the episode is not wanted any more, `decide` raises, so clean up in `finally`.
    """

    def __init__(
        self,
        simulate: Callable[[Callable[..., Any], int], Any],
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self._simulate = simulate
        self._thread: threading.Thread | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._abandon()
        self._actions, self._steps = SimpleQueue[Any](), SimpleQueue[Any]()
        arguments = int(self.np_random.integers(2**31)), self._actions, self._steps
        self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)
        self._thread.start()
        obs, _, terminated, truncated, info = self._next()
        if terminated or truncated:
            raise RunError("The simulator ended its episode before it asked for a decision.")
        return obs, info

    def step(self, action: Any) -> Any:
        self._actions.put(action)
        return self._next()

    def close(self) -> None:
        self._abandon()

    def _abandon(self) -> None:
        if self._thread:
            self._actions.put(_Abandoned)
            self._thread.join(CLOSING_S)
            self._thread = None

    def _next(self) -> Any:
        if isinstance(step := self._steps.get(), BaseException):
            raise step
        return step

    def _run(self, seed: int, actions: SimpleQueue[Any], steps: SimpleQueue[Any]) -> None:
        def decide(obs: Any, reward: float = 0.0, mask: Any = None) -> Any:
            steps.put((obs, reward, False, False, {} if mask is None else {MASK_KEY: mask}))
            if (action := actions.get()) is _Abandoned:
                raise _Abandoned
            return action

        try:
            last = self._simulate(decide, seed)
            if not (isinstance(last, tuple) and len(last) == 5 and (last[2] or last[3])):
                raise RunError(
                    "`simulate` must return (observation, reward, terminated, truncated, info) "
                    "at its end, with terminated or truncated true."
                )
            steps.put(last)
        except _Abandoned:
            pass
        except BaseException as error:
            steps.put(error)
