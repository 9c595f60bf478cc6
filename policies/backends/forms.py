"""Swaps the compiled back end's fast forms into networks, which are written in plain torch.

A form is set on the instance, where it hides the class's method. It is a partial or an object, so
that a deep copy of the network gets a form that reads the copy's weights.
"""

from functools import partial

import torch
from torch import Tensor, nn

from policies.backends.compiled import CompiledMLP, Dense, as_array, can_compute
from policies.backends.compiled_batch_norm import BatchNormedForward
from policies.backends.compiled_sets import CompiledAttention, compiled_preparation, compiled_scores
from policies.backends.cpu_mlp import FusedForward
from policies.backends.cpu_recurrent import fused_sequence
from policies.networks.encoders import ImageEncoder
from policies.networks.layers import Layer
from policies.networks.mlp import MLP
from policies.networks.recurrent import RecurrentCore
from policies.networks.sets import ItemMLP, SetEncoder


def swap_in_fast_forms(module: nn.Module) -> None:
    """An MLP is computed as a whole where a form takes it, and otherwise layer by layer."""
    match module:
        case MLP(is_bare=True) if can_compute(module.tensors):
            module.dense = Dense(module.tensors, module.activation)
            vars(module)["forward"] = partial(_compiled_mlp, module, module.dense)
        case MLP(is_bare=True):
            vars(module)["forward"] = FusedForward(module)
        case MLP() if module.first and not module.last.noise and can_compute(module.tensors):
            vars(module)["forward"] = BatchNormedForward(module)
        case Layer() if can_compute([module.weight, module.bias]):
            vars(module)["forward"] = partial(_compiled_layer, module)
        case RecurrentCore():
            vars(module)["sequence"] = partial(fused_sequence, module)
        case ImageEncoder():
            module.use_kernels()
        case SetEncoder():
            vars(module)["forward"] = partial(compiled_preparation, module)
            if hasattr(module, "layers"):
                vars(module)["attend"] = CompiledAttention(module)
        case ItemMLP() if module.scores:
            vars(module)["score_items"] = partial(compiled_scores, module)
            swap_in_fast_forms(module.rest)
            swap_in_fast_forms(module.query)
        case _:
            for child in module.children():
                swap_in_fast_forms(child)


def _compiled_mlp(mlp: MLP, dense: Dense, x: Tensor, frozen: bool = False) -> Tensor:
    if x.dim() != 2 or x.dtype is not torch.float32:
        return MLP.forward(mlp, x, frozen)
    if not torch.is_grad_enabled():
        return torch.from_numpy(dense(as_array(x)))
    tensors = [t.detach() for t in dense.tensors] if frozen else dense.tensors
    return CompiledMLP.apply(x, dense, *tensors)


def _compiled_layer(layer: Layer, x: Tensor, frozen: bool = False) -> Tensor:
    """As an MLP of one layer, which applies no activation. Noise gives each call new weights."""
    tensors = layer.weight_and_bias(frozen)
    if x.dim() != 2 or x.dtype is not torch.float32:
        return nn.functional.linear(x, *tensors)
    return CompiledMLP.apply(x, Dense(tensors, "relu"), *tensors)
