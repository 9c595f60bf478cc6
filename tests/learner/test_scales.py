"""The size and the offset of rewards and observations make no difference to what is learned."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward

import rollick
from policies.model import pack
from policies.networks.normalizer import ObservationNormalizer, RewardScale
from policies.parts import Part
from tests.envs import Counter
from tests.helpers import DISTINCT, ON_POLICY, only, parts, rounds, train


def cartpole(reward=1.0, seen=1.0, constant=0.0):
    """With a fifth entry that never changes."""
    env = TransformReward(gymnasium.make("CartPole-v1"), lambda r: r * reward)
    space = spaces.Box(-np.inf, np.inf, (5,))
    return TransformObservation(env, lambda obs: np.append(obs * seen, constant), space)


def parameters_after_training(algo, **env_args):
    worker, learner = parts(algo, partial(cartpole, **env_args))
    rounds(worker, learner, 5)
    assert learner.updates
    return pack(list(learner.model.parameters()))


@pytest.mark.parametrize("algo", DISTINCT)
def test_rewards_of_any_size_give_the_same_weights(algo):
    """Powers of two change no rounding. These are about 1e-8 and 1e8."""
    usual = parameters_after_training(algo)
    for reward in (2.0**-27, 2.0**27):
        np.testing.assert_allclose(parameters_after_training(algo, reward=reward), usual, atol=1e-5)


@pytest.mark.parametrize("change", [{"constant": 101325.0}, {"seen": 2.0**-20}, {"seen": 2.0**27}])
def test_observations_of_any_size_give_the_same_weights(change):
    """Before the first statistics, Q-learning acts at random and so sees the same episodes."""
    usual = parameters_after_training("dqn")
    np.testing.assert_allclose(parameters_after_training("dqn", **change), usual, atol=1e-5)


@pytest.mark.parametrize("reward", [1e-8, 1e8])
@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac", "vdn"])
def test_values_are_given_in_the_environments_units(algo, reward, tmp_path):
    more = {} if algo in ON_POLICY else {"updates_per_step": 0.3}
    train(tmp_path, algo, partial(Counter, 1, reward=reward), 600, lr=0.03, **more)
    agent = rollick.load(tmp_path)
    bonus = 0.2 if algo == "sac" else 0  # its soft value includes the entropy
    assert agent.value([0]) == pytest.approx(reward, rel=0.1 + bonus, abs=0)
    if algo == "dqn":
        assert agent.logits([0]).max() == agent.value([0])


@pytest.mark.parametrize("algo", ["dqn", "sac", "qmix"])
def test_a_new_unit_changes_no_q_value(algo):
    worker, learner = parts(algo, cartpole, model__clock=True)
    rounds(worker, learner, 3)
    algorithm, rows = learner.update, learner.update.replay.draw(8).rows
    rows.groups["group_0"].reward[:] = 0  # the targets are then the next values
    for twin_critics in learner.model.critics.values():
        twin_critics.log_temperature.data.fill_(-50)

    @torch.no_grad()
    def next_values():
        torch.manual_seed(0)
        (samples,) = algorithm.targets(rows, 1).values()
        return samples.target * learner.model.q_scale("group_0").unit

    before, larger = next_values(), learner.update.replay.draw(8).rows
    larger.groups["group_0"].reward[:] = 1000
    algorithm._as_learned(larger, adapt=True)
    assert learner.model.q_scale("group_0").unit > 10 and before.abs().max() > 0
    torch.testing.assert_close(next_values(), before)


def test_the_unit_ignores_rewards_of_zero_and_rows_that_are_not_live():
    scale, live = RewardScale(), torch.tensor([True, True, True, False])
    assert scale.update(torch.zeros(4, 1), live) == 1 and scale.unit == 1
    assert scale.update(torch.tensor([[0.0], [-5], [5], [99]]), live) == 1 and scale.unit == 5
    assert scale.update(torch.tensor([[0.0], [0], [250**0.5], [0]]), live) == pytest.approx(0.5)


def normalizer_of(size):
    return ObservationNormalizer(Part("x", (), "vector", (size,), "float32"), size, clip=True)


def test_an_entry_that_was_constant_is_not_amplified():
    normalizer = normalizer_of(3)
    normalizer.update(torch.tensor([0.0, 1, 101325]).expand(50, 3), torch.ones(50, dtype=bool))
    assert normalizer(torch.tensor([1.0, 2, 202650])).tolist() == pytest.approx([1, 1, 1])


def test_a_softmax_over_q_values_has_its_temperature_in_reward_units():
    settings = {"exploration": "softmax", "temperature": 1000, "warmup": 0, "unroll": 1000}
    worker, learner = parts("dqn", Counter, dueling=False, **settings)
    policy = learner.model.policies["group_0"]
    policy.head.last.weight.data.zero_()
    policy.head.last.bias.data[:] = torch.tensor([0, np.log(3)])
    policy.reward_scale.unit[:] = 1000
    assert only(worker.collect(learner.weights())[0]).discrete.mean() == pytest.approx(
        0.75, abs=0.03
    )


def test_frozen_statistics_stay_as_they_were_saved(tmp_path):
    train(tmp_path, "ppo", "CartPole-v1")
    before = rollick.store.checkpoints.latest(tmp_path).learner["model"]
    rollick.resume(tmp_path, steps=300, settings={"observation_statistics": "freeze"})
    after = rollick.store.checkpoints.latest(tmp_path).learner["model"]
    same = {name for name in before if np.array_equal(before[name], after[name])}
    assert {name for name in before if "encoder" in name} <= same < set(before)


def after_loading(first, second):
    """A normaliser that has seen `first`, was saved and loaded, and has then seen `second`."""
    old, new = normalizer_of(first.shape[1]), normalizer_of(first.shape[1])
    old.update(first, torch.ones(len(first), dtype=bool))
    new.load_state_dict(old.state_dict())
    for _ in range(2):
        new.update(second, torch.ones(len(second), dtype=bool))
    return old, new


def test_after_a_shift_entries_keep_their_meaning_unless_they_had_hardly_varied():
    near = torch.randn(2000, 4) * torch.tensor([0.1, 1, 1e-4, 0])
    far = torch.randn(2000, 4) * torch.tensor([3, 1, 1, 0]) + torch.tensor([0, 0, 0, 7])
    old, new = after_loading(near, far)
    torch.testing.assert_close(new(far)[:, :2], ((far - old.center) * old.scale)[:, :2])
    assert new(far)[:, 0].max() > 50
    assert new(far)[:, 2].std() == pytest.approx(1, abs=0.01) and not new(far)[:, 3].any()


def test_without_a_shift_the_statistics_go_on():
    old, new = after_loading(torch.randn(1000, 2), torch.randn(500, 2) + 1)
    assert new.count == 2000 and (new.center - old.center).tolist() == pytest.approx(
        [0.5] * 2, abs=0.1
    )


def test_a_resumed_run_says_that_it_holds_its_statistics(tmp_path, caplog):
    train(tmp_path, "ppo", cartpole)
    rollick.resume(tmp_path, steps=200)
    assert "far from" not in caplog.text
    rollick.resume(tmp_path, steps=300, settings={"env_args.seen": 20})
    assert caplog.text.count("far from those that the policy learned on") == 1


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_a_policy_does_not_drift_before_the_first_reward(backend):
    unpaid = partial(cartpole, reward=0.0)
    worker, learner = parts("ppo", unpaid, backend=backend, entropy_weight=0.0)
    (policy,), (critic,) = learner.model.policies.values(), learner.model.critics.values()
    before = [[one.clone() for one in net.parameters()] for net in (policy, critic)]
    rounds(worker, learner, 3)
    assert all(map(torch.equal, policy.parameters(), before[0]))
    assert not any(map(torch.equal, critic.parameters(), before[1]))
