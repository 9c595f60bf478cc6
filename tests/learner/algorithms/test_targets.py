"""Targets worked out by hand, from networks whose outputs are set."""

import math
from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from learner.inputs import flat, policy_inputs
from tests.envs import Crowd, Relay, Strict
from tests.helpers import parts, tensors


def set_outputs(mlp, values):
    mlp.last.weight.data.zero_()
    mlp.last.bias.data.copy_(torch.tensor(values))


def targets_of(worker, learner):
    rows = tensors(worker.collect(learner.weights())[0])
    with torch.no_grad():
        return rows, learner.update.targets(rows, len(rows.live))


@pytest.mark.parametrize("double", [False, True])
def test_the_target_maximum_uses_the_next_mask(double):
    settings = {"double": double, "dueling": False, "n_step": 1, "gamma": 0.5}
    worker, learner = parts("dqn", partial(Strict, mask="info"), **settings)
    set_outputs(learner.model.policies["group_0"].head, [3.0, 2, 1])
    set_outputs(learner.update.target.policies["group_0"].head, [10.0, 20, 30])
    rows, targets = targets_of(worker, learner)
    batch = rows.groups["group_0"]
    values = torch.tensor([10.0, 20, 30])
    legal = batch.mask[1:]
    best = values[legal.int().argmax(3)] if double else (values * legal).amax(3)
    expected = batch.reward + 0.5 * best * ~batch.terminated
    assert len(best[batch.live].unique()) == 3
    assert_close(targets["group_0"].target[batch.live], expected[batch.live])


@pytest.mark.parametrize("lam", [None, 0])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_the_team_value_goes_on_after_a_death_and_counts_who_is_there(ending, lam):
    settings = {"dueling": False, "n_step": 1, "gamma": 0.5, "unroll": 5, "lam": lam}
    worker, learner = parts("vdn", partial(Relay, ending), **settings)
    set_outputs(learner.update.target.policies["group_0"].head, [100.0, 100])
    td_target = targets_of(worker, learner)[1]["team"]
    assert td_target.target[:4, 0, 0].tolist() == [
        50,
        5 + 50,
        1 + 50,
        1 + 50 * (ending == "truncated"),
    ]
    assert td_target.live[:, 0, 0].tolist() == [1, 1, 1, 1, 0]


def test_no_illegal_value_reaches_the_mixer():
    worker, learner = parts("qmix", partial(Crowd, mask="info"), dueling=False, n_step=1)
    for policy in learner.update.target.policies.values():
        set_outputs(policy.head, [0.0, 0, 0])
    rows = tensors(worker.collect(learner.weights())[0])
    for batch in rows.groups.values():
        batch.mask[:] = torch.tensor([True, True, False])
    update = learner.update
    before = update.targets(rows, 8)["team"].target
    for policy in (*update.target.policies.values(), *learner.model.policies.values()):
        set_outputs(policy.head, [0.0, 0, 1000])
    assert_close(update.targets(rows, 8)["team"].target, before)


@pytest.mark.parametrize("algo", ["qmix", "mappo"])
def test_the_global_state_feeds_the_critic_and_not_the_policy(algo):
    worker, learner = parts(algo, Relay)
    rollout, _ = worker.collect(learner.weights())
    before = learner.compute_gradients(rollout)
    rollout.rows.state["state"][:] *= -1
    after = learner.compute_gradients(rollout)
    assert any((before[name] != after[name]).any() for name in before if "policy" not in name)
    assert [part.name for part in learner.model.policies["group_0"].spec.inputs] == [
        "observation",
        "#agent",
    ]


def hybrid_sac():
    space = spaces.Tuple((spaces.Discrete(4), spaces.Box(-1, 1, (2,))))
    worker, learner = parts("sac", partial(Strict, space, "info"), entropy_share=0.5)
    batch = tensors(worker.collect(learner.weights())[0]).groups["group_0"]
    policy, twin_critics = learner.model.policies["group_0"], learner.model.critics["group_0"]
    return learner, policy, twin_critics, batch


def test_sacs_soft_value_is_the_lesser_expectation_plus_both_bonuses():
    _, policy, twin_critics, batch = hybrid_sac()
    set_outputs(policy.head, [0.0] * 8)
    set_outputs(twin_critics.first, [1.0, 2, 3, 4])
    set_outputs(twin_critics.second, [5.0, 6, 7, 8])
    output, mask = policy.forward(flat(policy_inputs(batch))), batch.mask.flatten(0, 2)
    value, _ = twin_critics.soft_value(output, torch.tensor([0.1, 0.3]).log(), torch.zeros(2))
    legal = mask.sum(1)
    expected = (mask * torch.arange(1, 5)).sum(1) / legal + 0.3 * legal.log()
    assert_close(value, expected + 0.1 * math.log(2 * math.pi))


def test_sacs_entropy_target_counts_legal_actions_only():
    learner, policy, _, batch = hybrid_sac()
    output = policy.forward(flat(policy_inputs(batch)))
    target = learner.update.target_entropy(output)
    assert target[:, 0].unique().tolist() == [-2]
    assert_close(target[:, 1], 0.5 * batch.mask.flatten(0, 2).sum(1).log())


@pytest.mark.parametrize(
    ("outputs", "sign"), [([0.0] * 8, 1), ([40.0, 30, 20, 10, 0, 0, -4, -4], -1)]
)
def test_sacs_temperatures_fall_with_spare_entropy_and_rise_without(outputs, sign):
    space = spaces.Tuple((spaces.Discrete(4), spaces.Box(-1, 1, (2,))))
    worker, learner = parts("sac", partial(Strict, space, "info"))
    set_outputs(learner.model.policies["group_0"].head, outputs)
    gradients = learner.compute_gradients(worker.collect(learner.weights())[0])
    assert (sign * gradients["critic.group_0.log_temperature"] > 0).all()
