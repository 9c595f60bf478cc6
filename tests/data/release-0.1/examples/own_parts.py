"""An encoder, a network, a wrapper and a callback of your own. `own_parts.yaml` names them all."""

import gymnasium
import torch
from torch import nn


class Encoder(nn.Module):
    """Made from each part's shape by name. It gets the parts as normalised floats, `[N, ...]`."""

    def __init__(self, shapes, width=32):
        super().__init__()
        self.names = list(shapes)
        self.layers = nn.ModuleList(
            nn.Linear(torch.Size(s).numel(), width) for s in shapes.values()
        )

    def forward(self, parts):
        pairs = zip(self.names, self.layers, strict=True)
        return torch.cat([layer(parts[name].flatten(1)).tanh() for name, layer in pairs], dim=1)


class Residual(nn.Module):
    """Made from the number of its inputs, once for each head. Rollick adds the output layer."""

    def __init__(self, inputs, width=64):
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.block = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())

    def forward(self, x):
        x = self.first(x)
        return x + self.block(x)


class Slippery(gymnasium.Wrapper):
    """Now and then, another legal move is made instead."""

    def __init__(self, env, chance):
        super().__init__(env)
        self.chance = chance

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        self.legal, self.slips = info["action_mask"], 0
        return obs, info

    def step(self, action):
        if self.np_random.random() < self.chance:
            action, self.slips = self.np_random.choice(self.legal.nonzero()[0]), self.slips + 1
        *outcome, info = self.env.step(action)
        self.legal = info["action_mask"]
        return *outcome, info | {"slips": self.slips}


def stop_when_reliable(metrics):
    """`info_success` is the mean of `info["success"]` at the ends of the last 100 episodes.

    The first episodes to end are the lucky ones, so it waits for more.
    """
    return metrics["episodes"] >= 200 and metrics["info_success"] >= 0.95
