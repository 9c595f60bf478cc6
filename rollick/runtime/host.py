"""The actors. Each builds a worker or a learner in its own process and passes calls on."""

import logging
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from policies.errors import UsageError
from rollick.loading import user_code
from rollick.runtime import Role, explaining_exits
from rollick.runtime.cluster import OWN_RAY
from rollick.runtime.process import import_torch, keep_freed_memory
from rollick.training.capacity import explaining_out_of_memory

WORKER_NICENESS = 5


class Host:
    role: Role
    part: Any = None

    def build(self, code: tuple[list[str], user_code.Bundle], packed: bytes) -> None:
        """`code` is the driver's import path, and the user's files."""
        user_code.unbundle(code[1])
        sys.path += [path for path in code[0] if path not in sys.path]
        import_torch()
        import torch

        torch.set_num_threads(1)
        try:
            with explaining_exits(self.role):
                self.part = cloudpickle.loads(packed)()
        except ModuleNotFoundError as error:
            raise UsageError(
                f"A {self.role} cannot import {error.name!r}. Install it on every node, or ship it "
                "with `ray job submit --working-dir`."
            ) from None
        keep_freed_memory()
        if self.role == "worker" and hasattr(os, "nice"):
            os.nice(WORKER_NICENESS)  # where cores are short, the learner goes first

    def call(self, method: str, *args: Any) -> Any:
        with explaining_exits(self.role), explaining_out_of_memory(self.role):
            return getattr(self.part, method)(*args)

    @ray.method(num_returns=2)
    def call_pair(self, method: str, *args: Any) -> Any:
        return self.call(method, *args)


# These names show in Ray's dashboard and logs, and in `ps`.


class Worker(Host):
    role = "worker"

    def call(self, method: str, *args: Any) -> Any:
        if method == "close" and self.part is None:  # its build has failed
            return None
        return super().call(method, *args)


class Learner(Host):
    role = "learner"

    def __init__(self) -> None:
        self._staging = ThreadPoolExecutor(1)
        self._staging_error: Exception | None = None
        # Ray leaves every GPU visible, also those that it has given to other jobs.
        if not ray.get_gpu_ids() and OWN_RAY not in os.environ:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""

    def call(self, method: str, *args: Any) -> Any:
        if self._staging_error and self.part.uploader.stages:
            self.part.uploader.stages = False
            message = f"Uploading to the GPU in advance failed, and is off: {self._staging_error}"
            self.part.notices.append((logging.WARNING, message))
        return super().call(method, *args)

    def expect(self, rollouts: list[Any]) -> None:
        """Uploads each rollout as soon as it exists, if the learner computes on a GPU."""
        if not (self.part and self.part.uploader.stages):
            return
        for rollout in rollouts:
            rollout.future().add_done_callback(lambda f: self._staging.submit(self._stage, f))

    def _stage(self, arrived: Future[Any]) -> None:
        try:
            self.part.stage(arrived.result())
        except RayError:
            pass  # the worker failed or was lost, which the driver learns from its RolloutStats
        except Exception as error:
            self._staging_error = error
