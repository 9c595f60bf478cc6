"""What the actors ask of Ray, and what to say or do while it has no room for them."""

import json
import logging
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from policies.errors import RunError, UsageError
from rollick.config.schema import Settings
from rollick.runtime import private
from rollick.runtime.process import cores

NOTICE_EVERY_S = 5.0
REPEAT_NOTICE_S = 60.0
# An autoscaler that can add a node starts to within a few of its five-second rounds.
GROWTH_TIMEOUT_S = 30.0

# Ray's private names are looked up on import, so that a missing one is found before a run starts.
GLOBAL_NODE = "ray._private.worker._global_node"
private.find(GLOBAL_NODE)
STATUS_KEY = private.find("ray._private.ray_constants.DEBUG_AUTOSCALING_STATUS")
get_cluster_status = private.find("ray.autoscaler.v2.sdk.get_cluster_status")
is_autoscaler_v2 = private.find("ray.autoscaler.v2.utils.is_autoscaler_v2")
internal_kv_get = private.find("ray.experimental.internal_kv._internal_kv_get")

log = logging.getLogger("rollick")


class Placement:
    """On a Ray that this program started, workers simply share the machine. On a cluster each
    takes a CPU. The learner takes none, or it could leave the last worker waiting for ever.
    """

    def __init__(self, settings: Settings, default_workers: bool) -> None:
        free, self.timeout_s = ray.available_resources(), settings.wait_timeout_s
        self.workers = self.needed = settings.all_workers
        self.cpus = 1.0
        if self_started():
            self.workers = self.needed = local_workers(settings)
            self.cpus = min(int(100 * free.get("CPU", 0) / self.workers) / 100, 1) or 1
            if self.workers > cores():
                log.warning(
                    "%d workers share %d cores; fewer may be faster.", self.workers, cores()
                )
        elif settings.max_workers or default_workers:
            self.needed = min(max(int(free.get("CPU", 0)), 1), self.workers)
        self.gpus = _gpus_to_reserve(settings.device, free)
        self._looked = self._grew = 0.0
        self._said: tuple[str, float] = "", 0.0

    def options(self, role: str) -> dict[str, Any]:
        if role == "worker":
            return {"num_cpus": self.cpus}
        if self.gpus:
            return {"num_cpus": 0, "num_gpus": 1}
        # The driver's node stays, where others may be spot machines.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        return {"num_cpus": 0, "scheduling_strategy": here}

    def explain_wait(self, waited_s: float, begun: bool, placed: int, learner_placed: bool) -> None:
        """Logs what the cluster lacks, or gives up. `placed` workers have a process already."""
        now = time.monotonic()
        if waited_s < NOTICE_EVERY_S or now - self._looked < NOTICE_EVERY_S:
            return
        self._looked, has, free = now, ray.cluster_resources(), ray.available_resources()
        workers = 1 if begun else self.needed
        cpus = max(workers - placed, 0) * self.cpus
        gpus = 0 if learner_placed else self.gpus
        if self_started() or not (cpus or gpus):
            return  # they are on their way
        state = (
            f"The run needs {workers * self.cpus:g} CPUs and {self.gpus} GPUs. The cluster has "
            f"{has.get('CPU', 0):g} CPUs and {has.get('GPU', 0):g} GPUs, of which "
            f"{free.get('CPU', 0):g} and {free.get('GPU', 0):g} are free"
        )
        if growing := _is_growing():
            self._grew = now
        too_small = workers * self.cpus > has.get("CPU", 0) or self.gpus > has.get("GPU", 0)
        if too_small and not begun and min(waited_s, now - self._grew) > GROWTH_TIMEOUT_S:
            fix = "Set `device` to auto" if self.gpus > has.get("GPU", 0) else "Lower `workers`"
            raise UsageError(f"{state}, and it is not growing. {fix}, or add nodes.")
        if waited_s > self.timeout_s:
            raise RunError(f"{state}. No room came within `wait_timeout_s`, {self.timeout_s:g} s.")
        if growing:
            state += "; nodes are starting"
        if state != self._said[0] or now - self._said[1] > REPEAT_NOTICE_S:
            self._said = state, now
            log.info("Waiting. %s.", state)


def _gpus_to_reserve(device: str, free: dict[str, float]) -> int:
    """Goes by Ray's count of GPUs. The learner itself finds out whether it can use one."""
    listed = bool(ray.cluster_resources().get("GPU"))
    if device == "cuda":
        return int(listed or not self_started())  # a cluster may still grow one
    if device == "cpu" or not listed:
        return 0
    if free.get("GPU", 0) < 1:
        log.info("No GPU is free for the learner.")
        return 0
    return 1


def self_started() -> bool:
    node = private.find(GLOBAL_NODE)
    return bool(node and node.head)


def local_workers(settings: Settings) -> int:
    """One machine does not grow, so there `max_workers` gives at most one worker a core."""
    return min(settings.max_workers, cores()) if settings.max_workers else settings.workers


def _is_growing() -> bool:
    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        return bool(status.pending_nodes or status.pending_launches)
    status = json.loads(internal_kv_get(STATUS_KEY) or "{}")
    report = status.get("autoscaler_report", {})
    return bool(report.get("pending_nodes") or report.get("pending_launches"))
