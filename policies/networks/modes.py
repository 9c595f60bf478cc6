"""Evaluation and training mode, in a form in which torch's RNNs also learn on a GPU."""

from torch import nn


def to_evaluation_mode(module: nn.Module) -> None:
    for part in module.modules():
        part.training = False
    _prepare_rnns(module)


def to_training_mode(module: nn.Module) -> None:
    """Through `train`, which a module may override to leave some of its parts out."""
    _prepare_rnns(module.train())


def _prepare_rnns(module: nn.Module) -> None:
    """cuDNN refuses a backward pass in evaluation mode, so an RNN's mode becomes its dropout."""
    for rnn in module.modules():
        if isinstance(rnn, nn.RNNBase):
            dropout = vars(rnn).setdefault("dropout_in_training", rnn.dropout)
            rnn.dropout, rnn.training = dropout if rnn.training else 0.0, True
            vars(rnn)["flatten_parameters"] = _leave_parameters


def _leave_parameters() -> None:
    """On a GPU, `flatten_parameters` would move weights whose addresses a CUDA graph holds."""
