"""Records a gradient step as a CUDA graph, and replays it.

A small network on a GPU is bound by launching kernels, not by arithmetic, and a graph launches a
whole step at once. It repeats the same kernels on the same memory, so all that varies must be in
the step's arguments, which are copied into place.
"""

import logging
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch import Tensor

from rollout.batch import leaves, map_arrays

REHEARSALS = 3

log = logging.getLogger("rollick")


class Recorder(Protocol):
    """Both methods run `step` once, and raise RuntimeError if it cannot be recorded."""

    def rehearse(self, step: Callable[[], Any]) -> Any: ...

    def record(self, step: Callable[[], Any]) -> tuple[Any, Callable[[], Any]]:
        """Its result, and a function that runs it again."""


class CudaRecorder:
    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()

    def rehearse(self, step: Callable[[], Any]) -> Any:
        """Libraries set themselves up here. A step that waits for the GPU raises."""
        self.stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self.stream):
                return step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.current_stream().wait_stream(self.stream)

    def record(self, step: Callable[[], Any]) -> tuple[Any, Callable[[], Any]]:
        graph = torch.cuda.CUDAGraph()
        # Another thread may be uploading a shipment meanwhile.
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            result = step()

        def replay() -> Any:
            graph.replay()
            return result

        return replay(), replay


class Recorded:
    """`step(loss, arguments)`, for one `loss` and any shapes. The next call overwrites a result."""

    def __init__(self, step: Callable[[Any, Any], Any], recorder: Recorder) -> None:
        self.step, self.recorder, self.failed = step, recorder, False
        self._calls: dict[Hashable, int] = {}
        self._replays: dict[Hashable, tuple[list[Tensor], Callable[[], Any]]] = {}

    def __call__(self, loss: Any, arguments: Any) -> Any:
        tensors = leaves(arguments)
        key = tuple(tensor.shape for tensor in tensors)
        if key in self._replays:
            places, replay = self._replays[key]
            torch._foreach_copy_(places, tensors)
            return replay()
        if not self.failed:
            calls = self._calls[key] = self._calls.get(key, 0) + 1
            try:
                if calls <= REHEARSALS:
                    return self.recorder.rehearse(lambda: self.step(loss, arguments))
                fixed = map_arrays(torch.clone, arguments)
                result, replay = self.recorder.record(lambda: self.step(loss, fixed))
                self._replays[key] = leaves(fixed), replay
                return result
            except RuntimeError as error:
                self.failed = True
                log.warning("The gradient step cannot be a CUDA graph, and runs slower: %s", error)
        return self.step(loss, arguments)
