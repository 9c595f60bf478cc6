import copy
from functools import partial

import numpy as np
import pytest
import torch

from rollick import RunError
from rollick.store import msgpack_files
from rollout.batch import map_arrays
from tests.envs import Counter, Crowd, Strict, Turns
from tests.helpers import ALGORITHMS, ON_POLICY, assert_same, only, parts, rounds

MASKED = partial(Crowd, "branches", "info")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(bad):
    worker, learner = parts("ppo", Counter)
    gradients = learner.compute_gradients(rounds(worker, learner, 1))
    next(iter(gradients.values())).flat[0] = bad
    before = learner.state()
    learner.apply_gradients(gradients)
    before["optimizer"]["skipped"] += 1
    for part in ("model", "optimizer"):
        assert_same(learner.state()[part], before[part])
    for _ in range(100):
        learner.apply_gradients(gradients)
    with pytest.raises(RunError, match="no longer finite"):
        learner.statistics()


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_computed_gradients_are_copies_and_applying_them_moves_the_weights(algo):
    worker, learner = parts(algo, MASKED)
    rollout = rounds(worker, learner, 2)
    before = learner.state()
    gradients = learner.compute_gradients(rollout)
    kept, weights = copy.deepcopy(gradients), learner.weights()
    assert_same(learner.state(), before)
    learner.apply_gradients(gradients)
    assert learner.weights().version == weights.version + 1
    assert not np.array_equal(learner.weights().vector, weights.vector)
    rounds(worker, learner, 1)
    assert_same(gradients, kept)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_rollouts_are_never_written_to(algo):
    worker, learner = parts(algo, MASKED, reward_clip=0.1)
    rollout = rounds(worker, learner, 2)
    before = copy.deepcopy(rollout.rows)
    learner.learn(rollout)
    assert_same(rollout.rows, before)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_restored_learner_takes_the_same_update(algo, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "randn", torch.ones)  # noisy weights would follow the seed
    more = {} if algo in ON_POLICY else {"save_replay": True}
    worker, learner = parts(algo, MASKED, model__memory="lstm", steps=500, **more)
    rollout = rounds(worker, learner, 4)._replace(source=(9,))
    msgpack_files.save(tmp_path / "state", "state", 1, learner.state())
    _, restored = parts(algo, MASKED, model__memory="lstm", steps=500, seed=5, **more)
    restored.restore(msgpack_files.load(tmp_path / "state", "state", 1))
    assert restored.lr == learner.lr < learner.config.lr
    updates = learner.updates
    for one in (learner, restored):
        torch.manual_seed(1)
        if more:
            one.update.replay.rng = np.random.default_rng(1)
        one.learn(rollout)
    assert learner.updates > updates
    assert_same(restored.state()["model"], learner.state()["model"])


@pytest.mark.parametrize("memory", ["none", "gru", "lstm"])
@pytest.mark.parametrize(
    ("algo", "env"), [*((algo, MASKED) for algo in ALGORITHMS), ("ppo", Turns), ("r2d2", Turns)]
)
def test_junk_in_rows_that_are_not_live_changes_no_gradient(algo, env, memory):
    worker, learner = parts(algo, env, model__memory=memory)
    rollout = rounds(worker, learner, 3)
    spoiled, rng = copy.deepcopy(rollout), np.random.default_rng(0)
    team = learner.model.config.team != "none"  # its state and reward cover absent agents too
    for batch in spoiled.rows.groups.values():
        idle = ~batch.live
        batch.discrete[idle] = 1 - batch.discrete[idle].clip(max=1)
        batch.log_prob[idle], batch.terminated[idle] = -30, True
        if not team:
            batch.reward[idle] = 1e6
            padding = idle & ~np.concatenate([idle[:1] & False, batch.live[:-1]])
            for part in batch.obs.values():
                part[:-1][padding] = rng.integers(3, size=part[:-1][padding].shape)
    gradients = []
    for one in (rollout, spoiled):
        torch.manual_seed(0)
        gradients.append(learner.compute_gradients(one))
    map_arrays(partial(np.testing.assert_allclose, atol=1e-6), *gradients)


@pytest.mark.parametrize("option", [{"clip_each_part": True}, {"value_clip": 0.01}, {"clip": None}])
def test_variants_of_the_loss_change_the_update(option):
    weights = []
    for settings in ({}, option):
        worker, learner = parts("ppo", partial(Strict, "hybrid"), lr=0.05, **settings)
        rounds(worker, learner, 1)
        weights.append(learner.weights().vector)
    assert np.isfinite(weights[1]).all() and not np.allclose(*weights, atol=1e-3)


def test_the_normaliser_counts_each_step_once_and_travels_with_the_weights():
    worker, learner = parts("ppo", Counter)
    rollouts = [worker.collect(learner.weights())[0] for _ in range(3)]
    weights, _ = learner.learn(*rollouts)
    seen = np.concatenate([only(s).obs["observation"][:-1][only(s).live] for s in rollouts])
    worker.collect(weights)
    for policy in (learner.model.policies["group_0"], worker.policies["group_0"]):
        scaled = policy.encoder({"observation": torch.from_numpy(seen)})
        assert (scaled.mean().item(), scaled.std(correction=0).item()) == pytest.approx(
            (0, 1), abs=1e-5
        )
    assert learner.model.policies["group_0"].encoder.parts[0].normalizer.count == learner.steps


def test_without_overlap_each_update_begins_at_the_policy_that_acted(monkeypatch):
    worker, learner = parts("ppo", "CartPole-v1", overlap=False, lr=0.02)
    learn_epochs, found = learner.update.learn_epochs, []

    def watched(batch, epochs):
        found.append(batch)
        return learn_epochs(batch, epochs)

    monkeypatch.setattr(learner.update, "learn_epochs", watched)
    for _ in range(4):
        batch = only(rounds(worker, learner, 1))
        ratio = np.exp(found[-1]["group_0"].log_prob.numpy() - batch.log_prob)
        np.testing.assert_allclose(ratio[batch.live], 1, atol=1e-6)


@pytest.mark.parametrize(
    ("algo", "memory"), [("ppo", "none"), ("ppo", "lstm"), ("mappo", "gru"), ("poca", "gru")]
)
def test_a_batch_in_chunks_teaches_what_it_does_whole(algo, memory, monkeypatch):
    states = []
    for most in (10**9, 1):
        monkeypatch.setattr("learner.inputs.MOST_NUMBERS_AT_ONCE", most)
        monkeypatch.setattr("policies.networks.encoders.OBSERVED_AT_ONCE", most)
        worker, learner = parts(algo, MASKED, model__memory=memory, minibatch=8, epochs=2)
        rounds(worker, learner, 1)
        states.append(learner.state()["model"])
    map_arrays(partial(np.testing.assert_allclose, atol=1e-5), *states)
