"""Refuses a run that cannot fit in memory, before anything large is allocated.

Every size here is a lower bound, so nothing is refused that could have run.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from policies.config import NAMED_MODULES, ModelConfig
from policies.errors import RunError, UsageError
from policies.parts import Part
from policies.spec import EnvSpec
from rollick.config.reward_schema import GailSettings, NoveltySettings
from rollick.config.schema import OnPolicySettings, RewardedSettings, Settings

# A weight, Adam's two moments, and the gradient both in pieces and flat.
TRAINED_COPIES = 5
# A weight, and its copy in the vector that travels to the workers.
ACTING_COPIES = 2
# By cgroup version: the folder, the limit, the usage, and the prefix of the statistics.
CGROUP_V1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
CGROUP_V2 = "", "memory.max", "memory.current", ""
# torch raises a plain RuntimeError for most failed allocations.
OUT_OF_MEMORY = "DefaultCPUAllocator", "out of memory", "_ALLOC_FAILED", "std::bad_alloc"
ROLLOUT_FIX = "`envs_per_worker` or `unroll`"


class Need(NamedTuple):
    """The bytes that `what` takes, and what to `lower` so that it takes fewer."""

    nbytes: int
    what: str
    lower: str


class Room(NamedTuple):
    nbytes: int
    where: str

    def after(self, needs: Sequence[Need]) -> "Room":
        """What is left beside `needs`. They are refused if they do not fit."""
        total = sum(need.nbytes for need in needs)
        if total > self.nbytes:
            most = max(needs)
            raise UsageError(
                f"The run needs at least {total / 1e9:,.1f} GB of memory, and "
                f"{self.nbytes / 1e9:,.1f} GB is free {self.where}. {most.what} takes "
                f"{most.nbytes / 1e9:,.1f} GB of that. Lower {most.lower}."
            )
        return self._replace(nbytes=self.nbytes - total)


def room_on(device: str) -> Room:
    if device != "cuda":
        return host_room()
    import torch

    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return Room(torch.cuda.mem_get_info()[0] + cached, "on the GPU")


def host_room(root: Path = Path("/")) -> Room:
    """The free memory of this machine, or of this process's container if that is less."""
    import psutil

    rooms = [Room(psutil.virtual_memory().available, "on this machine")]
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, own = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, prefix = CGROUP_V1 if controllers else CGROUP_V2
        # Any group above may hold the limit, and a container may see only its own, as the root.
        for group in (path := Path(own.lstrip("/")), *path.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            try:
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
            except (OSError, ValueError):  # it is not there, or its limit is "max"
                continue
            free += _file_cache(folder / "memory.stat", prefix)
            rooms.append(Room(max(free, 0), "within the container's limit"))
    return min(rooms)


def _file_cache(statistics: Path, prefix: str) -> int:
    """A cgroup counts cached files as used, although the kernel gives them up on demand."""
    lines = statistics.read_text().splitlines() if statistics.exists() else []
    names = f"{prefix}active_file", f"{prefix}inactive_file"
    return sum(int(count) for name, count in map(str.split, lines) if name in names)


def model_needs(
    env_spec: EnvSpec, model_config: ModelConfig, settings: Settings, trained: bool
) -> list[Need]:
    """The dense layers and the memory cells: all of them, or only those that act."""
    networks = {"value": 2, "twin": 3, "twin_q": 3}.get(model_config.critic, 1)
    networks = networks if model_config.critic_hidden is None else 1
    networks = networks if trained and model_config.team == "none" else 1
    gates = {"gru": 3, "lstm": 4, "attention": 2}.get(model_config.memory, 0)
    dense = cells = 0
    for spec in env_spec.groups.values():
        inputs = 0 if model_config.custom.encoder else _vector_size(spec.inputs)
        dense += (
            0
            if model_config.custom.network
            else networks * _weights([inputs, *model_config.hidden, 1])
        )
        cells += gates * model_config.memory_size**2
    counts = {"model.hidden": dense, "model.memory_size": cells}
    for name, stream in settings.streams().items() if trained else ():
        if isinstance(stream, NoveltySettings | GailSettings):
            each = _weights(stream.hidden) * {"rnd": 1, "curiosity": 3}.get(name, 1)
            counts[f"rewards.{name}.hidden"] = each * len(env_spec.groups)
    size = 4 * (TRAINED_COPIES if trained else ACTING_COPIES)
    needs = [Need(size * count, "The model", f"`{key}`") for key, count in counts.items()]
    if model_config.memory == "attention":
        needs.append(_window_need(env_spec, model_config, settings, trained))
    return needs


def _window_need(
    env_spec: EnvSpec, model_config: ModelConfig, settings: Settings, trained: bool
) -> Need:
    """The keys and values of attention, in a gradient step or in a worker's step."""
    sequences, lower = settings.envs_per_worker, "`envs_per_worker`"
    if trained:
        rows = settings.unroll if isinstance(settings, RewardedSettings) else math.inf
        sequences, lower = max(int(settings.minibatch / rows), 1), "`minibatch`"
    agents = sum(len(spec.agents) for spec in env_spec.groups.values())
    nbytes = 4 * sequences * agents * model_config.memory_window * 2 * model_config.memory_size
    return Need(nbytes, "The memory's window", f"`model.memory_window` or {lower}")


def rollout_need(env_spec: EnvSpec, model_config: ModelConfig, settings: Settings) -> Need:
    steps = settings.envs_per_worker * settings.unroll
    what = f"A worker's rollout of {steps:,} time steps"
    return Need(steps * _step_bytes(env_spec, model_config), what, ROLLOUT_FIX)


def batch_need(env_spec: EnvSpec, model_config: ModelConfig, settings: Settings) -> Need:
    """One copy of what the learner is given at once."""
    rollout = settings.envs_per_worker * settings.unroll
    if not isinstance(settings, OnPolicySettings) or settings.batch <= rollout:
        return rollout_need(env_spec, model_config, settings)
    what = f"A batch of {settings.batch:,} time steps"
    return Need(
        settings.batch * _step_bytes(env_spec, model_config), what, f"`batch`, {ROLLOUT_FIX}"
    )


def minibatch_needs(env_spec: EnvSpec, model_config: ModelConfig, settings: Settings) -> list[Need]:
    """The inputs as floats and the hidden layers' outputs, which a gradient step keeps."""
    hidden = 0 if model_config.custom.network else sum(model_config.hidden)
    each = [
        (len(spec.agents), 4 * (hidden + sum(math.prod(part.stored_shape) for part in spec.parts)))
        for spec in env_spec.groups.values()
    ]
    size = settings.minibatch
    nbytes = size * sum(
        row * (n if isinstance(settings, RewardedSettings) else 1) for n, row in each
    )
    needs = [Need(nbytes, f"A minibatch of {size:,} time steps", "`minibatch`")]
    if isinstance(settings, RewardedSettings) and settings.bc.demos:
        size = settings.bc.minibatch
        nbytes = size * sum(row for _, row in each)
        needs.append(Need(nbytes, f"A minibatch of {size:,} demonstrations", "`bc.minibatch`"))
    return needs


def _step_bytes(env_spec: EnvSpec, model_config: ModelConfig) -> int:
    """One time step of one environment: observations, masks, actions, a reward and three flags."""
    total = _bytes(env_spec.state) if model_config.reads_state else 0
    for spec in env_spec.groups.values():
        actions = 8 * spec.continuous + 12 * len(spec.branches)  # with their log-probabilities
        mask = sum(spec.branches) if spec.mask else 0
        total += len(spec.agents) * (_bytes(spec.parts) + mask + actions + 7)
    return total


def _bytes(parts: Sequence[Part]) -> int:
    return sum(math.prod(part.stored_shape) * np.dtype(part.dtype).itemsize for part in parts)


def _vector_size(parts: Sequence[Part]) -> int:
    return sum(math.prod(part.shape) for part in parts if part.kind == "vector")


def _weights(sizes: Sequence[int]) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise(sizes))


@contextmanager
def weights_within(room: Room, copies: int, model_config: ModelConfig) -> Iterator[None]:
    """Counts parameters as torch makes them, and refuses one too many before it is initialised.

    That covers what `model_needs` cannot foresee, such as an image's encoder or a user's module.
    """
    from torch.nn.modules.module import register_module_parameter_registration_hook
    from torch.nn.parameter import is_lazy

    own = [f"`model.{key}`" for key in NAMED_MODULES if getattr(model_config.custom, key)]
    lower = f"the size of {' or '.join(own)}" if own else "`model.hidden` or the observation size"
    seen: set[int] = set()
    need = Need(0, "The model", lower)

    def count(module: Any, name: str, parameter: Any) -> None:
        nonlocal need
        if parameter is not None and not is_lazy(parameter) and id(parameter) not in seen:
            seen.add(id(parameter))
            need = need._replace(nbytes=need.nbytes + copies * parameter.nbytes)
            room.after([need])

    with register_module_parameter_registration_hook(count):
        try:
            yield
        except UsageError:
            if need.nbytes > room.nbytes:  # otherwise it reads as a fault in the user's module
                room.after([need])
            raise


@contextmanager
def explaining_out_of_memory(role: str) -> Iterator[None]:
    """Gives one message for an allocation that fails in a worker or in the learner."""
    try:
        yield
    except (MemoryError, RuntimeError, UsageError) as error:
        cause = error.__cause__ if isinstance(error, UsageError) else error
        text = str(cause).strip().partition("\n")[0]
        foreign = isinstance(cause, RuntimeError) and not isinstance(cause, RunError)
        if not (isinstance(cause, MemoryError) or (foreign and _tells_of_memory(text))):
            raise
        lower = ROLLOUT_FIX if role != "learner" else "`minibatch`, `batch` or `replay_size`"
        raise RunError(
            f"The {role} ran out of memory. Lower {lower}, or the model's size. "
            f"({text[:200] or 'MemoryError'})"
        ) from None


def _tells_of_memory(text: str) -> bool:
    return any(words in text for words in OUT_OF_MEMORY)
