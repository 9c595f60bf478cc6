import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from learner.optimizer import Adam, Optimizer, ParameterGroup, gradients_of


@pytest.mark.parametrize("decay", [0, 0.5])
def test_the_flat_adam_equals_torchs(decay):
    ours = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1))
    theirs = copy.deepcopy(ours)
    adam = Adam(dict(ours.named_parameters()), 0.5, decay)
    reference = torch.optim.AdamW(theirs.parameters(), 0.01, eps=1e-5, weight_decay=decay)
    for scale in [0.01, 10] * 5:
        x = torch.randn(8, 3)
        adam.apply(gradients_of(scale * ours(x).square().mean(), list(ours.parameters())), 0.01)
        reference.zero_grad()
        (scale * theirs(x).square().mean()).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        reference.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_groups_step_apart_with_their_own_rate_and_decay():
    ours = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1))
    theirs = copy.deepcopy(ours)
    groups = {"last": ParameterGroup(ours[1], lr=0.03, weight_decay=0.5)}
    optimizer = Optimizer(ours, nn.Module(), nn.Module(), groups, lr=0.01, max_grad_norm=1e9)
    references = {
        "main": torch.optim.Adam(theirs[0].parameters(), 0.005, eps=1e-5),
        "last": torch.optim.AdamW(theirs[1].parameters(), 0.015, eps=1e-5, weight_decay=0.5),
    }
    for names in [["main"], ["main"], ["last"], ["main", "last"]] * 3:
        x = torch.randn(8, 3)
        optimizer.minimize(ours(x).square().mean(), 0.005, names)  # halfway down a schedule
        theirs.zero_grad()
        theirs(x).square().mean().backward()
        for name in names:
            references[name].step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_parameter_is_in_one_group_only():
    model = nn.Linear(1, 1)
    groups = {"one": ParameterGroup(model), "other": ParameterGroup([model.bias])}
    with pytest.raises(ValueError, match="in another group too"):
        Optimizer(model, nn.Module(), nn.Module(), groups, lr=1, max_grad_norm=1)
