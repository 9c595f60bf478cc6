"""Decides where the learner computes. Only its own process can tell whether a GPU works."""

import logging
import os
import warnings
from typing import NamedTuple

import torch

from policies.errors import UsageError


class Device(NamedTuple):
    """`notice` is the log level and the message that tell the user of the choice."""

    name: str
    notice: tuple[int, str]


def choose_device(asked: str) -> Device:
    """`asked` is the setting `device`. `auto` takes a GPU only if a kernel has run on it."""
    if asked == "cpu":
        return Device("cpu", (logging.INFO, "The learner computes on the CPU."))
    if (obstacle := _obstacle()) is None:
        name = torch.cuda.get_device_name()
        return Device("cuda", (logging.INFO, f"The learner computes on the GPU, {name}."))
    level, why = obstacle
    if asked == "cuda":
        raise UsageError(f"`device` is cuda, but {why}. Set it to auto or cpu.")
    return Device("cpu", (level, f"The learner computes on the CPU, because {why}."))


def refuse_idle_gpu(node: str) -> None:
    """For a learner that holds a cluster's GPU, which is paid for whether or not it works."""
    if obstacle := _obstacle():
        raise UsageError(
            f"Ray gave the learner a GPU on the node {node}, but {obstacle[1]}. Install a torch "
            "with CUDA there, and put the driver's libraries on LD_LIBRARY_PATH (on GKE, "
            "/usr/local/nvidia/lib64). To train without the GPU, set `device` to cpu."
        )


def _obstacle() -> tuple[int, str] | None:
    """Why no GPU can be used, if so. A GPU that is there and does not work is worth a warning."""
    with warnings.catch_warnings(record=True) as caught:  # torch tells of an old driver in one
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            if not torch.backends.cuda.is_built():
                return logging.INFO, "this build of torch has no CUDA, and so finds no GPU"
            if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
                return logging.INFO, "no GPU is assigned to it (CUDA_VISIBLE_DEVICES is empty)"
            if not caught:
                return logging.INFO, "torch finds no GPU"
            return logging.WARNING, f"torch cannot use the GPU: {_gist(caught[0].message)}"
        try:
            square = torch.ones(8, 8, device="cuda")
            (square @ square).sum().item()
        except Exception as error:
            return logging.WARNING, f"torch {torch.__version__} fails on the GPU: {_gist(error)}"
    return None


def _gist(problem: object) -> str:
    return str(problem).strip().partition("\n")[0].partition(" (Triggered")[0].rstrip(".")
