"""`workers: 0`: every call runs at once, here, where a debugger or a profiler can see it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from rollick.runtime import Role
from rollick.runtime.capacity import explaining_out_of_memory
from rollout.process_state import ProcessState

Learner = TypeVar("Learner")


@dataclass(eq=False)
class Done:
    value: Any


class Inline:
    """Gives the learner separate random generators and torch modes. A worker keeps its own."""

    workers = needed = 1

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._learner = stack, None
        self._learners_state = ProcessState(ours=True)

    def start(self, role: Role, build: Callable[[], Any]) -> tuple[Any, Done]:
        if role == "worker":
            part = build()
            self._stack.callback(part.close)
        else:
            with self._learners_state:
                part = self._learner = build()
        return part, Done(None)

    def stop(self, handle: Any) -> None:
        """Does nothing, because no actor is lost in this process."""

    def explain_wait(self, waited_s: float, begun: bool) -> None:
        """Does nothing, because every call is done when it returns."""

    def call(self, handle: Any, method: str, *args: Any) -> Done:
        values = [arg.value if type(arg) is Done else arg for arg in args]
        is_learner = handle is self._learner
        with (
            explaining_out_of_memory("learner" if is_learner else "worker"),
            self._learners_state if is_learner else nullcontext(),
        ):
            return Done(getattr(handle, method)(*values))

    def call_pair(self, handle: Any, method: str, *args: Any) -> tuple[Done, Done]:
        large, small = self.call(handle, method, *args).value
        return Done(large), Done(small)

    def announce(self, learner: Any, rollout: Done) -> None:
        """Does nothing, because gathering and learning do not overlap in one process."""

    def wait(self, futures: Sequence[Done], timeout: float) -> Done:
        return futures[0]

    def get(self, future: Done) -> Any:
        return future.value


@contextmanager
def open_inline() -> Iterator[Inline]:
    with ExitStack() as stack:
        yield Inline(stack)


def learner_apart(build: Callable[[], Learner], seed: int) -> Learner:
    """Builds a learner for a user's loop, which leaves the caller's process state alone.

    Its random numbers follow from `seed` and its progress, so a restored learner draws the same.
    """
    state = ProcessState(ours=True)
    with state:
        learner = build()
    for name in ("learn", "compute_gradients", "apply_gradients"):
        setattr(learner, name, partial(_call_apart, state, seed, getattr(learner, name)))
    return learner


def _call_apart(state: ProcessState, seed: int, method: Any, *args: Any, **kwargs: Any) -> Any:
    learner = method.__self__
    with state:
        own_seed = hash((seed, learner.steps, learner.updates)) % 2**63
        torch.default_generator.manual_seed(own_seed)
        if learner.device.type == "cuda":
            torch.cuda.manual_seed(own_seed)
        return method(*args, **kwargs)
