"""Writes one group's steps into a Batch of tensors, without reading anything back."""

from typing import Any

import torch
from torch import Tensor

from rollout.batch import Batch, map_arrays
from rollout.device.tensors import Seen

# `memory`, and the continuous and discrete action before.
State = tuple[Tensor, Tensor, Tensor]


class DeviceBuffer:
    """Each column keeps its own time, `at`, as a copy that is reset fills two rows in one step.

    The host cannot know when a column is full. So there is room for twice `unroll` rows, and those
    beyond `unroll` open the next batch. A short column is padded as in a RestartBuffer.
    """

    def __init__(self, unroll: int, seen: Seen, first: Tensor, state: State) -> None:
        self.unroll, self.columns = unroll, torch.arange(len(first), device=first.device)
        self.at = torch.zeros_like(self.columns)
        _, continuous, discrete = state
        log_prob = continuous.new_zeros(len(first), continuous.shape[1] + discrete.shape[1])
        reward = continuous.new_zeros(len(first))
        row = Batch(*seen, first, first, continuous, discrete, log_prob, reward, first, *state)
        self.rows = map_arrays(lambda t: t.new_zeros(2 * unroll + 3, *t.shape), row)
        self.observe(seen, first, state)

    def observe(self, seen: Seen, first: Tensor, state: State) -> None:
        remembered = zip(Batch._fields[-3:], state, strict=True)
        self._put(obs=seen.obs, mask=seen.mask, first=first, **dict(remembered))

    def write(self, **chosen: Tensor | None) -> None:
        """Completes the present row with these fields of a Batch."""
        self._put(**chosen)
        self.at = self.at + 1

    def skip(self, columns: Tensor) -> None:
        """Where `columns [N]` is true, the present row is a final observation."""
        self.at = self.at + columns

    def _put(self, **fields: Any) -> None:
        def put(values: Tensor, rows: Tensor) -> None:
            if values.numel():
                rows.index_put_((self.at, self.columns), values)

        for field, values in fields.items():
            map_arrays(put, values, getattr(self.rows, field))

    def take(self, ahead: int) -> Batch:
        """`ahead` is the most rows that a column has beyond `unroll`."""
        old, unroll, at = self.rows, self.unroll, self.at
        times = torch.arange(len(old.live), device=at.device)[:, None]
        start = at.clamp(max=unroll)
        carried, held = times[: ahead + 1] + start, times[: unroll + 1].minimum(at)

        def carry(rows: Tensor) -> Tensor:
            new = torch.zeros_like(rows)
            new[: ahead + 1] = rows[carried, self.columns]
            return new

        self.rows, self.at = map_arrays(carry, old), at - start
        seen = map_arrays(lambda rows: rows[held, self.columns], Seen(old.obs, old.mask))
        chosen, remembered = (t[:unroll] for t in old[3:-3]), (t[:1] for t in old[-3:])
        return Batch(*seen, old.first[: unroll + 1], *chosen, *remembered)
