"""Tunes a process's memory and threads. Only `let_threads_sleep` runs in a user's program."""

import ctypes
import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES = 2**29
# A fiftieth of OpenMP's own default.
SPINS = 6000


def keep_freed_memory() -> None:
    """Each step frees what the next one allocates. Handing that back to the kernel, and faulting
    it in again, takes a third of a CNN's time.
    """
    if sys.platform == "linux":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, KEPT_BYTES)


def let_threads_sleep() -> None:
    """By default torch's threads spin while they wait for each other. If another program holds one
    of their cores, learning is then tens of times slower. Waking a thread for every operation can
    double a step's time, so they spin briefly first. This must come before torch's import.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))


@contextmanager
def starting_patient_threads() -> Iterator[None]:
    """Threads that start in here do not push another off its core when they wake.

    Gloo's would displace the thread that holds its lock, and then spin on that lock. Where cores
    are short, that makes a small all-reduce six times slower.
    """
    changed = False
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # a sandbox may refuse
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def import_quickly(*modules: str) -> None:
    """Imports with the garbage collector off, as that makes many objects and no garbage.

    It saves a fifth of the import's time, counting the exit.
    """
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
        gc.freeze()
    finally:
        gc.enable()


def import_torch() -> None:
    let_threads_sleep()
    import_quickly("torch")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
