"""The two compiled functions that reset and step all copies of a JAX environment."""

from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policies.errors import UsageError
from rollout.envs.jax.adapter import Adapter, Outcome, Seen, any_key
from rollout.envs.jax.packing import Packing


class Episode(NamedTuple):
    """What one copy carries from step to step. A step's key comes from `key` and `steps`, so it
    costs nothing in an environment that draws no numbers.
    """

    state: Any
    key: jax.Array
    steps: jax.Array
    has_ended: jax.Array


class Starts(NamedTuple):
    """A new Episode for each copy, and what is Seen there, both packed."""

    episodes: jax.Array
    seen: jax.Array


class Programs:
    """`step` does not compute resets, but takes them from `Starts`. So a reset is compiled once,
    and seldom run. Each function is compiled at its first call.
    """

    def __init__(self, adapter: Adapter, copies: int) -> None:
        self.adapter, self.copies = adapter, copies
        self._reset_all = jax.jit(self._reset_each)  # so that it is traced only once
        # `reset` takes two keys for each copy, as random words: splitting one is slow to compile.
        self.keys_shape = (2, copies, *any_key().shape)
        shapes = jax.eval_shape(self._reset_all, np.zeros(self.keys_shape, np.uint32))
        self.episodes, self.seen = map(Packing, shapes)
        # The step runs where the episodes are.
        on_device = jax.sharding.SingleDeviceSharding(_device())
        self.reset = jax.jit(self._reset_packed, out_shardings=on_device)
        self.step = jax.jit(self._step_packed)
        # That of what `step` gives beside the episodes. It is known once `step` has been traced.
        self.results: Packing

    def _reset_packed(self, keys: jax.Array) -> Starts:
        episodes, seen = self._reset_all(keys)
        return Starts(self.episodes.pack(episodes), self.seen.pack(seen))

    def _reset_each(self, keys: jax.Array) -> tuple[Episode, Seen]:
        state, seen = jax.vmap(self.adapter.reset)(keys[0])
        steps, has_ended = jnp.zeros(self.copies, jnp.uint32), jnp.zeros(self.copies, bool)
        return Episode(state, keys[1], steps, has_ended), seen

    def _step_packed(
        self, episodes: jax.Array, next_episodes: jax.Array, next_seen: jax.Array, action: Any
    ) -> tuple[jax.Array, jax.Array]:
        start = self.episodes.unpack(next_episodes), self.seen.unpack(next_seen)
        after, results = jax.vmap(self._step_one)(self.episodes.unpack(episodes), start, action)
        self.results = Packing(jax.eval_shape(lambda: results))
        return self.episodes.pack(after), self.results.pack(results)

    def _step_one(
        self, episode: Episode, start: tuple[Episode, Seen], action: Any
    ) -> tuple[Episode, tuple[Seen, Outcome]]:
        """A copy that has ended takes `start`, with no reward, and ignores its action."""
        key = jax.random.fold_in(episode.key, episode.steps)
        stepped = self.adapter.step(key, episode.state, action)
        state, seen, outcome = jax.tree.map(jnp.asarray, stepped)
        _refuse_change("state", episode.state, state, also_dtypes=True)
        _refuse_change("observation", start[1], seen, also_dtypes=False)
        terminated, truncated = (flag.reshape(()) != 0 for flag in outcome[1:3])
        reward = jax.tree.map(lambda one: one.astype(jnp.float32), outcome.reward)
        outcome = Outcome(reward, terminated, truncated, *outcome[3:])
        after = Episode(state, episode.key, episode.steps + 1, terminated | truncated)
        after, seen, outcome = jax.tree.map(
            lambda new, going_on: jnp.where(episode.has_ended, new, going_on),
            (*start, jax.tree.map(jnp.zeros_like, outcome)),
            (after, seen, outcome),
        )
        return after, (seen, outcome)


@cache
def _device() -> Any:
    """JAX's first device. A CPU gets a client of our own, which computes in the calling thread.

    JAX's client hands each call to another thread, which costs three times a small step. The flag
    against that is read with JAX's first array, and importing these libraries makes one.
    """
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        with suppress(ImportError, AttributeError, TypeError):  # it is not public, and may move
            from jaxlib import xla_client

            return xla_client.make_cpu_client(asynchronous=False).local_devices()[0]
    return device


def _refuse_change(what: str, at_reset: Any, stepped: Any, also_dtypes: bool) -> None:
    def described(tree: Any) -> dict[str, str]:
        return {
            jax.tree_util.keystr(path): f"{leaf.dtype if also_dtypes else 'shape'} {leaf.shape}"
            for path, leaf in jax.tree.leaves_with_path(tree)
        }

    before, after = described(at_reset), described(stepped)
    for path in before | after:
        if before.get(path) != after.get(path):
            raise UsageError(
                f"In the JAX environment's {what}, {path or 'the array'} is "
                f"{before.get(path, 'missing')} after a reset, and {after.get(path, 'missing')} "
                "after a step. Make them the same."
            )
