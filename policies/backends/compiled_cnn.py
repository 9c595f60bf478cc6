"""An image encoder's normalisation and convolutions, computed by the C kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policies.backends import compiled
from policies.backends.compiled import as_array, empty, second_derivative


class Convolutions(NamedTuple):
    """Square convolutions without padding, each followed by a ReLU.

    `statistics` are the channels' scale, center and limit. Beyond the limit it `squashes`, or else
    cuts. `plain(images)` is the plain form.
    """

    strides: Sequence[int]
    statistics: Sequence[Tensor]
    squashes: bool
    plain: Callable[[Tensor], Tensor]

    def __call__(self, images: Tensor, *tensors: Tensor) -> Tensor:
        """`[N, C, H, W]` to `[N, features]`. `tensors` are each weight and bias in turn.

        The images are bytes or float32, and get no gradient.
        """
        if torch.is_grad_enabled():
            return _Node.apply(images, self, *tensors)
        return self.forward(images, tensors, keep=False)[0]

    def forward(self, images: Tensor, tensors: Sequence[Tensor], keep: bool) -> tuple[Tensor, Any]:
        count, _, height, width = images.shape
        sizes = []
        for weight, stride in zip(tensors[::2], self.strides, strict=True):
            height, width = ((side - weight.shape[2]) // stride + 1 for side in (height, width))
            sizes.append(len(weight) * height * width)
        output = torch.empty(count, sizes[-1], dtype=torch.float32)
        saved = torch.empty(count, sum(sizes), dtype=torch.float32).numpy() if keep else None
        network = self.described(images, tensors, (2, 3, 1, 0))
        compiled.kernels.convolve(network, output.numpy(), saved, torch.get_num_threads())
        return output, saved

    def described(self, images: Tensor, tensors: Sequence[Tensor], axes: Sequence[int]) -> Any:
        """As the kernels take them, with the weights' `axes` in the order that a pass reads."""
        layers = tuple(
            (weight.shape[2], stride, as_array(bias), as_array(weight.detach().permute(*axes)))
            for weight, bias, stride in zip(tensors[::2], tensors[1::2], self.strides, strict=True)
        )
        statistics = (*map(as_array, self.statistics), self.squashes)
        return as_array(images), images.dtype == torch.uint8, statistics, layers


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, convolutions: Convolutions, *tensors: Tensor) -> Tensor:
        output, saved = convolutions.forward(images, tensors, keep=True)
        ctx.convolutions = convolutions
        ctx.save_for_backward(torch.from_numpy(saved), images, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        convolutions, (saved, images, *tensors) = ctx.convolutions, ctx.saved_tensors
        if torch.is_grad_enabled():
            output = convolutions.plain(images)
            return second_derivative(output, images, tensors, ctx.needs_input_grad, grad)
        network = convolutions.described(images, tensors, (2, 0, 3, 1))
        flat, threads = empty(sum(t.numel() for t in tensors)), torch.get_num_threads()
        compiled.kernels.convolve_backward(network, saved.numpy(), as_array(grad), flat, threads)
        found = list(torch.from_numpy(flat).split([tensor.numel() for tensor in tensors]))
        for place in range(0, len(found), 2):
            outputs, channels, height, width = tensors[place].shape
            found[place] = found[place].view(height, width, channels, outputs).permute(3, 2, 0, 1)
        return None, None, *found
