"""Operations over joined branches, against a loop over each branch."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from policies import action_selection
from policies.branches import ILLEGAL, Branches
from policies.config import ModelConfig
from policies.heads import make_policy
from policies.policy import Inputs
from policies.spaces import read_spec
from tests.envs import NUMBER

SIZES = [[5], [1], [3, 3], [2, 4, 1], [2, 300, 3, 2, 40, 290], [1000] + [2] * 50]


@pytest.mark.parametrize("sizes", SIZES)
def test_each_operation_equals_a_loop_over_the_branches(sizes):
    branches, scores = Branches(sizes), torch.randn(7, sum(sizes))
    pieces = scores.split(sizes, dim=1)

    def each(function):
        return torch.stack([function(piece) for piece in pieces], dim=1)

    log_probs = branches.log_softmax(scores)
    assert_close(log_probs, torch.cat([piece.log_softmax(1) for piece in pieces], dim=1))
    assert_close(branches.centered(scores), torch.cat([p - p.mean(1, True) for p in pieces], dim=1))
    assert_close(branches.sum(scores), each(lambda piece: piece.sum(1)))
    assert_close(branches.argmax(scores), each(lambda piece: piece.argmax(1)))
    assert_close(branches.max(scores), each(lambda piece: piece.amax(1)))
    assert_close(branches.chosen(scores, branches.argmax(scores)), branches.max(scores))
    entropy = each(lambda piece: torch.distributions.Categorical(logits=piece).entropy())
    assert_close(branches.entropy(log_probs), entropy)


def test_argmax_keeps_to_the_combinations_unless_a_mask_leaves_none():
    scores = torch.tensor([[0, 1, 3, 0, 1], [0, 5, 3, 0, 1], [ILLEGAL, 0, 0, ILLEGAL, ILLEGAL]])
    found = Branches([2, 3], [(0, 0), (1, 1), (1, 2)]).argmax(scores)
    assert found.tolist() == [[0, 0], [1, 2], [1, 0]]


@pytest.mark.parametrize("sizes", [*SIZES, list(range(1, 200))])
def test_padding_adds_at_most_a_quarter(sizes):
    blocks = Branches(sizes).blocks(torch.zeros(1, sum(sizes)))
    assert len(blocks) <= 10
    assert sum(block.numel() for block in blocks) <= 1.25 * sum(sizes) + 64 * len(blocks)


@pytest.mark.parametrize("sizes", SIZES)
@torch.no_grad()
def test_every_way_to_choose_is_legal_and_a_draw_has_the_learners_log_probability(sizes):
    policy = make_policy(read_spec((None,), NUMBER, spaces.MultiDiscrete(sizes)), ModelConfig())
    policy.head.last.weight.mul_(300)
    mask = torch.rand(50, sum(sizes)) < 0.5
    mask[:, np.cumsum(sizes) - 1] = True
    output = policy.forward(Inputs({"observation": torch.randn(50, 1)}, mask))
    noise = action_selection.Noise(0)
    drawn, greedy = (
        action_selection.sample(policy, output, noise, with_log_prob=True),
        action_selection.greedy(policy, output),
    )
    never = action_selection.epsilon_greedy(policy, output, torch.zeros(50, 1), noise)
    for choice in (drawn, greedy, action_selection.uniform(policy, output, noise)):
        assert (choice.discrete < torch.tensor(sizes)).all()
        assert policy.branches.chosen(mask, choice.discrete).all()
    assert (never.discrete == greedy.discrete).all()
    log_prob, _ = policy.log_prob(output, *drawn[:2])
    assert_close(drawn.log_prob, log_prob, atol=1e-5, rtol=0)
