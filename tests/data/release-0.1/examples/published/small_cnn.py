"""The first DQN's network (Mnih et al. 2013), at a third of the Nature CNN's arithmetic."""

import torch
from torch import nn


class SmallCNN(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        [(self.part, (frames, _, _))] = shapes.items()
        first, second = nn.Conv2d(frames, 16, 8, stride=4), nn.Conv2d(16, 32, 4, stride=2)
        dense = nn.Linear(32 * 9 * 9, 256)
        for layer in first, second, dense:
            nn.init.orthogonal_(layer.weight, 2**0.5)
            nn.init.zeros_(layer.bias)
        self.layers = nn.Sequential(
            first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), dense, nn.ReLU()
        )

    def forward(self, parts):
        return self.layers(parts[self.part].contiguous(memory_format=torch.channels_last))
