"""The actors. Each builds a worker or a learner in its own process and passes calls on."""

import logging
import os
import socket
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from policies.errors import RunError, UsageError
from rollick.code import shipping
from rollick.runtime import Lost, Role, explaining_exits
from rollick.runtime.capacity import explaining_out_of_memory
from rollick.runtime.cluster import OWN_RAY, hide_gpus_of_others, leave_ending_to_ray
from rollick.runtime.learner_group import Rendezvous
from rollick.runtime.packing import packed, unpacked
from rollick.runtime.placement import session_folder
from rollick.system.process import import_torch, keep_freed_memory

WORKER_NICENESS = 5


def lacks_module(who: str, node: str, module: str) -> UsageError:
    return UsageError(
        f"{who} on the node {node} cannot import {module!r}. Install it on every node, or ship it "
        "with `ray job submit --working-dir`."
    )


def _misses_gpu(error: Exception) -> bool:
    is_hidden = OWN_RAY not in os.environ and not ray.get_gpu_ids()
    return is_hidden and "No CUDA GPUs are available" in str(error)


class Host:
    role: Role
    part: Any = None

    def build(self, bundle: shipping.Bundle, recipe: bytes) -> None:
        with explaining_exits(self.role), self._naming_node():
            self._build(bundle, recipe)

    def _build(self, bundle: shipping.Bundle, recipe: bytes) -> None:
        leave_ending_to_ray()
        shipping.unbundle(bundle, session_folder())
        import_torch()
        import torch

        torch.set_num_threads(1)
        self._prepare()
        self.part = cloudpickle.loads(recipe)()
        keep_freed_memory()
        if self.role != "learner" and hasattr(os, "nice"):
            os.nice(WORKER_NICENESS)  # where cores are short, the learner goes first

    def _prepare(self) -> None:
        """Runs once torch is imported, and before any of the user's code."""

    def call(self, method: str, *args: Any) -> Any:
        with explaining_exits(self.role), explaining_out_of_memory(self.role), self._naming_node():
            return getattr(self.part, method)(*map(unpacked, args))

    @contextmanager
    def _naming_node(self) -> Iterator[None]:
        """The driver had the same code running, so what is missing is missing on this node."""
        try:
            yield
        except Exception as error:
            node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
            cause: BaseException | None = error
            while cause and not isinstance(cause, ImportError | FileNotFoundError):
                cause = cause.__cause__ or cause.__context__
            if isinstance(cause, ModuleNotFoundError) and cause.name:
                raise lacks_module(f"The {self.role}", node, cause.name) from None
            if isinstance(cause, ImportError):
                raise UsageError(
                    f"The {self.role} on the node {node} fails to import: {cause}"
                ) from None
            if self.role != "learner" and _misses_gpu(error):
                raise UsageError(
                    f"{error}\nOn a cluster, a worker sees only a GPU that Ray gave it. Give each "
                    "a share, as with `worker_resources.GPU` 0.25."
                ) from None
            if cause and OWN_RAY not in os.environ:
                raise RunError(
                    f"{error}\nThis was on the node {node}. If the file is the environment's, name "
                    "it in `env_files`, and open it by a relative path."
                ) from None
            raise

    @ray.method(num_returns=2)
    def call_pair(self, method: str, *args: Any) -> Any:
        large, small = self.call(method, *args)
        return packed(large), packed(small)


# These names show in Ray's dashboard and logs, and in `ps`.


class Worker(Host):
    role: Role = "worker"

    def __init__(self) -> None:
        if OWN_RAY not in os.environ:
            hide_gpus_of_others()

    def call(self, method: str, *args: Any) -> Any:
        if method == "close" and self.part is None:  # its build has failed
            return None
        return super().call(method, *args)


class Evaluator(Worker):
    role = "evaluator"


class Learner(Host):
    role = "learner"

    def __init__(self, learners: int = 1) -> None:
        self._staging = ThreadPoolExecutor(1)
        self._staging_error: Exception | None = None
        self._rendezvous = Rendezvous()
        self._failure: Exception | None = None
        if learners > 1 or OWN_RAY not in os.environ:
            hide_gpus_of_others()

    def _prepare(self) -> None:
        if ray.get_gpu_ids() and OWN_RAY not in os.environ:
            from learner.device.choice import refuse_idle_gpu

            refuse_idle_gpu(socket.gethostname())

    def call(self, method: str, *args: Any) -> Any:
        if self._staging_error and self.part.uploader.stages:
            self.part.uploader.stages = False
            message = f"Uploading to the GPU in advance failed, and is off: {self._staging_error}"
            self.part.notices.append((logging.WARNING, message))
        if method == "listen":
            return self._rendezvous.listen()
        if method == "join" or (self.part and self.part.group):
            return self._call_in_group(method, *args)
        return super().call(method, *args)

    def _call_in_group(self, method: str, *args: Any) -> Any:
        """After a failure it takes no batch, which the others would mistake for the last."""
        from policies.data_parallel import PeerLost

        if self._failure:
            raise self._failure
        try:
            if method == "join":
                config = self.part.config
                place = config.share.rank, config.share.learners, self.part.device
                self._rendezvous.join(args[0], *place, config.peer_timeout_s)
                args = ()
            return super().call(method, *args)
        except PeerLost as error:
            self._failure = Lost(str(error))
            raise self._failure from None
        except Exception as error:
            self._failure = error
            raise

    def expect(self, rollouts: list[Any]) -> None:
        """Uploads each rollout as soon as it exists, if the learner computes on a GPU."""
        if not (self.part and self.part.uploader.stages):
            return
        for rollout in rollouts:
            rollout.future().add_done_callback(lambda f: self._staging.submit(self._stage, f))

    def _stage(self, arrived: Future[Any]) -> None:
        try:
            self.part.stage(unpacked(arrived.result()))
        except RayError:
            pass  # the worker failed or was lost, which the driver learns from its RolloutStats
        except Exception as error:
            self._staging_error = error
