"""Attention over a set's items, and the scores for picking one, computed by the C kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from policies.backends import compiled
from policies.backends.compiled import Views, as_array, empty, second_derivative
from policies.networks.sets import ITEM_SIZE, ItemMLP, SetEncoder, item_scores


def compiled_preparation(
    encoder: SetEncoder, items: Tensor, flags: Tensor | None, mask: Tensor | None = None
) -> Tensor:
    """`SetEncoder.forward` in one pass."""
    normalizer = encoder.normalizer
    is_usual = items.dtype is torch.float32 and normalizer.clip and not normalizer.wide
    if items.requires_grad or not is_usual:
        return SetEncoder.forward(encoder, items, flags, mask)
    count, rows, features = items.shape
    flagged = None if flags is None else as_array(flags) != 0
    if encoder.follows_mask and mask is not None:
        flagged = as_array(mask[:, :rows])
    prepared = empty(count, rows, features + 1)
    statistics = *map(as_array, normalizer.acting_tensors()), normalizer.squashes
    compiled.kernels.prepare_items(statistics, as_array(items), flagged, flags is None, prepared)
    return torch.from_numpy(prepared)


class CompiledAttention:
    """`SetEncoder.attend` as one autograd node. It spends nothing on absent items."""

    def __init__(self, encoder: SetEncoder) -> None:
        self.encoder = encoder
        modules = encoder.embed, encoder.mix, encoder.layers
        self.views = Views([tensor for module in modules for tensor in module.parameters()])

    def __call__(self, prepared: Tensor, shift: Tensor | None) -> tuple[Tensor, Tensor]:
        if prepared.requires_grad or prepared.dtype is not torch.float32:
            return SetEncoder.attend(self.encoder, prepared, shift)
        if torch.is_grad_enabled():
            return _Attention.apply(shift, self, prepared, *self.views.tensors)
        return self.forward(prepared, shift, None)

    def forward(
        self, prepared: Tensor, shift: Tensor | None, saved: np.ndarray | None
    ) -> tuple[Tensor, Tensor]:
        count, items, _ = prepared.shape
        whole, each = empty(count, self.encoder.size), empty(count, items, ITEM_SIZE)
        described = self.described(prepared, shift, saved)
        strided = each, items * ITEM_SIZE
        compiled.kernels.attend(described, whole, strided, torch.get_num_threads())
        return torch.from_numpy(whole), torch.from_numpy(each)

    def described(self, prepared: Tensor, shift: Tensor | None, saved: np.ndarray | None) -> Any:
        """As the kernels take them."""
        shifts = None if shift is None else as_array(shift)
        return self.views.arrays(), as_array(prepared), shifts, saved


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shift: Tensor | None, form: CompiledAttention, prepared: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        count, items, entries = prepared.shape
        saved = empty(compiled.kernels.attended_size(count, items, entries - 1))
        ctx.form = form
        ctx.save_for_backward(torch.from_numpy(saved), shift, prepared, *tensors)
        return form.forward(prepared, shift, saved)

    @staticmethod
    def backward(ctx: Any, by_whole: Tensor, by_each: Tensor) -> tuple[Tensor | None, ...]:
        form, (saved, shift, prepared, *tensors) = ctx.form, ctx.saved_tensors
        if torch.is_grad_enabled():
            output = _joined(*SetEncoder.attend(form.encoder, prepared, shift))
            sources, grad = [prepared, *tensors], _joined(by_whole, by_each)
            return second_derivative(output, shift, sources, ctx.needs_input_grad, grad)
        described = form.described(prepared, shift, saved.numpy())
        by_layers = tuple(map(np.empty_like, described[0]))
        by_shift = None if shift is None else empty(*shift.shape)
        given, threads = (as_array(by_whole), _strided(by_each)), torch.get_num_threads()
        compiled.kernels.attend_backward(described, *given, by_layers, by_shift, threads)
        return _as_tensors([by_shift, None, None, *by_layers])


def compiled_scores(mlp: ItemMLP, items: Tensor, query: Tensor, frozen: bool) -> Tensor:
    """`ItemMLP.score_items` as one autograd node."""
    tensors = *mlp.key.weight_and_bias(frozen), *mlp.score.weight_and_bias(frozen)
    if items.dtype is not torch.float32:
        return item_scores(items, query, *tensors)
    if torch.is_grad_enabled():
        return _Scores.apply(items, query, *tensors)
    return _scores(items, query, tensors)[0]


def _scores(items: Tensor, query: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, Any]:
    """Also returns the arguments as the kernels take them."""
    described = tuple(map(as_array, tensors)), _strided(items), as_array(query)
    scores = empty(*items.shape[:2], len(tensors[-1]))
    compiled.kernels.score_items(described, scores, torch.get_num_threads())
    return torch.from_numpy(scores), described


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, items: Tensor, query: Tensor, *tensors: Tensor) -> Tensor:
        scores, ctx.described = _scores(items, query, tensors)
        ctx.save_for_backward(items, query, *tensors)
        return scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        items, *others = ctx.saved_tensors
        if torch.is_grad_enabled():
            # `query` may come from `items`, and that path is not this node's to follow.
            items, *others = (tensor.view_as(tensor) for tensor in (items, *others))
            needed = ctx.needs_input_grad[0], False, *ctx.needs_input_grad[1:]
            found = second_derivative(item_scores(items, *others), items, others, needed, grad)
            return found[0], *found[2:]
        layers, _, query = ctx.described
        by_layers = tuple(map(np.empty_like, layers))
        by_items, by_query = empty(*items.shape), np.empty_like(query)
        compiled.kernels.score_items_backward(
            ctx.described, as_array(grad), by_layers, by_items, by_query, torch.get_num_threads()
        )
        return _as_tensors([by_items, by_query, *by_layers])


def _strided(items: Tensor) -> tuple[np.ndarray, int]:
    """The memory that `[N, items, ITEM_SIZE]` spans, and the stride from one set to the next.

    Items that are some columns of a policy's features are read where they lie.
    """
    stride, width = items.stride(0), items.shape[1] * ITEM_SIZE
    if not len(items) or stride < width or items.stride()[1:] != (ITEM_SIZE, 1):
        return as_array(items), width
    span = (len(items) - 1) * stride + width
    return items.detach().as_strided([span], [1]).numpy(), stride


def _joined(whole: Tensor, each: Tensor) -> Tensor:
    return torch.cat([whole, each.flatten(1)], dim=1)


def _as_tensors(arrays: Sequence[np.ndarray | None]) -> tuple[Tensor | None, ...]:
    return tuple(None if array is None else torch.from_numpy(array) for array in arrays)
