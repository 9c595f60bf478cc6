"""The recurrent core."""

import torch
from torch import Tensor, nn

from policies.config import Memory
from policies.networks.layers import initialized


class RecurrentCore(nn.Module):
    """A dense layer, then a GRU or an LSTM whose memory is cleared where `first` is true."""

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

    def forward(self, x: Tensor, first: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Runs `N` columns for `T` rows: `x [T * N, inputs]`, `first [T * N]`, `memory [N, M]`.

        Returns the outputs `[T * N, size]` and the memory after the last row.
        """
        x = self.dense(x).relu()
        columns = memory.shape[0]
        if x.shape[0] == columns:
            return self.step(x, first, memory)
        return self.sequence(x.view(-1, columns, self.size), first.view(-1, columns), memory)

    def sequence(self, x: Tensor, first: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The recurrence over `x [T, N, size]`. The compiled back end replaces this loop.

        It serves a GPU too: cuDNN would need shapes that vary, and fused cells fit a CUDA graph.
        """
        rows = []
        for row, begins in zip(x, first, strict=True):
            output, memory = self.step(row, begins, memory)
            rows.append(output)
        return torch.cat(rows), memory

    def step(self, x: Tensor, first: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One row of the recurrence."""
        memory = torch.where(first.unsqueeze(1), 0, memory)
        if self.lstm:
            hidden, cell = torch.lstm_cell(x, memory.chunk(2, dim=1), *self.tensors)
            return hidden, torch.cat([hidden, cell], dim=1)
        hidden = torch.gru_cell(x, memory, *self.tensors)
        return hidden, hidden
