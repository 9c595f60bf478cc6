"""A small board: convolutions that keep every cell, so that a pattern is learned once for all."""

import torch
from torch import Tensor, nn

from policies.config import SET_WIDTH
from policies.networks.layers import initialized
from policies.parts import Part

# Together they see three cells to each side.
KERNELS = 5, 3
# The numbers of each cell that the dense layer reads, and its outputs.
NARROW, DENSE = 8, 96


class BoardCNN(nn.Module):
    size = DENSE + SET_WIDTH

    def __init__(self, part: Part) -> None:
        super().__init__()
        (channels, height, width), layers = part.stored_shape, list[nn.Module]()
        self.by_column = part.places == width
        for kernel in KERNELS:
            layers += [initialized(nn.Conv2d(channels, SET_WIDTH, kernel, padding=kernel // 2))]
            layers += [nn.ReLU(True)]
            channels = SET_WIDTH
        self.convolutions = nn.Sequential(*layers)
        self.narrow = initialized(nn.Linear(SET_WIDTH, NARROW))
        self.dense = initialized(nn.Linear(NARROW * height * width, DENSE))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The whole board's features, and each column's or cell's as those of a set's items."""
        cells = self.convolutions(image.contiguous(memory_format=torch.channels_last))
        cells = cells.permute(0, 2, 3, 1)
        columns = cells.max(1).values
        whole = self.dense(self.narrow(cells).relu().flatten(1)).relu(), columns.max(1).values
        places = columns if self.by_column else cells.flatten(1, 2)
        return torch.cat(whole, dim=1), nn.functional.pad(places, (0, 1), value=1.0)
