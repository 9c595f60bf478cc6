"""Keeps process-wide state apart between the calling program, its environments and our networks.

The driver uses this too, so torch is not imported here. Where nothing has imported it, it has no
state to keep.
"""

import copy
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

SMALLEST_NORMAL = sys.float_info.min
# The operations whose float32 may be computed in TF32 or bf16. Those of the CPU come last.
OPERATIONS = ("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "matmul")

# By an environment's name, the modes that making it has changed.
_set_by_making: dict[str, dict[str, Any]] = {}


def _current_modes() -> tuple[Any, ...]:
    """The fields of TorchModes as a plain tuple, which is quicker to make."""
    torch = sys.modules["torch"]
    precision = torch._C._get_fp32_precision_getter  # the public ones may raise, and are slower
    # torch cannot be asked about flushing, but that mode holds for Python's floats too.
    return (
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        torch.get_num_threads(),
        SMALLEST_NORMAL / 2 == 0,
        tuple([precision(backend, operation) for backend, operation in OPERATIONS]),
        _default_device(torch) if torch._C._len_torch_function_stack() else None,
    )


def _default_device(torch: Any) -> tuple[Any, list[Any]]:
    """The context of `torch.set_default_device`, and all the function modes that are entered."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context, torch.overrides._get_current_function_mode_stack()


def _set_default_device(torch: Any, context: Any, modes: list[Any]) -> None:
    """`torch.set_default_device` could not undo a `with torch.device(...)`."""
    for _ in range(torch._C._len_torch_function_stack()):
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)
    torch._GLOBAL_DEVICE_CONTEXT.device_context = context


def _set_precisions(torch: Any, precisions: tuple[str, ...]) -> None:
    """torch has older switches for these too, and raises where the two kinds disagree."""
    matmul, conv, _, on_cpu = precisions
    older = "medium" if on_cpu == "bf16" else "high" if matmul == "tf32" else "highest"
    torch.set_float32_matmul_precision(older)
    torch._C._set_cudnn_allow_tf32(conv == "tf32")
    for (backend, operation), precision in zip(OPERATIONS, precisions, strict=True):
        torch._C._set_fp32_precision_setter(backend, operation, precision)


class TorchModes(NamedTuple):
    grad: bool
    dtype: Any
    autocast: bool
    autocast_cuda: bool
    threads: int
    flush_denormal: bool
    precisions: tuple[str, ...]
    default_device: tuple[Any, list[Any]] | None

    @classmethod
    def current(cls) -> "TorchModes":
        return cls(*_current_modes())

    @classmethod
    def ours(cls, threads: int) -> "TorchModes":
        """The modes that our networks are written for. A GPU's precisions stay as they are now:
        whoever puts networks there sets them.
        """
        *on_gpu, on_cpu = cls.current().precisions
        return cls(
            grad=True,
            dtype=sys.modules["torch"].float32,
            autocast=False,
            autocast_cuda=False,
            threads=threads,
            flush_denormal=False,
            precisions=(*on_gpu, "none" if on_cpu == "none" else "ieee"),
            default_device=None,
        )

    def swap(self) -> "TorchModes":
        """Sets these modes, and returns those that held before."""
        before = self.current()
        if before != self:
            torch = sys.modules["torch"]
            torch.set_grad_enabled(self.grad)
            torch.set_default_dtype(self.dtype)
            torch.set_autocast_enabled("cpu", self.autocast)
            torch.set_autocast_enabled("cuda", self.autocast_cuda)
            torch.set_flush_denormal(self.flush_denormal)
            if before.threads != self.threads:
                torch.set_num_threads(self.threads)
            if before.precisions != self.precisions:
                _set_precisions(torch, self.precisions)
            if before.default_device != self.default_device:
                _set_default_device(torch, *self.default_device or (None, []))
        return before


@contextmanager
def modes_of_environment(name: str) -> Iterator[None]:
    """Sets the dtype, device and precisions that `name` set when it was made, and notes new ones.

    A simulator may set them only once in a process, and be used in several ProcessStates.
    """
    before = TorchModes.current() if "torch" in sys.modules else None
    if before:
        before._replace(**_set_by_making.get(name, {})).swap()
    yield
    if before:
        now = TorchModes.current()._asdict()
        fields = [
            f for f in ("dtype", "precisions", "default_device") if now[f] != getattr(before, f)
        ]
        _set_by_making.setdefault(name, {}).update({field: now[field] for field in fields})


def seed_generators(seed: int) -> None:
    """Seeds the global generators of `random`, numpy and torch. It does not start CUDA."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed_all(seed)


def _cuda_generators(cuda: Any) -> Any:
    """Their states, or until CUDA has started, the seeding that waits for that."""
    return cuda.get_rng_state_all() if cuda.is_initialized() else copy.copy(cuda._lazy_seed_tracker)


def _set_cuda_generators(cuda: Any, saved: Any) -> None:
    if isinstance(saved, list):
        cuda.set_rng_state_all(saved)
    elif cuda.is_initialized():
        cuda.seed_all()  # as they would have begun
        for seed, _ in filter(None, saved.get_calls()):
            seed()
    else:
        cuda._lazy_seed_tracker = copy.copy(saved)


class _Snapshot(NamedTuple):
    python: Any
    numpy: Any
    torch: Any = None
    cuda: Any = None
    modes: TorchModes | None = None

    @classmethod
    def take(cls) -> "_Snapshot":
        numpy: Any = np.random.get_state(legacy=False)
        if "key" in numpy["state"]:  # numpy reads a list many times faster than its own array
            numpy["state"]["key"] = numpy["state"]["key"].tolist()
        if torch := sys.modules.get("torch"):
            generators = torch.get_rng_state(), _cuda_generators(torch.cuda)
            return cls(random.getstate(), numpy, *generators, TorchModes.current())
        return cls(random.getstate(), numpy)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        if self.modes:
            sys.modules["torch"].set_rng_state(self.torch)
            _set_cuda_generators(sys.modules["torch"].cuda, self.cuda)
            self.modes.swap()


def generator_states() -> tuple[Any, ...]:
    """Two results are equal only if no global generator was used or seeded between the calls."""
    now = _Snapshot.take()
    states = [now.torch, *(now.cuda if isinstance(now.cuda, list) else ())] if now.modes else []
    return now.python, now.numpy, [state.tolist() for state in states]


class ProcessState:
    """One party's global generators and torch modes, which hold inside `with`.

    What the party changes is kept for its next turn, and the caller gets its own state back. The
    first turn has generators from `seed`, gradients on and autocast off. Its other modes are the
    caller's, or with `ours` those of our networks.
    """

    def __init__(self, seed: int = 0, ours: bool = False) -> None:
        self._seed, self._ours = seed, ours
        self._kept: _Snapshot | None = None
        self._turns: list[ExitStack] = []

    def __enter__(self) -> None:
        turn = ExitStack()
        if not self._turns:
            caller = _Snapshot.take()
            turn.callback(caller.restore)
            if caller.modes and sys.modules["torch"].is_inference_mode_enabled():
                turn.enter_context(sys.modules["torch"].inference_mode(False))
            turn.callback(self._keep)
            if self._kept:
                self._kept.restore()
            else:
                self._begin(caller.modes)
        self._turns.append(turn)

    def __exit__(self, *_: object) -> None:
        self._turns.pop().close()

    def _begin(self, modes: TorchModes | None) -> None:
        seed_generators(self._seed % 2**32)
        if modes and self._ours:
            TorchModes.ours(modes.threads).swap()
        elif modes:
            modes._replace(grad=True, autocast=False, autocast_cuda=False).swap()

    def _keep(self) -> None:
        self._kept = _Snapshot.take()


class Acting:
    """Inside `with`, torch is in inference mode and in our modes, whatever an environment has set.

    It is cheap enough for every step. On a GPU, it has the precisions of when it was made.
    """

    def __init__(self, threads: int) -> None:
        self._modes = TorchModes.ours(threads)
        self._inference = sys.modules["torch"].inference_mode()

    def __enter__(self) -> None:
        self._outer = None if _current_modes() == self._modes else self._modes.swap()
        self._inference.__enter__()

    def __exit__(self, *_: object) -> None:
        self._inference.__exit__(None, None, None)
        if self._outer:
            self._outer.swap()
