"""The recurrent core: a GRU, an LSTM or the user's module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from policies.config import Memory
from policies.errors import UsageError
from policies.networks.custom import TRIAL_ROWS
from policies.networks.layers import initialized


class Core(nn.Module):
    """It gives `size` features, and carries `memory_size` numbers, which begin as zeros."""

    size: int
    memory_size: int

    def forward(
        self, x: Tensor, first: Tensor, memory: Tensor, waits: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Runs `N` columns for `T` rows: `x [T * N, inputs]`, `first [T * N]`, `memory [N, M]`.

        Returns the outputs `[T * N, size]` and the memory after the last row. Memory is cleared
        where `first` is true, and a row that `waits [T * N]` leaves it as it was.
        """
        x, columns = self.embed(x), memory.shape[0]
        if x.shape[0] == columns and waits is None:
            return self.step(x, first, memory)
        x, first = x.view(-1, columns, x.shape[1]), first.view(-1, columns)
        if waits is None or (waits.is_cpu and not waits.any()):
            return self.sequence(x, first, memory)
        return self.sequence_with_waits(x, first, memory, waits.view(-1, columns))

    def sequence_with_waits(
        self, x: Tensor, first: Tensor, memory: Tensor, waits: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows = []
        for row, begins, keeps in zip(x, first, waits.unsqueeze(2), strict=True):
            output, changed = self.step(row, begins, memory)
            memory = torch.where(keeps, memory, changed)
            rows.append(output)
        return torch.cat(rows), memory

    def sequence(self, x: Tensor, first: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The recurrence over `x [T, N, ...]`. The compiled back end replaces this loop.

        It serves a GPU too: cuDNN would need shapes that vary, and fused cells fit a CUDA graph.
        """
        rows = []
        for row, begins in zip(x, first, strict=True):
            output, memory = self.step(row, begins, memory)
            rows.append(output)
        return torch.cat(rows), memory

    def step(self, x: Tensor, first: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        return self.cell(x, torch.where(first.unsqueeze(1), 0, memory))

    def embed(self, x: Tensor) -> Tensor:
        """What can be computed for all rows at once."""
        return x

    def cell(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One row's output, and the memory after it."""
        raise NotImplementedError


class RecurrentCore(Core):
    """A dense layer, then a GRU or an LSTM."""

    def __init__(self, kind: Memory, inputs: int, size: int) -> None:
        super().__init__()
        self.lstm = kind == "lstm"
        self.size = size
        self.memory_size = 2 * size if self.lstm else size
        self.dense = initialized(nn.Linear(inputs, size))
        self.rnn = (nn.LSTM if self.lstm else nn.GRU)(size, size)
        for name, tensor in self.rnn.named_parameters():
            if name.startswith("bias"):
                nn.init.zeros_(tensor)
            else:
                for gate in tensor.data.split(size):
                    nn.init.orthogonal_(gate)
        self.tensors = list(self.rnn.parameters())

    def embed(self, x: Tensor) -> Tensor:
        return self.dense(x).relu()

    def cell(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        if self.lstm:
            hidden, cell = torch.lstm_cell(x, memory.chunk(2, dim=1), *self.tensors)
            return hidden, torch.cat([hidden, cell], dim=1)
        hidden = torch.gru_cell(x, memory, *self.tensors)
        return hidden, hidden


class CustomCore(Core):
    """`make(inputs, memory_size)`, tried on zeros, from which it learns its `size`."""

    def __init__(self, make: Callable[[int, int], Any], inputs: int, memory_size: int) -> None:
        super().__init__()
        try:
            self.module = make(inputs, memory_size).eval()
            with torch.no_grad():
                example = torch.zeros(TRIAL_ROWS, inputs), torch.zeros(TRIAL_ROWS, memory_size)
                output, memory = (tuple(tensor.shape) for tensor in self.module(*example))
        except Exception as error:
            raise UsageError(
                "`model.memory` must be a torch module that is made from (inputs, memory_size), "
                "and whose forward(x, memory) returns its output and the next memory. It gave "
                f"{type(error).__name__}: {error}"
            ) from error
        if len(output) != 2 or output[0] != TRIAL_ROWS or memory != (TRIAL_ROWS, memory_size):
            raise UsageError(
                f"`model.memory` must return [N, features] and [N, {memory_size}], as "
                f"`model.memory_size` says. For N = {TRIAL_ROWS} it returned {output} and {memory}."
            )
        self.size, self.memory_size = output[1], memory_size

    def cell(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        output, memory = self.module(x, memory)
        return output, memory
