"""Attention as memory: each step reads the steps before it in its episode, within a window."""

import math

import torch
from torch import Tensor, nn

from policies.networks.layers import initialized
from policies.networks.recurrent import Core

# For each head, how fast its logits fall with the lag before any training (Press et al. 2022).
SLOPES = 1.0, 1 / 8, 0.0, 0.0
HEADS = len(SLOPES)
# A longer sequence is taken in pieces, so that its cost grows with its length and not the square.
MOST_ROWS = 64


class AttentionCore(Core):
    """One causal layer over the present step and the `window` steps before it.

    The memory is `[window, width]`, newest first. An entry is a step's input and then a 1, and an
    empty one is zeros. Keys and values are computed from the entries at each call. So their
    gradient reaches the whole window however short the sequence is, and a replay holds none
    of old weights. An input that is wider than `size` is projected to that before it is stored.

    An entry's position is its *lag*, the number of steps since. Its logit is the sum of the usual
    product of query and key, and of a number that the present step gives for that lag.
    """

    def __init__(self, inputs: int, size: int, window: int) -> None:
        super().__init__()
        self.size, self.window, self.width = size, window, min(inputs, size) + 1
        self.memory_size = window * self.width
        all_heads = HEADS * math.ceil(size / HEADS)
        self.project = initialized(nn.Linear(inputs, size), 1.0) if inputs > size else None
        self.dense = initialized(nn.Linear(self.width, size))
        self.query = initialized(nn.Linear(size, all_heads), 0.1)
        self.key_value = initialized(nn.Linear(self.width, 2 * all_heads))
        self.by_lag = initialized(nn.Linear(size, HEADS * (window + 1)), 0.0)
        self.by_lag.bias.data -= torch.tensor(SLOPES).outer(torch.arange(window + 1.0)).flatten()
        self.out = initialized(nn.Linear(size + all_heads + HEADS, size))

    def embed(self, x: Tensor) -> Tensor:
        """The rows as entries."""
        x = x if self.project is None else self.project(x)
        return torch.cat([x, torch.ones_like(x[:, :1])], dim=1)

    def cell(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        joined = torch.cat([x, memory], dim=1)
        entries = joined.reshape(-1, self.window + 1, self.width)
        output = self._attend(x.unsqueeze(1), entries, entries[:, :, -1].unsqueeze(1) > 0)
        return output.flatten(1), joined[:, : self.memory_size]

    def sequence(self, x: Tensor, first: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        return self.sequence_with_waits(x, first, memory, torch.zeros_like(first))

    def sequence_with_waits(
        self, x: Tensor, first: Tensor, memory: Tensor, waits: Tensor
    ) -> tuple[Tensor, Tensor]:
        outputs = []
        pieces = (tensor.transpose(0, 1).split(MOST_ROWS, dim=1) for tensor in (x, first, ~waits))
        for rows, begins, stored in zip(*pieces, strict=True):
            output, memory = self._piece(rows, begins, stored, memory)
            outputs.append(output.transpose(0, 1))
        return torch.cat(outputs).flatten(0, 1), memory

    def _piece(
        self, rows: Tensor, first: Tensor, stored: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What `step` gives for `rows [N, T, width]`, of which those `stored` enter the window."""
        window, length = self.window, rows.shape[1]
        entries = torch.cat([memory.reshape(-1, window, self.width).flip(1), rows], dim=1)
        # For each entry, and then for the step after them: its time, and which episode it is in.
        time = nn.functional.pad(stored, (window, 0), value=True).cumsum(1)
        time = nn.functional.pad(time, (1, 0))
        episode = nn.functional.pad(first & stored, (window, 1)).cumsum(1)
        exists = torch.cat([entries[:, :window, -1] > 0, stored], dim=1)

        lags = time[:, window:, None] - time[:, None, :-1]
        earlier = exists.unsqueeze(1) & (lags > 0) & (lags <= window)
        earlier &= episode[:, window:, None] == episode[:, None, :-1]
        places = torch.arange(window + length, device=rows.device)
        itself = places[window:, None] == places
        seen = (earlier[:, :-1] & ~first.unsqueeze(2)) | itself
        output = self._attend(rows, entries, seen, lags[:, :-1].clamp(0, window))

        # An entry goes to the slot of its lag, or if it is forgotten to a slot 0 that is cut off.
        slots = torch.where(earlier[:, -1], lags[:, -1], 0).unsqueeze(2).expand_as(entries)
        kept = entries.new_zeros(len(entries), window + 1, self.width).scatter(1, slots, entries)
        return output, kept[:, 1:].flatten(1)

    def _attend(
        self, rows: Tensor, entries: Tensor, seen: Tensor, lags: Tensor | None = None
    ) -> Tensor:
        """`[N, T, size]`: each of `rows [N, T, width]` reads those of `entries [N, S, width]` that
        are `seen [N, T, S]`. They lie `lags [N, T, S]` back, or else as far as their index says.
        """
        hidden = self.dense(rows).relu()
        query, by_lag = _by_head(self.query(hidden)), _by_head(self.by_lag(hidden))
        # Bounded, because an entry from before the observations' statistics were known may be huge.
        key, value = _by_head(nn.functional.hardtanh(self.key_value(entries))).chunk(2, dim=3)
        if lags is None:
            lags = torch.arange(self.window + 1, device=rows.device)
        else:
            lags = lags.unsqueeze(1)
            by_lag = by_lag.gather(3, lags.expand(-1, HEADS, -1, -1))
        unseen = torch.where(seen, 0.0, -torch.inf).unsqueeze(1)
        weights = (query @ key.transpose(2, 3) + by_lag + unseen).softmax(3)
        # Each head also tells how long ago what it read was.
        ago = (weights * (lags / self.window)).sum(3, keepdim=True)
        read = torch.cat([weights @ value, ago], dim=3).transpose(1, 2).flatten(2)
        return self.out(torch.cat([hidden, read], dim=2)).relu()


def _by_head(x: Tensor) -> Tensor:
    """`[N, T, HEADS * D]` as `[N, HEADS, T, D]`."""
    return x.unflatten(2, (HEADS, -1)).transpose(1, 2)
