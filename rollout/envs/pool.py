"""Holds the environments themselves: makes them, replaces one that raises, and closes them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from policies.errors import RunError, UsageError
from policies.parts import BadValue
from rollout.envs.base import FAILURES, MakeEnv, crashed
from rollout.envs.calls import Call as Call
from rollout.envs.calls import shortened
from rollout.envs.copies import layers, own_copy, unwrapped
from rollout.envs.watchdog import Watchdog
from rollout.process_state import modes_of_environment, seed_generators

Start = TypeVar("Start")
# Crashes more frequent than one in this many steps are not "now and then".
STEPS_PER_CRASH = 200


class Slot(NamedTuple):
    """What a factory may ask to be told. If `batched`, it gets `num_envs` in spite of a default."""

    num_envs: int = 1
    worker_index: int = 0
    env_index: int = 0
    batched: bool = False


ALONE = Slot()


class Pool:
    """Without a `seed` for their successors, an environment's exception is raised at once.

    With one, each environment may crash twice, and there may be three crashes more, before an
    episode must have ended or enough steps must have passed.

    It seeds the global generators, so use it inside a ProcessState. The environments that
    `make_env.lent` lists existed before and belong to the caller, so they are never closed. If
    `make_env.varies`, each episode gets a new environment. `next_seeds` has by environment the
    seeds of its next episodes, which then do not depend on how the earlier ones were played.

    `make_env.at(slot)` is called in place of `make_env`, if it exists. `slot` is the first copy's.
    """

    def __init__(
        self,
        name: str,
        make_env: MakeEnv,
        count: int,
        seed: int | None = None,
        watchdog: Watchdog | None = None,
        slot: Slot = ALONE,
    ) -> None:
        self.slot = slot
        self.name, self.watchdog = name, watchdog or Watchdog()
        self.envs: list[Any] = [None] * count
        self.crashes: list[str] = []
        self.calls: list[Call] = []  # which every new environment gets
        self._shortened_to = 1
        self.next_seeds: dict[int, deque[int]] = {}
        self.needs_final_masks = False  # adapters then refuse a truncation that has none
        self.restarts = True  # otherwise an environment whose episode has ended stays as it is
        self._seeds: dict[int, int] = {}
        self._new: set[int] = set()
        self._use(make_env)
        self._taken: set[int] = set()  # the ids of the open environments and of all they wrap
        self._layers: dict[int, set[int]] = {}
        self._rng = None if seed is None else np.random.default_rng(seed)
        self._tolerated = 2 * count + 3
        self._since_episode, self._debt = 0, 0.0

    def _use(self, make_env: MakeEnv) -> None:
        self.make_env, self._lent = make_env, getattr(make_env, "lent", ())
        self._varies = getattr(make_env, "varies", False)

    def can_become(self, make_env: Any) -> bool:
        return hasattr(make_env, "continues") and bool(make_env.continues(self.make_env))

    def change(self, make_env: MakeEnv) -> None:
        """Closes the environments, unless they can become those that `make_env` makes."""
        if self.can_become(make_env):
            for env in filter(None, self.envs):
                env.become(make_env())
        else:
            self.close()
        self._use(make_env)

    @contextmanager
    def changed(self, make_env: MakeEnv) -> Iterator[None]:
        before = self.make_env
        self.change(make_env)
        yield
        self.change(before)

    def beside(self, make_env: MakeEnv, count: int, seed: int) -> "Pool":
        """Another pool, with the same watchdog and handling of crashes, and other environments."""
        name = getattr(make_env, "name", self.name)
        slot = self.slot._replace(env_index=self.slot.env_index + len(self.envs))
        pool = Pool(name, make_env, count, seed if self._rng else None, self.watchdog, slot)
        pool._taken |= self._taken
        return pool

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self, index: int, seed: int) -> Any:
        """The environment at `index`, which is made unless it is open."""
        with modes_of_environment(self.name):
            if self.envs[index] is None:
                seed_generators(seed)
                with self.watchdog.watching(making=True):
                    at, first = getattr(self.make_env, "at", None), self.slot.env_index
                    env = at(self.slot._replace(env_index=first + index)) if at else self.make_env()
                if not self._taken.isdisjoint(ids := layers(env)):
                    raise UsageError(
                        f"{self.name} gave the same environment twice, so its copies would step "
                        "one object. Make a new one at each call, as `lambda: MyEnv()` does, or "
                        "set `envs_per_worker` to 1."
                    )
                self._taken |= ids
                self._layers[index], self.envs[index] = ids, env
                self._new.add(index)
        return self.envs[index]

    def release(self, index: int) -> Any:
        """Hands the environment at `index` over, open."""
        env, self.envs[index] = self.envs[index], None
        self._taken -= self._layers.pop(index)
        return env

    def can_open(self, index: int, seed: int) -> bool:
        """For a copy that can be done without, as when licences have run out."""
        with suppress(*FAILURES):
            self.open(index, seed)
        return self.envs[index] is not None

    def begin(self, index: int, reset: Callable[[Any, int], Start], seed: int) -> Start:
        """Returns what `reset(env, seed)` does for the environment at `index`."""
        while True:
            try:
                return self._begin(index, reset, seed)
            except FAILURES as error:
                seed = self._discard(index, error)

    def _begin(self, index: int, reset: Callable[[Any, int], Start], seed: int) -> Start:
        if self._varies:
            if len(self.calls) > 2 * self._shortened_to:
                new_env = partial(self._new_and_reset, index, reset, seed)
                self.calls = shortened(self.calls, new_env, self._call)
                self._shortened_to = len(self.calls)
            self.close_one(index)
        env, self._seeds[index] = self.open(index, seed), seed
        if self.calls and index in self._new:
            reset(env, seed)  # a method may count on that, as the others had been reset
            for call in self.calls:
                self._call(env, call)
        self._new.discard(index)
        seed_generators(seed)  # again, as a constructor may have set a fixed seed
        self.watchdog.beats += 1
        return reset(env, seed)

    def _new_and_reset(self, index: int, reset: Callable[[Any, int], Any], seed: int) -> Any:
        self.close_one(index)
        reset(env := self.open(index, seed), seed)
        return env

    def restart(self, index: int, reset: Callable[[Any, Any], Start]) -> Start:
        """Begins the next episode of the environment at `index`."""
        if seeds := self.next_seeds.get(index):
            return self._begin(index, reset, seeds.popleft())
        if not self._varies:
            return reset(self.envs[index], None)
        return self._begin(index, reset, (self._seeds[index] + 1) % 2**32)

    @contextmanager
    def without_restarts(self) -> Iterator[None]:
        self.restarts = False
        try:
            yield
        finally:
            self.restarts = True

    def call(self, call: Call) -> list[Any]:
        try:
            return [self._call(env, call) for env in self.envs]
        except FAILURES as error:
            raise crashed(self.name, error) from None

    def _call(self, env: Any, call: Call) -> Any:
        """The outermost wrapper that has the method gets the call."""
        name, args = call
        self.watchdog.beats += 1
        for layer in unwrapped(env):
            if callable(method := getattr(layer, name, None)):
                return method(*own_copy(args))
        raise UsageError(f"call_envs: {self.name} has no method {name!r}. Define it there.")

    def replace(
        self, index: int, reset: Callable[[Any, int], Start], error: BaseException
    ) -> Start:
        return self.begin(index, reset, self._discard(index, error))

    def credit(self, steps: int, episode_ended: bool = False) -> None:
        """Steps and episodes without a crash make room for later crashes."""
        if self._debt:
            self._debt = max(self._debt - steps / STEPS_PER_CRASH, 0)
        if episode_ended:
            self._since_episode = 0

    def _discard(self, index: int, error: BaseException) -> int:
        """Returns the seed of the successor, if there is to be one."""
        problem = crashed(self.name, error)
        if self._rng is None or isinstance(error, RunError | UsageError | BadValue):
            raise problem from None
        self._since_episode, self._debt = self._since_episode + 1, self._debt + 1
        if max(self._since_episode, self._debt) > self._tolerated:
            raise RunError(f"Too many failures to go on. {problem}") from None
        self.crashes.append(str(problem))
        with suppress(RunError):
            self.close_one(index)
        return int(self._rng.integers(2**32))

    def close_one(self, index: int) -> None:
        env, self.envs[index] = self.envs[index], None
        ids = self._layers.pop(index, set())
        self._taken -= ids
        if hasattr(env, "close") and ids.isdisjoint(map(id, self._lent)):
            try:
                env.close()
            except SystemExit:
                pass  # `close` often ends with pygame.quit() and sys.exit()
            except Exception as error:
                raise crashed(self.name, error) from None

    def close(self) -> None:
        """Every environment is closed, even if another's `close` raises."""
        with ExitStack() as stack:
            for index in range(len(self.envs)):
                stack.callback(self.close_one, index)
