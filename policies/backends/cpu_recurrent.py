"""Whole sequences on a CPU, computed faster than by a loop of `RecurrentCore.step`."""

from typing import Any

import torch
from torch import Tensor, nn

from policies.networks.recurrent import RecurrentCore


def fused_sequence(
    core: RecurrentCore, x: Tensor, first: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """In place of `RecurrentCore.sequence`."""
    if core.lstm:
        return lstm_by_episode(core.rnn, x, first, memory)
    input_weight, weight, input_bias, bias = core.tensors
    inputs = nn.functional.linear(x, input_weight, input_bias)
    outputs = FusedGRU.apply(inputs, first, memory, weight, bias)
    return outputs.flatten(0, 1), outputs[-1]


def lstm_by_episode(
    lstm: nn.RNNBase, x: Tensor, first: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """torch's fused LSTM cannot clear memory midway, so each episode gets its own column.

    It does not give the memory at each column's end either, so the memory returned is empty.
    """
    rows = torch.arange(len(x), device=x.device).unsqueeze(1)
    opens = first | (rows == 0)
    column = opens.t().flatten().cumsum(0).view(-1, len(x)).t() - 1
    row = rows - torch.where(opens, rows, 0).cummax(0).values
    length, width = int(row.max()) + 1, int(column[-1, -1]) + 1
    place = (row * width + column).flatten()
    spread = x.new_zeros(length * width, lstm.hidden_size).index_copy(0, place, x.flatten(0, 1))
    kept = torch.where(first[0].unsqueeze(1), 0, memory)
    start = memory.new_zeros(width, memory.shape[1]).index_copy(0, column[0], kept)
    halves = tuple(half.contiguous() for half in start.unsqueeze(0).split(lstm.hidden_size, dim=2))
    outputs, _ = lstm(spread.view(length, width, -1), halves)
    return outputs.flatten(0, 1).index_select(0, place), memory[:, :0]


class FusedGRU(torch.autograd.Function):
    """A GRU over `[T, N]` rows as one autograd node.

    torch has no fused GRU for CPUs, and its loop records a dozen nodes a row. Here everything
    that does not depend on the recurrence is done for all rows at once.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, first: Tensor, memory: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        size = memory.shape[1]
        keep = (~first).unsqueeze(2).to(memory.dtype)
        # Gates lead the columns, so that each is contiguous: [T, 3, N, size].
        inputs = inputs.unflatten(2, (3, size)).transpose(1, 2)
        gates = (
            bias.view(3, 1, size).expand(inputs.shape).clone(memory_format=torch.contiguous_format)
        )
        gates[:, :2] += inputs[:, :2]
        new = inputs[:, 2].clone(memory_format=torch.contiguous_format)
        weights = weight.view(3, size, size).transpose(1, 2).contiguous()
        before, outputs = torch.empty_like(new), torch.empty_like(new)
        reset, update, recalled = gates.unbind(1)
        thrice = before.unsqueeze(1).expand(gates.shape)
        arrays = keep, before, thrice, gates, gates[:, :2], reset, update, recalled, new, outputs
        for k, h, h3, g, rz, r, z, c, n, out in zip(*(a.unbind() for a in arrays), strict=True):
            torch.mul(memory, k, out=h)
            g.baddbmm_(h3, weights)
            rz.sigmoid_()
            memory = torch.lerp(n.addcmul_(r, c).tanh_(), h, z, out=out)
        ctx.save_for_backward(keep, before, gates, new, weight)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The compiled back end's GRU has no second derivative. Set `backend` to torch, or "
                "`model.memory` to lstm."
            )
        keep, before, gates, new, weight = ctx.saved_tensors
        reset, update, recalled = gates.unbind(1)
        # How a row's output moves with each gate's input, [T, N, 3, size].
        by_new = torch.ops.aten.tanh_backward(1 - update, new)
        by_reset = torch.ops.aten.sigmoid_backward(by_new * recalled, reset)
        by_update = torch.ops.aten.sigmoid_backward(before - new, update)
        slopes = torch.stack([by_reset, by_update, by_new * reset], dim=2)
        total = grad.clone(memory_format=torch.contiguous_format)
        arrays = total, total.unsqueeze(2), slopes, slopes.flatten(2), update, keep
        rows = list(zip(*(a.unbind() for a in arrays), strict=True))
        carried, kept = torch.zeros_like(total[0]), keep[0]
        for d, d3, slope, flat, z, k in reversed(rows):
            d.addcmul_(carried, kept)
            slope.mul_(d3)
            carried, kept = (d * z).addmm_(flat, weight), k
        flat = slopes.view(-1, weight.shape[0])
        grad_weight, grad_bias = flat.t().mm(before.flatten(0, 1)), flat.sum(0)
        torch.mul(by_new, total, out=slopes[:, :, 2])
        return slopes.flatten(2), None, carried * kept, grad_weight, grad_bias
