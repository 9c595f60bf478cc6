"""Where the workers and the learner live: in Ray actors, or in this process.

Training reaches Ray only through this package.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Literal, Protocol

from policies.errors import RunError
from rollick.output import endings
from rollick.runtime.head_start import server

if TYPE_CHECKING:  # the command line imports this package before it needs the settings
    from rollick.config.schema import Settings

Handle = Any
Future = Any
Role = Literal["worker", "evaluator", "learner"]

# The driver waits at most this long at a time, so that it notices a signal.
POLL_S = 0.2


class Lost(RunError):
    """A call has no result: its actor died, or else one of its arguments was lost."""

    def __init__(self, message: str, actor_died: bool = True) -> None:
        super().__init__(message)
        self.actor_died = actor_died


@contextmanager
def explaining_exits(role: Role) -> Iterator[None]:
    """Turns a `sys.exit` in an actor into an error that names its place, which Ray would not.

    A worker is then replaced. The learner stays alive, so that its state can be saved.
    """
    try:
        yield
    except Exception:
        raise
    except BaseException as error:
        if hasattr(error, "ray_terminate_msg"):  # Ray raises this on SIGTERM
            raise
        message = f"In the {role}, {endings.describe(error)}."
        raise (Lost(message) if role != "learner" else RunError(message)) from None


class Runtime(Protocol):
    """Calls on one handle run in order. A future given as an argument arrives as its value.

    `workers` is how many to ask for, and `needed` how many of them a run begins with.
    """

    workers: int
    needed: int

    def start(self, role: Role, build: Callable[[], Any]) -> tuple[Handle, Future]:
        """Starts an actor. The future is done once `build` has run in it."""

    def stop(self, handle: Handle) -> None: ...

    def explain_wait(self, waited_s: float, begun: bool) -> None:
        """Logs which resources an idle run is waiting for, or raises if none will come."""

    def call(self, handle: Handle, method: str, *args: Any) -> Future: ...

    def call_pair(self, handle: Handle, method: str, *args: Any) -> tuple[Future, Future]:
        """Calls a method that returns a large value to pass on, and a small one to read."""

    def announce(self, learner: Handle, rollout: Future) -> None:
        """Lets a learner on a GPU upload a rollout while it is busy with earlier ones."""

    def wait(self, futures: Sequence[Future], timeout: float) -> Future | None:
        """The first of `futures` that is done, or None after `timeout` seconds."""

    def get(self, future: Future) -> Any: ...


def open_runtime(settings: "Settings", default_workers: bool) -> AbstractContextManager[Runtime]:
    """On the way out, workers close their environments and every actor ends."""
    if settings.workers == 0:
        from rollick.runtime.inline import open_inline

        server.stop()
        return open_inline()
    from rollick.runtime.actors import open_actors

    return open_actors(settings, default_workers)
