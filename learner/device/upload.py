"""Brings rollouts to the learner's device. Images travel as bytes."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from rollout.batch import MultiAgentBatch, Rollout, join, leaves, map_arrays

# A staged rollout that is this many versions old was dropped on its way.
FORGOTTEN_AFTER = 64


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU waits neither for the GPU nor for its own end."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class Uploader:
    """Another thread may `stage` a rollout while the learner is busy with the ones before.

    A learner on the CPU has nothing to upload, and so never `stages`.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.stages = device, device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._staged: dict[tuple[Hashable, int], tuple[int, MultiAgentBatch]] = {}

    def stage(self, rollout: Rollout) -> None:
        if not self.stages:
            return
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            rows = self._upload(rollout)
        self._staged[rollout.source, rollout.serial] = rollout.version, rows

    def joined(self, rollouts: Sequence[Rollout]) -> MultiAgentBatch:
        """The rollouts side by side, in new tensors."""
        if isinstance(rollouts[0].rows.live, Tensor):  # they were gathered on a device
            rows = [map_arrays(lambda t: t.to(self.device), one.rows) for one in rollouts]
            return map_arrays(lambda *tensors: torch.cat(tensors, dim=1), *rows)
        if self._stream is None and not self._staged:
            return map_arrays(lambda a: torch.from_numpy(a).to(self.device), join(rollouts))
        found = [self._staged.pop((one.source, one.serial), None) for one in rollouts]
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
            for tensor in (tensor for staged in found if staged for tensor in leaves(staged[1])):
                tensor.record_stream(torch.cuda.current_stream())
        last = rollouts[-1]
        for (source, serial), (version, _) in list(self._staged.items()):
            late = source == last.source and serial <= last.serial
            if late or version < last.version - FORGOTTEN_AFTER:
                del self._staged[source, serial]
        pairs = zip(rollouts, found, strict=True)
        rows = [staged[1] if staged else self._upload(rollout) for rollout, staged in pairs]
        return map_arrays(lambda *tensors: torch.cat(tensors, dim=1), *rows)

    def _upload(self, rollout: Rollout) -> MultiAgentBatch:
        def upload(array: np.ndarray) -> Tensor:
            dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
            host = torch.empty(array.shape, dtype=dtype, pin_memory=self._stream is not None)
            host.numpy()[...] = array
            return host.to(self.device, non_blocking=True)

        return map_arrays(upload, rollout.rows)
