"""What the adapter of each JAX library says about one copy of an environment."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax

Holder = TypeVar("Holder")


class Seen(NamedTuple):
    """A team's observations and masks are dicts by agent. `state` is its global state."""

    obs: Any
    mask: Any = None
    state: Any = None


class Outcome(NamedTuple):
    """A team's reward is a dict by agent. If a step `is_refused`, the adapter's `refusal` is
    raised: it showed what tracing cannot.
    """

    reward: Any
    terminated: Any
    truncated: Any
    info: dict[str, Any]
    is_refused: Any = None


class Adapter:
    """`reset` and `step` are pure functions of one copy, and `step` never resets it.

    The spaces are Gymnasium's. `observation_space` is the one that the library declares, if any:
    it gives the bounds and categories, and a first observation gives the shapes.
    """

    action_space: Any
    observation_space: Any = None
    time_limit: int | None = None  # in steps, for `check` to report
    is_team = False
    refusal = ""

    def reset(self, key: jax.Array) -> tuple[Any, Seen]:
        raise NotImplementedError

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Seen, Outcome]:
        raise NotImplementedError


def any_key() -> Any:
    """For `jax.eval_shape`. A real one would have to be compiled."""
    return jax.eval_shape(jax.random.PRNGKey, 0)


def arrays_in(info: Mapping[str, Any] | None, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """The entries at the top of `info` that metrics and the setting `info` can read."""
    return {
        key: value
        for key, value in (info or {}).items()
        if key not in without and isinstance(value, jax.Array | int | float)
        if not jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
    }


def altered(holder: Holder, **attributes: Any) -> Holder:
    """A shallow copy with other attributes. `copy.copy` recurses for ever in some wrappers."""
    made = object.__new__(type(holder))
    vars(made).update(vars(holder), **attributes)
    return made
