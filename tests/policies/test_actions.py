import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as reference
from torch.testing import assert_close

from policies import action_selection
from policies import distributions as dist
from policies.config import ModelConfig
from policies.heads import make_policy
from policies.policy import Inputs
from policies.spaces import read_spec
from tests.envs import NUMBER

HYBRID = spaces.Tuple((spaces.MultiDiscrete([2, 4]), spaces.Box(-1, 1, (2,))))


def output_of(space, count, mask=None, gain=1.0, **model_config):
    policy = make_policy(read_spec((None,), NUMBER, space), ModelConfig(hidden=(), **model_config))
    torch.nn.init.normal_(policy.head.last.bias, std=gain)
    masks = None if mask is None else torch.tensor(mask).bool().expand(count, -1)
    return policy, policy.forward(Inputs({"observation": torch.zeros(count, 1)}, masks))


@torch.no_grad()
def drawn(policy, output):
    return action_selection.sample(policy, output, action_selection.Noise(0), with_log_prob=True)


def test_log_probabilities_and_entropies_match_torchs():
    policy, output = output_of(HYBRID, 50, mask=[1, 1, 0, 1, 1, 0])
    action = drawn(policy, output)
    log_prob, entropy = policy.log_prob(output, action.continuous, action.discrete)
    bias = policy.head.last.bias
    parts = [
        (reference.Normal(bias[6], 1), action.continuous[:, 0]),
        (reference.Normal(bias[7], 1), action.continuous[:, 1]),
        (reference.Categorical(logits=bias[:2]), action.discrete[:, 0]),
        (reference.Categorical(logits=bias[3:5]), action.discrete[:, 1] - 1),
    ]
    assert_close(log_prob, torch.stack([part.log_prob(x) for part, x in parts], dim=1))
    assert_close(action.log_prob, log_prob)
    assert_close(entropy[0], torch.stack([part.entropy() for part, _ in parts]))


def test_squashing_matches_torchs_and_is_finite_far_out():
    mean, log_std, noise = torch.randn(3, 20).mul(0.5).unbind()
    action, log_prob = dist.squash(mean, log_std, noise)
    normal = reference.Normal(mean, log_std.exp())
    squashed = reference.TransformedDistribution(normal, reference.TanhTransform())
    assert_close(log_prob, squashed.log_prob(action), atol=1e-3, rtol=1e-3)
    assert dist.squash(mean * 1000, log_std, noise)[1].isfinite().all()


@torch.no_grad()
def test_a_million_draws_follow_the_softmax_and_hold_no_illegal_action():
    policy, output = output_of(spaces.Discrete(4), 10**6, mask=[1, 0, 1, 1])
    counts = drawn(policy, output).discrete.flatten().bincount()
    assert counts[1] == 0
    assert_close(
        counts[[0, 2, 3]] / 1e6, policy.head.last.bias[[0, 2, 3]].softmax(0), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("gain", [1, 1e6])
def test_one_legal_action_among_thousands_has_no_entropy_and_finite_gradients(gain):
    policy, output = output_of(spaces.Discrete(5000), 3, np.arange(5000) == 17, gain)
    action = drawn(policy, output)
    log_prob, entropy = policy.log_prob(output, action.continuous, action.discrete)
    assert action.discrete.unique().tolist() == [17]
    assert entropy.abs().max() == 0 and log_prob.abs().max() == 0
    assert (
        torch.autograd.grad((log_prob + entropy).sum(), policy.head.last.bias)[0].isfinite().all()
    )


@torch.no_grad()
def test_exploration_is_uniform_over_legal_actions_and_for_each_agent_apart():
    policy, _ = output_of(spaces.Discrete(4), 1, head="q")
    policy.head.last.bias.copy_(torch.tensor([0.0, 9, 1, 0]))  # the highest is illegal
    mask = torch.tensor([True, False, True, True]).expand(60_000, -1)
    output = policy.forward(Inputs({"observation": torch.zeros(60_000, 1)}, mask))
    noise, epsilon = action_selection.Noise(0), torch.full((60_000, 1), 0.3)
    for action, shares in [
        (action_selection.epsilon_greedy(policy, output, epsilon, noise), [0.1, 0, 0.8, 0.1]),
        (action_selection.uniform(policy, output, noise), [1 / 3, 0, 1 / 3, 1 / 3]),
        (action_selection.greedy(policy, output), [0.0, 0, 1, 0]),
    ]:
        counts = action.discrete.flatten().bincount(minlength=4)
        assert counts[1] == 0
        assert_close(counts / 60_000, torch.tensor(shares), atol=0.01, rtol=0)
