"""An environment's own vector form gives the rows that a loop over it does."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rollick
from rollick.algorithms import resolve
from rollick.training.plan import make_plan
from rollout.envs.batched import BatchedEnvs
from tests.envs import Counter, Strict
from tests.helpers import assert_same, only, parts


class Reporting(Counter):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"success": action == 1, "name": "text"}


@pytest.fixture
def register(monkeypatch):
    def register(make, mode=AutoresetMode.NEXT_STEP):
        def vector(num_envs):
            return SyncVectorEnv([make] * num_envs, autoreset_mode=mode)

        spec = gymnasium.envs.registration.EnvSpec("Own-v0", make, vector_entry_point=vector)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return spec.id

    return register


def gathered(env, vectorize, count=3, **settings):
    worker, learner = parts("ppo", env, vectorize=vectorize, **settings)
    assert isinstance(worker.envs, BatchedEnvs) == (vectorize == "native")
    return [worker.collect(learner.weights()) for _ in range(count)]


@pytest.mark.parametrize("ending", ["terminated", "truncated", "both"])
def test_rows_steps_and_episodes_equal_the_loops(ending, register):
    env = register(partial(Reporting, 3, ending))
    for loop, native in zip(*(gathered(env, how) for how in ("loop", "native")), strict=True):
        assert_same(native[0].rows, loop[0].rows)
        assert (native[1].steps, native[1].episodes) == (loop[1].steps, loop[1].episodes)
        assert loop[1].episodes[0].info.keys() == {"success"}


def test_nested_observations_and_hybrid_actions_pass_through(register):
    ((_, rollout_stats),) = gathered(
        register(partial(Strict, "hybrid", None, "nested")), "native", 1
    )
    assert rollout_stats.episodes


def assert_steps_and_ends_as_single_ones_do(name, state_of, **settings):
    batch = only(gathered(name, "native", 1, **settings)[0][0])
    env = gymnasium.make(name, max_episode_steps=settings.get("env_args.max_episode_steps"))
    for column in range(3):
        seen, over = batch.obs["observation"][:, column, 0], False
        for row in range(settings["unroll"]):
            at = row, column, 0
            if batch.first[at]:
                env.reset()
            env.unwrapped.state = state_of(seen[row].astype(float))
            assert batch.live[at] != over == batch.first[row + 1, column, 0]
            if over:
                over = False
                continue
            push = batch.continuous[at].clip(-1, 1)
            action = push if push.size else batch.discrete[at].item()
            obs, reward, terminated, truncated, _ = env.step(action)
            np.testing.assert_allclose(seen[row + 1], obs, atol=1e-3)
            assert batch.reward[at] == pytest.approx(reward, abs=1e-3)
            assert batch.terminated[at] == terminated
            over = terminated or truncated
    assert not batch.live.all()


@pytest.mark.parametrize("limit", [7, 500])
def test_cartpoles_vector_form_steps_and_ends_as_single_ones_do(limit):
    settings = {"env_args.max_episode_steps": limit, "unroll": 60}
    assert_steps_and_ends_as_single_ones_do("CartPole-v1", np.array, **settings)


@pytest.mark.parametrize(
    ("name", "state_of"),
    [
        ("MountainCar-v0", np.array),
        ("MountainCarContinuous-v0", np.array),
        ("Acrobot-v1", lambda x: np.array([*np.arctan2(x[[1, 3]], x[[0, 2]]), *x[4:]])),
    ],
)
def test_envpool_steps_and_ends_as_single_ones_do_and_follows_the_seed(name, state_of):
    pytest.importorskip("envpool")  # with its assets it takes 800 MB, so it is in no extra
    unroll = gymnasium.spec(name).max_episode_steps + 5
    assert_steps_and_ends_as_single_ones_do(name, state_of, unroll=unroll)
    one, again, other = (
        only(gathered(name, "native", 1, seed=seed)[0][0]).obs["observation"][0]
        for seed in (0, 0, 1)
    )
    assert (one == again).all() and (one != other).any()


@pytest.mark.parametrize("vectorize", ["loop", "native"])
def test_atari_stacks_and_ends_alike_in_both_forms(vectorize):
    settings = {"env_args.max_num_frames_per_episode": 80, "envs_per_worker": 1, "unroll": 45}
    batch = only(gathered("ALE/Pong-v5", vectorize, 1, **settings)[0][0])
    frames, first, live = batch.obs["observation"][:, 0, 0], batch.first.ravel(), batch.live.ravel()
    assert first.sum() >= 3 and (first[1:] == ~live).all() and not batch.terminated.any()
    assert not frames[first, :3].any() and frames[first, 3].any((1, 2)).all()
    assert_same(frames[1:][live, :3], frames[:-1][live, 1:])


@pytest.mark.parametrize("vectorize", ["loop", "native"])
def test_ataris_time_limit_counts_the_agents_steps(vectorize):
    settings = {"env_args.max_episode_steps": 20, "envs_per_worker": 1, "unroll": 45}
    ((_, rollout_stats),) = gathered("ALE/Pong-v5", vectorize, 1, **settings)
    assert [episode.length for episode in rollout_stats.episodes] == [20, 20]


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_other_autoreset_modes_are_refused_and_auto_takes_the_loop(mode, register):
    env = register(Counter, mode)
    with pytest.raises(rollick.UsageError, match=r"not next-step. Set it to auto or loop"):
        parts("ppo", env, vectorize="native")
    assert not isinstance(parts("ppo", env, envs_per_worker=8)[0].envs, BatchedEnvs)


def test_auto_takes_the_vector_form_unless_there_are_wrappers():
    assert isinstance(parts("ppo", "CartPole-v1", envs_per_worker=8)[0].envs, BatchedEnvs)
    wrappers = ["gymnasium.wrappers:FlattenObservation"]
    worker, _ = parts("ppo", "CartPole-v1", envs_per_worker=8, wrappers=wrappers)
    assert not isinstance(worker.envs, BatchedEnvs)


@pytest.mark.parametrize(
    ("env", "given", "workers"),
    [
        ("CartPole-v1", {}, 1),
        ("CartPole-v1", {"vectorize": "loop"}, 7),
        ("CartPole-v1", {"envs_per_worker": 16}, 7),
        ("CartPole-v1", {"workers": 3}, 3),
        ("CartPole-v1", {"max_workers": 3}, 3),
        ("Pendulum-v1", {}, 7),
    ],
)
def test_copies_that_step_in_one_call_get_one_worker(env, given, workers, monkeypatch):
    monkeypatch.setattr(resolve, "cores", lambda: 8)
    assert make_plan(resolve.check({"algo": "ppo"} | given), env).settings.workers == workers
