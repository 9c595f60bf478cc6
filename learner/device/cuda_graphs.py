"""Records a gradient step as a CUDA graph, checks the recording, and replays it.

A small network on a GPU is bound by launching kernels, not by arithmetic, and a graph launches a
whole step at once. It repeats the same kernels on the same memory, so all that varies must be in
the step's arguments, which are copied into place.
"""

import logging
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from learner.device.graph_check import Snapshot, compare, varied
from rollout.batch import leaves, map_arrays

REHEARSALS = 3
# A replay is compared again after this many calls, then after its square, its cube and so on.
RECHECK_FACTOR = 16
# Each graph keeps its own memory, so further losses and shapes run plainly.
MOST_GRAPHS = 16

log = logging.getLogger("rollick")


class Recorder(Protocol):
    """Both methods run `step` once, and raise if it cannot be recorded."""

    def rehearse(self, step: Callable[[], Any]) -> Any: ...

    def record(self, step: Callable[[], Any]) -> tuple[Any, Callable[[], Any]]:
        """Its result, and a function that runs it again."""


class CudaRecorder:
    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()

    def rehearse(self, step: Callable[[], Any]) -> Any:
        """Libraries set themselves up here. A step that waits for the GPU raises."""
        self.stream.wait_stream(torch.cuda.current_stream())
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self.stream):
                return step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.current_stream().wait_stream(self.stream)

    def record(self, step: Callable[[], Any]) -> tuple[Any, Callable[[], Any]]:
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        stream, device = torch.cuda.current_stream(), torch.cuda.current_device()
        generator = torch.cuda.default_generators[device]
        random_state = generator.clone_state()
        try:
            # Another thread may be uploading a rollout meanwhile.
            with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
                result = step()
        except BaseException:
            # When ending a capture fails, torch stays on the side stream. Depending on its version,
            # the generator and the allocator also go on as if the capture were under way.
            torch.cuda.set_stream(stream)
            generator.graphsafe_set_state(random_state)
            with suppress(RuntimeError):  # torch has ended it already
                torch._C._cuda_endAllocateToPool(device, pool)
            raise

        def replay() -> Any:
            graph.replay()
            return result

        return replay(), replay


@dataclass
class _Graph:
    """`places` are the tensors from which `replay` reads its arguments."""

    places: list[Tensor]
    replay: Callable[[], Any]
    calls: int = 0
    next_check: int = RECHECK_FACTOR

    def run(self, arguments: Any) -> Any:
        torch._foreach_copy_(self.places, leaves(arguments))
        return self.replay()


class Recorded:
    """`step(loss, arguments)`, with a graph for each loss and each layout of the arguments.

    `state` gives the tensors that a step may change. After an error, or a replay that differs from
    the plain step, they are put back, `notify` is told, and all steps run plainly from then on.
    The next call overwrites a result.
    """

    def __init__(
        self,
        step: Callable[[Any, Any], Any],
        recorder: Recorder,
        state: Callable[[], list[Tensor]] = list,
        notify: Callable[[int, str], None] = log.log,
    ) -> None:
        self.step, self.recorder, self.state, self.notify = step, recorder, state, notify
        self.failed = False
        self.graphs: dict[Hashable, _Graph] = {}
        self._rehearsals: dict[Hashable, int] = {}

    def __call__(self, loss: Any, arguments: Any) -> Any:
        key = loss, _layout(arguments)
        if graph := self.graphs.get(key):
            graph.calls += 1
            if graph.calls < graph.next_check:
                return graph.run(arguments)
            graph.next_check *= RECHECK_FACTOR
        elif self.failed or len(self.graphs) >= MOST_GRAPHS:
            return self._plain(loss, arguments)
        before = Snapshot(self.state())
        try:
            return self._attempt(key, loss, arguments, before)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
        except BaseException:  # Ctrl-C saves, and must not save a trial's state
            before.restore()
            raise
        self.failed = True
        self.graphs.clear()
        before.restore()
        result = self._plain(loss, arguments)  # an error that is not the recorder's is raised here
        self.notify(
            logging.WARNING, f"The gradient step cannot be a CUDA graph, and runs slower: {cause}"
        )
        return result

    def _plain(self, loss: Any, arguments: Any) -> Any:
        """Detached, because an autograd graph from another stream that is alive breaks capture."""
        return tree_map_only(Tensor, Tensor.detach, self.step(loss, arguments))

    def _attempt(self, key: Hashable, loss: Any, arguments: Any, before: Snapshot) -> Any:
        """One step by way of the recorder: a rehearsal, or a replay that has been checked."""
        if key not in self.graphs:
            rehearsals = self._rehearsals[key] = self._rehearsals.pop(key, 0) + 1
            if len(self._rehearsals) > MOST_GRAPHS:
                del self._rehearsals[next(iter(self._rehearsals))]
            if rehearsals <= REHEARSALS:
                return self.recorder.rehearse(lambda: self._plain(loss, arguments))
            fixed = map_arrays(torch.clone, arguments)
            _, replay = self.recorder.record(lambda: self._plain(loss, fixed))
            self.graphs[key] = _Graph(leaves(fixed), replay)
            # Both the state and the arguments now differ from the recorded ones.
            self._checked(key, loss, map_arrays(varied, arguments), Snapshot(self.state()))
        return self._checked(key, loss, arguments, before)

    def _checked(self, key: Hashable, loss: Any, arguments: Any, start: Snapshot) -> Any:
        def plain() -> Any:
            copies = map_arrays(torch.clone, arguments)  # laid out in memory as the graph's are
            return self.recorder.rehearse(lambda: self._plain(loss, copies))

        return compare(plain, lambda: self.graphs[key].run(arguments), start)


def _layout(tree: Any) -> Hashable:
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype
    if isinstance(tree, dict):
        return tuple(tree), *map(_layout, tree.values())
    return tuple(map(_layout, tree)) if isinstance(tree, tuple) else None
