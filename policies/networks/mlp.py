"""The dense stack that every network here is built from."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from policies.backends.compiled import Dense
from policies.config import Activation
from policies.networks.layers import HIDDEN_GAIN, Layer, Norm


class MLP(nn.Module):
    """Linear layers with an activation between them: `[N, inputs]` to `[N, outputs]`.

    A `norm` comes before each activation, and batch norm is applied to the input too. With
    `noise`, the weights are noisy. The compiled back end replaces `forward` with a faster form.
    """

    # Only that back end uses these: the kernels' passes, if they take this stack, and otherwise
    # whether wide products may be in bf16.
    dense: Dense | None = None
    bf16 = False

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        activation: Activation,
        gain: float,
        norm: Literal["none", "layer", "batch"] = "none",
        noise: float = 0.0,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.is_bare = norm == "none" and not noise
        sizes = [inputs, *hidden]
        self.layers = [Layer(*pair, HIDDEN_GAIN, noise) for pair in pairwise(sizes)]
        last = Layer(sizes[-1], outputs, gain, noise)
        # Stored vectors of weights have a bare stack's last layer first, and any other's last.
        if self.is_bare:
            self.last = last
        self.first = Norm(inputs, by_batch=True) if norm == "batch" else None
        self.hidden = nn.ModuleList(self.layers)
        self.norms = nn.ModuleList(Norm(size, norm == "batch") for size in hidden if norm != "none")
        self.last = last
        self.tensors = [t for layer in (*self.layers, last) for t in (layer.weight, layer.bias)]

    def forward(
        self, x: Tensor, frozen: bool = False, live: Tensor | None = None, again: bool = False
    ) -> Tensor:
        """With `frozen`, gradients reach the input but not the weights.

        `live` and `again` are for batch norm, as in `Norm`.
        """
        if self.first:
            x = self.first.forward(x, frozen, live, again)
        norms = self.norms
        for index, layer in enumerate(self.layers):
            x = layer.forward(x, frozen)
            if norms:
                x = norms[index].forward(x, frozen, live, again)
            x = x.tanh() if self.activation == "tanh" else x.relu()
        return self.last.forward(x, frozen)

    def plain(self, x: Tensor) -> Tensor:
        """`forward` as it is written here, which is the fastest form for a second derivative."""
        return MLP.forward(self, x)

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Rescales each unit's weights to length 1."""
        for layer in (*self.layers, self.last):
            layer.weight.div_(layer.weight.norm(dim=1, keepdim=True).clamp_(min=1e-12))
