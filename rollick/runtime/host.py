"""The actors. Each builds a worker or a learner in its own process and passes calls on."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import cloudpickle

from policies.errors import UsageError
from rollick import user_code
from rollick.process import import_torch, keep_freed_memory
from rollick.runtime import Role

WORKER_NICENESS = 5


class Host:
    role: Role
    part: Any

    def build(self, code: tuple[list[str], user_code.Bundle], packed: bytes) -> None:
        """`code` is the driver's import path, and the user's files."""
        user_code.unbundle(code[1])
        sys.path += [path for path in code[0] if path not in sys.path]
        import_torch()
        import torch

        torch.set_num_threads(1)
        try:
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
        return getattr(self.part, method)(*args)

    @ray.method(num_returns=2)
    def call_pair(self, method: str, *args: Any) -> Any:
        return self.call(method, *args)


# These names show in Ray's dashboard and logs, and in `ps`.


class Worker(Host):
    role = "worker"


class Learner(Host):
    role = "learner"

    def __init__(self) -> None:
        self._staging = ThreadPoolExecutor(1)

    def expect(self, shipments: list[Any]) -> None:
        """Has each uploaded as soon as it exists. One that is lost is missed only by `learn`."""
        for shipment in shipments:
            shipment.future().add_done_callback(
                lambda done: self._staging.submit(lambda: self.part.stage(done.result()))
            )
