"""Keeps process-wide state apart between the calling program, its environments and our networks.

The driver uses this too, so torch is not imported here. Where nothing has imported it, it has no
state to keep.
"""

import random
import sys
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

SMALLEST_NORMAL = sys.float_info.min


def _current_modes() -> tuple[bool, Any, bool, int, bool]:
    """The fields of TorchModes as a plain tuple, which is quicker to make."""
    torch = sys.modules["torch"]
    # torch cannot be asked about flushing, but that mode holds for Python's floats too.
    return (
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu"),
        torch.get_num_threads(),
        SMALLEST_NORMAL / 2 == 0,
    )


class TorchModes(NamedTuple):
    grad: bool
    dtype: Any
    autocast: bool
    threads: int
    flush_denormal: bool

    @classmethod
    def current(cls) -> "TorchModes":
        return cls(*_current_modes())

    @classmethod
    def ours(cls, threads: int) -> "TorchModes":
        """The modes that our networks are written for."""
        return cls(True, sys.modules["torch"].float32, False, threads, False)

    def swap(self) -> "TorchModes":
        """Sets these modes, and returns those that held before."""
        before = self.current()
        if before != self:
            torch = sys.modules["torch"]
            torch.set_grad_enabled(self.grad)
            torch.set_default_dtype(self.dtype)
            torch.set_autocast_enabled("cpu", self.autocast)
            torch.set_flush_denormal(self.flush_denormal)
            if before.threads != self.threads:
                torch.set_num_threads(self.threads)
        return before


def seed_generators(seed: int) -> None:
    """Seeds the global generators of `random`, numpy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


class _Snapshot(NamedTuple):
    python: Any
    numpy: Any
    torch: Any = None
    modes: TorchModes | None = None

    @classmethod
    def take(cls) -> "_Snapshot":
        numpy: Any = np.random.get_state(legacy=False)
        if "key" in numpy["state"]:  # numpy reads a list many times faster than its own array
            numpy["state"]["key"] = numpy["state"]["key"].tolist()
        if torch := sys.modules.get("torch"):
            return cls(random.getstate(), numpy, torch.get_rng_state(), TorchModes.current())
        return cls(random.getstate(), numpy)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        if self.modes:
            sys.modules["torch"].set_rng_state(self.torch)
            self.modes.swap()


def generator_states() -> tuple[Any, ...]:
    """Two results are equal only if no global generator was used or seeded between the calls."""
    now = _Snapshot.take()
    return now.python, now.numpy, now.torch.tolist() if now.modes else None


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
            modes._replace(grad=True, autocast=False).swap()

    def _keep(self) -> None:
        self._kept = _Snapshot.take()


class Acting:
    """Inside `with`, torch is in inference mode and in our modes, whatever an environment has set.

    It is cheap enough for every step.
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
