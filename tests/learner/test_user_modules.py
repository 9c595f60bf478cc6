"""A user's modules that behave otherwise on a GPU. On the CPU, stand-ins do what cuDNN does."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers import parts, rounds
from tests.learner.devices import on_each_device


class StrictLSTM(nn.LSTM):
    def flatten_parameters(self):
        super().flatten_parameters()
        for weight in self.parameters():
            weight.data = weight.data.clone()

    def forward(self, x):
        assert self.training or not torch.is_grad_enabled(), "cuDNN has no such backward pass"
        return super().forward(x)


class Recurrent(nn.Module):
    def __init__(self, inputs, dropout=0.0):
        super().__init__()
        self.lstm = StrictLSTM(inputs, 4, num_layers=2, dropout=dropout)

    def forward(self, x):
        return self.lstm(x[None])[0][0]


class Flattening(Recurrent):
    def forward(self, x):
        self.lstm.flatten_parameters()
        return super().forward(x)


class Assigning(Recurrent):
    def forward(self, x):
        with torch.inference_mode(False):
            for weight in self.parameters():
                weight.data = weight.data.clamp(-9, 9)
        return super().forward(x)


class Dropping(Recurrent):
    def __init__(self, inputs):
        super().__init__(inputs, dropout=0.5)


class DroppingInTraining(Dropping):
    training_mode = True


def trained(algo, network, device="cpu"):
    worker, learner = parts(algo, "CartPole-v1", model__network=network, device=device)
    before = learner.state()["model"]
    rounds(worker, learner, 3)
    after = learner.state()["model"]
    own = [name for name in after if name.startswith("policy") and "weight_ih" in name]
    assert own and not any(np.array_equal(before[name], after[name]) for name in own)
    return learner


@on_each_device
@pytest.mark.parametrize("network", [Flattening, Assigning, Dropping])
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_it_learns_what_the_plain_module_learns(algo, network, device):
    found, wanted = (trained(algo, one, device).weights().vector for one in (network, Recurrent))
    np.testing.assert_allclose(found, wanted, atol=0 if device == "cpu" else 1e-3)


def test_dropout_acts_only_in_the_loss_of_a_module_that_asks_for_it():
    learner = trained("dqn", DroppingInTraining)
    assert not np.array_equal(learner.weights().vector, trained("dqn", Dropping).weights().vector)
    network = next(m for m in learner.model.modules() if isinstance(m, Dropping))
    assert torch.equal(network(torch.ones(2, 4)), network(torch.ones(2, 4)))
