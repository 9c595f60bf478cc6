"""User code that ends its process, floods its output, or says which process it is in."""

import os
import sys

from torch import nn

from tests.envs import Counter


class Network(nn.Linear):
    """Calls `sys.exit` in its tenth pass that is learned from."""

    def __init__(self, inputs):
        super().__init__(inputs, 4)
        self.left = 10

    def forward(self, x):
        y = super().forward(x)
        self.left -= y.requires_grad
        if self.left == 0:
            sys.exit(0)
        return y


class Chatty(Counter):
    def step(self, action):
        print("stepping", flush=True)
        return super().step(action)


class Signed(Counter):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {f"process{os.getpid()}": 1}
