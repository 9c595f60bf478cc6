"""The calls of `call_envs` that a new environment must get, without those that later ones undo.

With drawn arguments every episode has a new environment, so a list that only grew would take
quadratic time. Nothing says whether a method sets a value or adds to it, so that is tried.
"""

import hashlib
import io
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle

from rollout.envs.copies import unwrapped

# A method of the environments, by its name, with arguments.
Call = tuple[str, tuple[Any, ...]]
# A digest of each attribute, by its layer and name.
State = dict[tuple[int, str], bytes]
# Which calls of a method may replace each other: all, or those with the same text arguments, the
# same arguments but the last, as in `set_weight(3, 0.5)`, or the same keys in their dicts.
SUBJECTS: tuple[Callable[[tuple[Any, ...]], Hashable], ...] = (
    lambda args: (),
    lambda args: tuple(one for one in args if isinstance(one, str)),
    lambda args: repr(args[:-1]),
    lambda args: repr([list(one) for one in args if isinstance(one, dict)]),
)
# These cannot be pickled, and hold nothing of a simulation.
STATELESS = io.IOBase, type(threading.Lock()), type(threading.RLock())


class _Unreadable(Exception):
    pass


def shortened(
    calls: Sequence[Call], new_env: Callable[[], Any], send: Callable[[Any, Call], Any]
) -> list[Call]:
    """Fewer calls that change a new environment's attributes exactly as all `calls` do.

    A method that changes no attribute may act outside Python, so all its calls stay. So do all
    calls where an attribute cannot be read, as a connection to a simulator cannot.
    """

    def changes(tried: Sequence[Call], visible: set[str]) -> State:
        """Adds to `visible` the methods that it sees change something."""
        start = _state(env := new_env())
        for call in tried:
            before = None if call[0] in visible else _state(env)
            send(env, call)
            if before is not None and before != _state(env):
                visible.add(call[0])
        end = _state(env)
        return {key: end.get(key, b"") for key in start | end if start.get(key) != end.get(key)}

    methods: set[str] = set()
    try:
        wanted, kept = changes(calls, methods), list(calls)
    except _Unreadable:
        return list(calls)
    for method in sorted(methods):
        for subject in SUBJECTS:
            fewer = _latest(kept, method, subject)
            with suppress(Exception):  # a call may need one that was left out
                if len(fewer) < len(kept) and changes(fewer, set(methods)) == wanted:
                    kept = fewer
                    break
    return kept


def _latest(
    calls: Sequence[Call], method: str, subject: Callable[[tuple[Any, ...]], Hashable]
) -> list[Call]:
    """Of the calls of `method`, only the last on each subject."""
    last = {subject(args): at for at, (name, args) in enumerate(calls) if name == method}
    places = set(last.values())
    return [call for at, call in enumerate(calls) if call[0] != method or at in places]


def _state(env: Any) -> State:
    layers, state = unwrapped(env), {}
    for depth, layer in enumerate(layers):
        for name, value in getattr(layer, "__dict__", {}).items():
            if isinstance(value, STATELESS) or any(value is other for other in layers):
                continue
            try:
                state[depth, name] = hashlib.sha256(cloudpickle.dumps(value)).digest()
            except Exception as error:
                raise _Unreadable from error
    return state
