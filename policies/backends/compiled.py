"""The C kernels of `csrc`: whether they can run, and an MLP computed by them."""

import functools
import logging
import zlib
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from policies.config import Activation, Backend
from policies.errors import UsageError

try:
    from policies.backends import _kernels as kernels
except ImportError as error:
    _import_error: ImportError | None = error
else:
    _import_error = None
    INSTRUCTIONS = kernels.use()

__all__ = ["INSTRUCTIONS", "CompiledMLP", "Dense", "Views", "choose_backend", "kernels"]
# A layer with more weights does not stay in the cache, and torch's product is then as fast.
LARGEST_LAYER = 2**18
REINSTALL = "install a C compiler (gcc or clang) and Python's headers, and install Rollick again"


@functools.cache
def obstacle() -> str | None:
    """Why the kernels cannot run in this process, if so."""
    here = Path(__file__).parent
    if _import_error and not any(here.glob("_kernels.*so")):
        return f"the C extension was not built when Rollick was installed: {REINSTALL}"
    if _import_error:
        return f"the C extension does not load here ({_import_error}): {REINSTALL}"
    sources = b"".join(file.read_bytes() for file in sorted(here.glob("csrc/*.[ch]")))
    if zlib.crc32(sources) >> 1 != kernels.SOURCES_CRC:
        return "the C extension was built from other sources: install Rollick again"
    return None


def choose_backend(asked: Backend) -> tuple[bool, tuple[int, str]]:
    """On a CPU, whether the kernels compute. The log level and the message tell the user of it."""
    if asked == "torch":
        return False, (logging.INFO, "The back end is plain torch.")
    if (why := obstacle()) is None:
        return True, (logging.INFO, f"The back end is compiled, with {INSTRUCTIONS} vectors.")
    if asked == "compiled":
        raise UsageError(f"`backend` is compiled, but {why}. Or set it to auto.")
    return False, (logging.WARNING, f"The plain torch back end runs, and is slower: {why}.")


def can_compute(layers: Sequence[Tensor]) -> bool:
    """Whether the kernels take an MLP with these weights and biases, and gain on it."""
    return (
        len(layers) <= 2 * kernels.MOST_LAYERS and max(map(Tensor.numel, layers)) <= LARGEST_LAYER
    )


def as_array(tensor: Tensor) -> np.ndarray:
    """The tensor's own memory, if it is laid out as the kernels need."""
    return (tensor.detach() if tensor.requires_grad else tensor).contiguous().numpy()


def empty(*shape: int) -> np.ndarray:
    return np.empty(shape, np.float32)


class Views:
    """The memory of `tensors`, as arrays."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self._addresses: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must not keep the arrays, which would no longer be views of its tensors."""
        return Views, (self.tensors,)

    def arrays(self) -> tuple[np.ndarray, ...]:
        """An optimiser moves the weights into its flat tensor, so the views may need renewing."""
        if (addresses := list(map(Tensor.data_ptr, self.tensors))) != self._addresses:
            self._arrays = tuple(tensor.detach().numpy() for tensor in self.tensors)
            self._addresses = addresses
        return self._arrays


class Dense:
    """An MLP's passes on float32 arrays. `tensors` are each layer's weight and bias in turn."""

    def __init__(self, tensors: Sequence[Tensor], activation: Activation) -> None:
        self.tensors, self.activation, self._views = tensors, activation, Views(tensors)
        self.inputs, self.outputs = tensors[0].shape[1], len(tensors[-1])
        self.is_tanh = activation == "tanh"
        self._slot = kernels.PANEL * (self.inputs + sum(map(len, tensors[1::2])))

    def arrays(self) -> tuple[np.ndarray, ...]:
        return self._views.arrays()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        output = empty(len(x), self.outputs)
        kernels.forward(self.arrays(), self.is_tanh, x, output, None, torch.get_num_threads())
        return output

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The output, and what the backward pass needs of the activations."""
        output = empty(len(x), self.outputs)
        saved = empty(-(-len(x) // kernels.PANEL) * self._slot + kernels.ALIGNMENT)
        kernels.forward(self.arrays(), self.is_tanh, x, output, saved, torch.get_num_threads())
        return output, saved


class CompiledMLP(torch.autograd.Function):
    """A whole MLP as one autograd node. Every algorithm gains from it, a user's own too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dense: Dense, *tensors: Tensor) -> Tensor:
        """`tensors` are those of `dense`, or detached ones."""
        output, saved = dense.forward(as_array(x))
        ctx.dense, ctx.layers = dense, dense.arrays()
        ctx.save_for_backward(torch.from_numpy(saved), x, *tensors)
        return torch.from_numpy(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dense, needed = ctx.dense, ctx.needs_input_grad
        saved, x, *tensors = ctx.saved_tensors
        if torch.is_grad_enabled():
            output = plain_mlp(x, dense.activation, *tensors)
            return second_derivative(output, x, tensors, needed, grad)
        into = tuple(map(np.empty_like, ctx.layers)) if any(needed[2:]) else None
        by_input = empty(len(grad), dense.inputs) if needed[0] else None
        threads = torch.get_num_threads()
        kernels.backward(
            ctx.layers, dense.is_tanh, saved.numpy(), as_array(grad), into, by_input, threads
        )
        found = by_input, None, *(into or [None] * len(dense.tensors))
        return tuple(None if array is None else torch.from_numpy(array) for array in found)


def plain_mlp(x: Tensor, activation: Activation, *tensors: Tensor) -> Tensor:
    """What such a node computes, from the `tensors` that it has saved."""
    for weight, bias in zip(tensors[:-2:2], tensors[1:-2:2], strict=True):
        x = nn.functional.linear(x, weight, bias)
        x = x.tanh() if activation == "tanh" else x.relu()
    return nn.functional.linear(x, *tensors[-2:])


def second_derivative(
    output: Tensor, x: Tensor, tensors: Sequence[Tensor], needed: Sequence[bool], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """A node's backward pass through its plain `output`, so that it can be differentiated again."""
    sources: list[Any] = [x, None, *tensors]
    wanted = list(compress(sources, needed))
    found = iter(torch.autograd.grad(output, wanted, grad, create_graph=True))
    return tuple(next(found) if need else None for need in needed)
