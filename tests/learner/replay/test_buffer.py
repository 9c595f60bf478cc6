from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollick
from learner.replay.sum_tree import SumTree
from learner.returns import n_step
from rollick import UsageError
from tests.envs import Counter, Strict
from tests.helpers import assert_same, only, parts, rounds

NEVER = 10**9


def filled(env, count, algo="dqn", **settings):
    worker, learner = parts(algo, env, warmup=NEVER, **settings)
    rounds(worker, learner, count)
    return worker, learner, learner.update.replay


def windows(replay, count=3000):
    """Where each drawn window starts, its reward, its discount, and where it ends."""
    batch = replay.draw(count).rows.groups["group_0"]
    discount = torch.where(batch.terminated, 0, 0.5)
    total, onward, end = n_step(batch.reward, discount, batch.live, replay.window, 1)
    seen = batch.obs["observation"][..., 0]
    assert batch.live[0].all()
    columns = seen[:1], total, onward, seen.gather(0, end)
    return set(zip(*(column.flatten().tolist() for column in columns), strict=True))


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_windows_join_rollouts_and_stop_at_an_episodes_end(ending, prioritized, monkeypatch):
    monkeypatch.setattr("learner.horizon.shown.ENDINGS", NEVER)  # the count would end the values
    *_, replay = filled(partial(Counter, 4, ending), 25, unroll=3, prioritized=prioritized)
    last = ending == "truncated"
    assert windows(replay) == {
        (0, 1.75, 0.125, 3),
        (1, 1.75, 0.125 * last, 4),
        (2, 1.5, 0.25 * last, 4),
        (3, 1, 0.5 * last, 4),
    }


@pytest.mark.parametrize("unroll", [1, 4])
def test_windows_stop_at_the_write_position_and_at_a_break_between_workers(unroll):
    settings = {"unroll": unroll, "replay_size": 120}
    _, learner, replay = filled(partial(Counter, NEVER), 100 // unroll, **settings)
    replacement, _ = parts("dqn", partial(Counter, NEVER), seed=1, **settings)
    rounds(replacement, learner, 8 // unroll)
    found = windows(replay)
    starts = {start for start, *_ in found}
    assert starts == {*range(8), *range(int(min(starts - set(range(8)))), 100)}
    assert 25 <= len(starts) <= 40
    for start, total, onward, end in found:
        steps = min(3, (8 if start < 8 else 100) - start)
        assert (total, onward, end) == (2 - 2 * 0.5**steps, 0.5**steps, start + steps)


def test_a_worker_that_the_ring_has_lapped_starts_afresh():
    slow, learner, replay = filled(partial(Counter, NEVER), 1, replay_size=60)
    rounds(parts("dqn", partial(Counter, NEVER), seed=1)[0], learner, 20)
    rounds(slow, learner, 1)
    assert all(0 < end - start <= 3 for start, _, _, end in windows(replay))


@pytest.mark.parametrize("burn_in", [0, 3, 11])
def test_sequences_start_from_stored_memory_and_every_row_is_learned_from(burn_in):
    worker, learner = parts("r2d2", partial(Counter, NEVER), warmup=NEVER, burn_in=burn_in)
    stored = {8 * i: only(rounds(worker, learner, 1)).memory[0, :, 0] for i in range(5)}
    batch = learner.update.replay.draw(300).rows.groups["group_0"]
    seen = batch.obs["observation"][:-1, :, 0, 0]
    assert set(seen[batch.live[..., 0]].tolist()) == set(range(40))
    for start, memory, live in zip(
        seen[0].tolist(), batch.memory[0], batch.live.unbind(1), strict=True
    ):
        assert (stored[start] == memory.numpy()).all(1).any()
        assert live[:burn_in].all() if start == 0 else not live[:burn_in].any()


def test_images_are_stored_once_as_bytes():
    picture = spaces.Box(0, 255, (40, 40, 3), np.uint8)
    *_, replay = filled(partial(Strict, seen=picture), 1, replay_size=10_000)
    assert replay.ring.groups["group_0"].obs["observation"].dtype == torch.uint8
    assert replay.nbytes < 1.01 * 10_000 * 40 * 40 * 3


def test_a_replay_that_cannot_fit_is_refused_with_its_size():
    picture = spaces.Box(0, 255, (1000, 1000, 3), np.uint8)
    with pytest.raises(UsageError, match=r"takes 3000\.\d GB.*Lower `replay_size`"):
        parts("dqn", partial(Strict, seen=picture), replay_size=10**6)


def test_draws_follow_priorities_after_millions_of_updates():
    tree, rng = SumTree(5000), np.random.default_rng(0)
    for _ in range(200):
        tree.set(rng.integers(5000, size=10_000), 10 ** rng.uniform(-8, 8, 10_000))
    tree.set(np.arange(5000), np.zeros(5000))
    tree.set(np.array([0, 17, 4999]), np.array([1e-9, 2e-9, 5e-9]))
    items, counts = np.unique(tree.draw(80_000, rng), return_counts=True)
    assert items.tolist() == [0, 17, 4999]
    assert counts / 80_000 == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.01)


def test_errors_of_zero_or_nan_leave_the_tree_sound():
    *_, replay = filled(Counter, 2, "apex")
    items = np.flatnonzero(replay.drawable)
    replay.prioritize(items, np.zeros(len(items)))
    assert set(replay.draw(3000).items) == set(items)
    replay.prioritize(items[:3], np.array([np.nan, np.inf, 1]))
    assert np.isfinite(replay.tree.leaves).all()
    assert np.mean(replay.draw(1000).items == items[2]) > 0.95


def test_importance_weights_lie_between_zero_and_one(monkeypatch):
    worker, learner = parts("apex", Strict, backend="torch")
    loss, weights = learner.update.loss, []

    def watched(group, samples):
        weights.append(samples.weight * samples.live.sum())
        return loss(group, samples)

    monkeypatch.setattr(learner.update, "loss", watched)
    rounds(worker, learner, 10)
    assert {round(weight.max().item(), 5) for weight in weights} == {1}
    assert 0 < torch.cat(weights).min() < 0.9


@pytest.mark.parametrize("ratio", [0.03, 1, 2.5])
@pytest.mark.parametrize("envs", [1, 5])
def test_updates_per_step_is_held(ratio, envs):
    worker, learner = parts("dqn", Counter, updates_per_step=ratio, envs_per_worker=envs)
    rounds(worker, learner, 60 // (6 * envs))
    assert learner.updates == int((learner.steps - 20) * ratio)


@pytest.mark.parametrize("padding", ["zero", "reset"])
@pytest.mark.parametrize(("algo", "unroll"), [("dqn", 1), ("dqn", 8), ("r2d2", 8)])
def test_stacked_frames_are_stored_once_and_come_back_whole(algo, unroll, padding):
    def stacked():
        env = Strict(seen=spaces.Box(0, 255, (40, 40), np.uint8), length=7)
        return gymnasium.wrappers.FrameStackObservation(env, 4, padding_type=padding)

    # Under another wrapper the stack is not known to be one.
    *_, plain = filled(lambda: gymnasium.Wrapper(stacked()), 100 // unroll, algo, unroll=unroll)
    *_, once = filled(stacked, 100 // unroll, algo, unroll=unroll)
    assert once.nbytes < (0.4 if unroll > 1 else 1.1) * plain.nbytes and once.frames
    whole, joined = (only(replay.draw(200)) for replay in (plain, once))
    assert_same(joined.live, whole.live)
    read = torch.cat([whole.live[:1], whole.live]) | torch.cat([whole.live, whole.live[-1:]])
    assert_same(joined.obs["observation"][read], whole.obs["observation"][read])


def test_a_million_atari_steps_take_under_8_gb(monkeypatch):
    # None of it is written to, so it need not fit this machine.
    monkeypatch.setattr("learner.replay.buffer.refuse_too_large", lambda *_: None)
    _, learner = rollick.build("dqn", "ALE/Pong-v5", {"replay_size": 10**6, "envs_per_worker": 1})
    assert 84 * 84 * 10**6 < learner.update.replay.nbytes < 8e9
