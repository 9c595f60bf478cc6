"""Where the workers and the learner live: in Ray actors, or in this process.

This package is the only one that imports Ray.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

Handle = Any
Future = Any
Role = Literal["worker", "learner"]


class Runtime(Protocol):
    """Calls on one handle run in order. A future given as an argument arrives as its value."""

    def start(self, role: Role, build: Callable[[], Any]) -> Handle: ...

    def await_started(self) -> None: ...

    def call(self, handle: Handle, method: str, *args: Any) -> Future: ...

    def call_pair(self, handle: Handle, method: str, *args: Any) -> tuple[Future, Future]:
        """For a method that returns a large value to pass on, and a small one to read."""

    def wait(self, futures: Sequence[Future], timeout: float) -> Future | None:
        """The first of `futures` that is done, or None after `timeout` seconds."""

    def get(self, future: Future) -> Any: ...


def open_runtime(workers: int, address: str | None, device: str) -> AbstractContextManager[Runtime]:
    """On the way out, workers close their environments and every actor ends."""
    if workers == 0:
        from rollick.runtime.inline import open_inline

        return open_inline()
    from rollick.runtime.actors import open_actors

    return open_actors(workers, address, device)
