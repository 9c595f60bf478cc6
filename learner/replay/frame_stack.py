"""Keeps each frame of a stacked observation once, in the replay's blocks.

A block holds the whole stack of its row 0, then the newest frame of each later row, so it depends
on no other block. Where an episode begins inside it, the older frames are that episode's padding.
"""

import numpy as np
import torch
from torch import Tensor

from policies.parts import Part
from policies.spec import Stack


def layout(part: Part, stack: Stack, blocks: int, unroll: int) -> dict[str, np.ndarray]:
    """`known` is how many of a row's older frames are in the block, and not padding."""
    channels, *size = part.stored_shape
    slots = blocks * (unroll + stack.frames - 1)
    return {
        "frames": np.broadcast_to(
            np.zeros((), part.dtype), (slots, channels // stack.frames, *size)
        ),
        "known": np.broadcast_to(np.zeros((), np.int64), (blocks * unroll,)),
    }


class Frames:
    def __init__(self, arrays: dict[str, Tensor], stack: Stack, unroll: int) -> None:
        self.frames, self.known = arrays["frames"], arrays["known"]
        self.older, self.zeros, self.unroll = stack.frames - 1, stack.padding == "zero", unroll

    def write(self, blocks: Tensor, obs: Tensor, first: Tensor) -> None:
        """Rows `[T, B, 1, ...]` from the start of each of `blocks [B]`."""
        stacks = obs[:, :, 0].unflatten(2, (self.older + 1, -1))
        slots = self.frames.unflatten(0, (-1, self.unroll + self.older))
        slots[blocks, : self.older] = stacks[0, :, :-1]
        slots[blocks, self.older : self.older + len(obs)] = stacks[:, :, -1].transpose(0, 1)
        row = torch.arange(len(obs), device=obs.device).unsqueeze(1)
        began = torch.where(first[:, :, 0] & (row > 0), row, -self.older).cummax(0).values
        self.known.view(-1, self.unroll)[blocks, : len(obs)] = (
            (row - began).clamp(max=self.older).t()
        )

    def read(self, rows: Tensor) -> Tensor:
        """The stacks at the ring's `rows [L, N]`, as `[L, N, 1, C, H, W]`."""
        newest = (rows + (rows // self.unroll + 1) * self.older).unsqueeze(2)
        back = torch.arange(self.older, -1, -1, device=rows.device)
        known = self.known[rows].unsqueeze(2)
        stacks = self.frames.index_select(0, (newest - torch.minimum(back, known)).flatten())
        if self.zeros:
            stacks *= (back <= known).view(-1, 1, 1, 1)
        return stacks.view(*rows.shape, 1, -1, *stacks.shape[2:])
