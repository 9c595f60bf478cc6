"""The parts of an observation that no network reads, such as text. They must stay constant."""

import pickle
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from policies.parts import BadValue, Path, follow, name_of, snapshot


class LeftOut:
    """Remembers each agent's first value at each of `paths`."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self._first: dict[tuple[Path, Any], tuple[str | bytes, str]] = {}

    def check(self, observations: Sequence[Any], agents: Sequence[Any] | None) -> None:
        """`agents` says whose each observation is, where there are several."""
        for path in self.paths:
            for index, obs in enumerate(observations):
                self._compare(path, agents[index] if agents else None, _at(obs, path), index)

    def check_batch(self, obs: Any, agent: Any) -> None:
        """The same for one observation that lists all copies' values at each path."""
        for path in self.paths:
            values = snapshot(_at(obs, path))
            is_listed = isinstance(values, list | np.ndarray)
            for index, value in enumerate(values if is_listed else [values]):
                self._compare(path, agent, value, index)

    def _compare(self, path: Path, agent: Any, value: Any, index: int) -> None:
        content = _content(value)
        if (path, agent) not in self._first:
            self._first[path, agent] = content, reprlib.repr(value)
        first, shown = self._first[path, agent]
        if content != first:
            raise BadValue(
                index,
                f"{name_of('observation', path)} was {shown} and is now {reprlib.repr(value)}, but "
                "no network can read its space. Give it as a Discrete, a Box or a Sequence of "
                "Boxes, or drop it with gymnasium.wrappers.FilterObservation",
            )


def _at(obs: Any, path: Path) -> Any:
    """A part that is not read need not be given."""
    try:
        return follow(obs, path)
    except (LookupError, TypeError):
        return None


def _content(value: Any) -> str | bytes:
    """A form that can be compared, also of graphs, arrays and objects that change in place."""
    if isinstance(value, str):
        return value
    try:
        return pickle.dumps(snapshot(value))
    except (pickle.PicklingError, TypeError, AttributeError):
        return repr(value)
