"""What the actors ask of Ray, and what to say or do while it has no room for them."""

import json
import logging
import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from policies.errors import RunError, UsageError
from rollick.config.schema import Settings
from rollick.runtime import private
from rollick.runtime.cluster import OWN_RAY
from rollick.system.process import cores

NOTICE_EVERY_S = 5.0
REPEAT_NOTICE_S = 60.0
# An autoscaler that can add a node starts to within a few of its five-second rounds.
GROWTH_TIMEOUT_S = 30.0
# The resources that an actor asks for by an option of their own.
OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
ROUNDING = 1e-6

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
    takes a CPU, or its `worker_resources`. A learner takes no CPU, or it could leave the last
    worker waiting for ever. `gpus` are those of all learners.
    """

    def __init__(self, settings: Settings, default_workers: bool) -> None:
        free, self.timeout_s = ray.available_resources(), settings.wait_timeout_s
        self.workers = self.needed = settings.all_workers
        self.learners, self.each = settings.learners, {"CPU": 1.0} | settings.worker_resources
        self._shares = OWN_RAY in os.environ or (self_started() and not settings.worker_resources)
        if self._shares:
            self.workers = self.needed = local_workers(settings)
            self.each = {"CPU": min(int(100 * free.get("CPU", 0) / self.workers) / 100, 1) or 1}
            if settings.worker_resources:
                log.info("`worker_resources` is for clusters. Here the workers share the machine.")
            if self.workers > cores():
                log.warning(
                    "%d workers share %d cores; fewer may be faster.", self.workers, cores()
                )
        if settings.worker_device == "cuda" and not self.each.get("GPU"):
            self.each["GPU"] = self._gpu_share(settings, free.get("GPU", 0))
        flexible = not self._shares and (settings.max_workers or default_workers)
        for_workers = self.each.get("GPU", 0) * (1 if flexible else self.workers)
        self.gpus = _gpus_to_reserve(settings, free.get("GPU", 0) - for_workers)
        if flexible:
            left = free | {"GPU": free.get("GPU", 0) - self.gpus}
            self.needed = max(min(self._fitting(left), self._room(), self.workers), 1)
        self._looked = self._grew = 0.0
        self._said: tuple[str, float] = "", 0.0

    def _gpu_share(self, settings: Settings, free: float) -> float:
        """On one machine, workers divide the GPUs that the learners leave. If they leave none, and
        no other job can be there, workers share the first with its learner.
        """
        spare = int(free) - (0 if _learns_on_cpu(settings) else settings.learners)
        # A sweep's trial can have only what its placement group holds.
        if self._shares and spare > 0 and not ray.util.get_current_placement_group():
            on_each = math.ceil((self.workers + settings.eval.parallel) / spare)
            return math.floor(1000 / on_each) / 1000
        if OWN_RAY not in os.environ:
            raise UsageError(
                "`worker_device` is cuda, and on a cluster a worker sees only a GPU that Ray gave "
                "it. Give each a share, as with `worker_resources.GPU` 0.25, or set it to auto."
            )
        return 0.0

    def options(self, role: str) -> dict[str, Any]:
        if role != "learner":
            custom = {name: x for name, x in self.each.items() if name not in OPTIONS}
            usual = {
                option: self.each[name] for name, option in OPTIONS.items() if name in self.each
            }
            # With a CPU, the evaluator could keep a worker waiting for ever.
            return usual | {"resources": custom} | ({"num_cpus": 0} if role == "evaluator" else {})
        if self.gpus:
            return {"num_cpus": 0, "num_gpus": 1}
        # The driver's node stays, where others may be spot machines.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        return {"num_cpus": 0, "scheduling_strategy": here}

    def explain_wait(self, waited_s: float, begun: bool, placed: int, learners_placed: int) -> None:
        """Logs what the cluster lacks, or gives up. `placed` workers have a process already."""
        now = time.monotonic()
        if waited_s < NOTICE_EVERY_S or now - self._looked < NOTICE_EVERY_S:
            return
        self._looked, has, free = now, ray.cluster_resources(), ray.available_resources()
        workers = 1 if begun else self.needed
        if self._shares or (placed >= workers and learners_placed >= self.gpus):
            return  # they are on their way
        needs = {"CPU": 0.0, "GPU": 0.0} | {name: workers * x for name, x in self.each.items()}
        needs["GPU"] += self.gpus
        are_free = " and ".join(f"{free.get(name, 0):g}" for name in needs)
        state = (
            f"The run needs {_listed(needs, needs)}. The cluster has {_listed(needs, has)}, "
            f"of which {are_free} are free"
        )
        lacking = [name for name, amount in needs.items() if amount > has.get(name, 0) + ROUNDING]
        if not lacking and (room := self._room()) < workers:
            state += (
                f". Its nodes can hold {room} workers with {_listed(self.each, self.each)} each"
            )
            lacking = ["larger nodes"]
        if growing := _is_growing():
            self._grew = now
        if lacking and not begun and min(waited_s, now - self._grew) > GROWTH_TIMEOUT_S:
            fix = "Lower `workers`" + ("" if self.each == {"CPU": 1} else " or `worker_resources`")
            if self.gpus > has.get("GPU", 0):
                fix = "Set `device` to auto" + (", lower `learners`" if self.learners > 1 else "")
            raise UsageError(f"{state}, and it is not growing. {fix}, or add nodes.")
        if waited_s > self.timeout_s:
            raise RunError(f"{state}. No room came within `wait_timeout_s`, {self.timeout_s:g} s.")
        if growing:
            state += "; nodes are starting"
        if state != self._said[0] or now - self._said[1] > REPEAT_NOTICE_S:
            self._said = state, now
            log.info("Waiting. %s.", state)

    def _fitting(self, resources: Mapping[str, float]) -> int:
        counts = (resources.get(name, 0) / x + ROUNDING for name, x in self.each.items() if x)
        return int(min(counts, default=self.workers))

    def _room(self) -> int:
        """How many workers the nodes could hold if they were empty. None spans two nodes."""
        return sum(self._fitting(node["Resources"]) for node in ray.nodes() if node["Alive"])


def _listed(names: Iterable[str], amounts: Mapping[str, float]) -> str:
    units = {"CPU": "CPUs", "GPU": "GPUs", "memory": "bytes of memory"}
    return " and ".join(f"{amounts.get(n, 0):g} {units.get(n, f'of `{n}`')}" for n in names)


def _learns_on_cpu(settings: Settings) -> bool:
    return settings.device == "cpu" or settings.backend == "compiled"


def _gpus_to_reserve(settings: Settings, free: float) -> int:
    """Goes by Ray's count of GPUs. The learner itself finds out whether it can use one."""
    listed, learners = ray.cluster_resources().get("GPU", 0), settings.learners
    if settings.device == "cuda":
        if self_started() and learners > max(listed, 1):
            raise UsageError(
                f"{learners} `learners` need a GPU each, and Ray finds {listed:g} on this machine. "
                "Lower `learners`, or set `device` to cpu."
            )
        return learners if listed or not self_started() else 0  # a cluster may still grow them
    if _learns_on_cpu(settings) or not listed:
        return 0
    if free >= learners:
        return learners
    if learners == 1:
        log.info("No GPU is free for the learner.")
    else:
        log.warning(
            "%d `learners` need a GPU each, and %d are free. They use CPUs.", learners, max(free, 0)
        )
    return 0


def self_started() -> bool:
    node = private.find(GLOBAL_NODE)
    return bool(node and node.head)


def session_folder() -> Path:
    """Ray's temporary folder on this node."""
    return Path(private.find(GLOBAL_NODE).get_session_dir_path())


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
