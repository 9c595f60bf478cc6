"""`workers: 0`: every call runs at once, here, where a debugger or a profiler can see it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from rollick.runtime import Role


@dataclass(eq=False)
class Done:
    value: Any


class Inline:
    workers = needed = 1

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def start(self, role: Role, build: Callable[[], Any]) -> tuple[Any, Done]:
        part = build()
        if role == "worker":
            self._stack.callback(part.close)
        return part, Done(None)

    def stop(self, handle: Any) -> None:
        """Nothing is ever lost here."""

    def explain_wait(self, waited_s: float, begun: bool) -> None:
        """Nothing is ever waited for."""

    def call(self, handle: Any, method: str, *args: Any) -> Done:
        return Done(getattr(handle, method)(*(a.value if type(a) is Done else a for a in args)))

    def call_pair(self, handle: Any, method: str, *args: Any) -> tuple[Done, Done]:
        large, small = self.call(handle, method, *args).value
        return Done(large), Done(small)

    def announce(self, learner: Any, shipment: Done) -> None:
        """Nothing overlaps here."""

    def wait(self, futures: Sequence[Done], timeout: float) -> Done:
        return futures[0]

    def get(self, future: Done) -> Any:
        return future.value


@contextmanager
def open_inline() -> Iterator[Inline]:
    """Leaves torch's threads and random state as the user's program had them."""
    with ExitStack() as stack, torch.random.fork_rng(devices=[]):
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_flush_denormal, False)
        yield Inline(stack)
