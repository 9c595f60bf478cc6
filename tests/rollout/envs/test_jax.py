"""What the JAX libraries share, on gymnax. `make test-gymnax` installs it, and runs these."""

from typing import ClassVar, NamedTuple

import gymnasium
import numpy as np
import pytest

import rollick
from policies.errors import UsageError
from rollout.envs.jax import presented
from tests.helpers import ROOT, decisions, parts, small, train

gymnax = pytest.importorskip("gymnax")
jax = pytest.importorskip("jax")
jnp = jax.numpy
Environment, spaces = gymnax.environments.environment.Environment, gymnax.environments.spaces
CARTPOLE = f"{ROOT}/examples/gymnax_cartpole.py:make"


class Place(NamedTuple):
    time: int
    place: int


class Corridor(Environment):
    """It shows the time and the place. Action 1 goes on and pays 1, and place 3 is the end."""

    default_params = gymnax.EnvParams(max_steps_in_episode=4)

    def reset_env(self, key, params):
        return jnp.zeros(2), Place(0, 0)

    def step_env(self, key, state, action, params):
        state = Place(state.time + 1, state.place + action)
        return jnp.array(state, float), state, action, state.place == 3, {"place": state.place}

    def observation_space(self, params):
        return spaces.Box(0, 4, (2,))

    def action_space(self, params):
        return spaces.Discrete(2)


class OldCorridor(Corridor):
    """As before gymnax 1: `done` has the time limit in it, and there is no `is_truncated`."""

    is_truncated = property()

    def step_env(self, key, state, action, params):
        obs, state, reward, done, info = super().step_env(key, state, action, params)
        return obs, state, reward, done | (state.time >= params.max_steps_in_episode), info


def wrapped_corridor():
    from gymnax.wrappers.purerl import FlattenObservationWrapper, LogWrapper

    return LogWrapper(FlattenObservationWrapper(Corridor())), Corridor.default_params


@pytest.mark.parametrize("make", [Corridor, OldCorridor, wrapped_corridor])
def test_rollouts_have_the_final_observations_and_tell_terminations_from_time_limits(make):
    columns = decisions(*parts("ppo", make, envs_per_worker=8), 6)
    endings = set()
    assert len(columns) == 8
    for rows in columns.values():
        expected = 0, 0
        for time, place, reward, terminated, next_time, next_place in rows:
            assert (time, place) == expected
            assert (next_time, next_place) == (time + 1, place + reward)
            assert terminated == (next_place == 3)
            is_over = terminated or next_time == 4
            expected = (0, 0) if is_over else (next_time, next_place)
            endings |= {(next_time, terminated)} if is_over else set()
    assert endings == {(3, True), (4, True), (4, False)}


def test_cartpole_steps_as_gymnax_does_and_follows_the_seed():
    env, params = gymnax.make("CartPole-v1")
    params = params.replace(max_steps_in_episode=15)
    vector, rng = presented((env, params), 8), np.random.default_rng(0)
    step = jax.jit(jax.vmap(env.step, (None, 0, 0, None)))
    state_of = gymnax.environments.classic_control.cartpole.EnvState
    obs, time, ended = vector.reset(seed=1)[0], np.zeros(8, int), np.zeros(8, bool)
    starts, counts = obs.tolist(), np.zeros(2)
    for _ in range(80):
        action, on = rng.integers(2, size=8), ~ended
        _, _, *expected, info = step(jax.random.key(0), state_of(time, *obs.T), action, params)
        obs, *found, _ = vector.step(action)
        np.testing.assert_allclose(obs[on], np.array(info["final_observation"])[on], atol=1e-6)
        np.testing.assert_array_equal(found, np.array(expected) * on)
        starts += obs[ended].tolist()
        time, ended = (time + 1) * on, found[1] | found[2]
        counts += found[1].sum(), found[2].sum()
    assert vector.spec.max_episode_steps == 15
    assert counts.all() and np.abs(starts).max() <= 0.05
    assert len(np.unique(starts, axis=0)) == len(starts) > 32
    assert vector.reset(seed=1)[0].tolist() == starts[:8] != vector.reset(seed=2)[0].tolist()


def test_each_step_of_each_copy_and_episode_has_its_own_key():
    class Keys(Corridor):
        def step_env(self, key, *others):
            return *super().step_env(key, *others)[:4], {"key": key}

    vector = presented(Keys(), 4)
    vector.reset(seed=0)
    keys = np.concatenate([vector.step(np.ones(4, int))[4]["key"] for _ in range(12)])
    assert len(np.unique(keys[keys.any(1)], axis=0)) == 4 * 9  # every fourth step is a reset


def test_a_wrapper_that_forgets_the_final_observation_is_refused(tmp_path):
    from gymnax.wrappers.purerl import GymnaxWrapper

    class Doubled(GymnaxWrapper):
        def step(self, *arguments):
            obs, *others = self._env.step(*arguments)
            return 2 * obs, *others

    class FiveValues(GymnaxWrapper):
        def step(self, *arguments):
            return *self._env.step(*arguments)[:4], {}

    with pytest.raises(UsageError, match=r"Doubled.step\(\) returns another observation"):
        train(tmp_path / "a", "ppo", lambda: Doubled(Corridor()))
    with pytest.raises(UsageError, match="without giving its final observation"):
        train(tmp_path / "b", "ppo", lambda: FiveValues(Corridor()))


def test_a_state_that_changes_its_dtype_and_an_environment_without_a_callable_are_refused(tmp_path):
    class Halves(Corridor):
        def step_env(self, key, state, action, params):
            return super().step_env(key, state, action / 2, params)

    with pytest.raises(UsageError, match=r"place is int32 \(\) after a reset, and float32"):
        train(tmp_path / "a", "ppo", Halves)
    with pytest.raises(UsageError, match="Give a callable that returns it"):
        train(tmp_path / "b", "ppo", gymnax.make("CartPole-v1"))


def test_packing_keeps_every_kind_of_array():
    from rollout.envs.jax.packing import Packing

    values = np.array([[-3, 0, 100], [1, 7, -128]])
    kinds = bool, np.int8, np.uint8, np.int16, np.uint32, np.float16, jnp.bfloat16, np.float32
    arrays = [*(values.astype(kind) for kind in kinds), np.array(np.nan), values * 2**40]
    with jax.enable_x64():
        key = jax.random.key(5)
        packing = Packing([*arrays, key])
        words = jax.jit(packing.pack)([*arrays, key])
        *on_device, same_key = jax.jit(packing.unpack)(words)
        assert same_key == key
    for given, device, host in zip(arrays, on_device, packing.to_numpy(words), strict=False):
        assert device.dtype == given.dtype
        np.testing.assert_array_equal(np.array(device), given)
        np.testing.assert_array_equal(host, given.astype(host.dtype))
        assert host.dtype == (np.float32 if given.dtype in kinds[5:] else given.dtype)


class InJaxArrays(gymnasium.vector.VectorWrapper):
    metadata: ClassVar = {"autoreset_mode": "NextStep"}

    def reset(self, **options):
        return jax.tree.map(jnp.asarray, self.env.reset(**options))

    def step(self, actions):
        obs, reward, *flags, info = jax.tree.map(jnp.asarray, self.env.step(actions))
        return obs, reward.astype(jnp.bfloat16), *flags, info


def test_any_simulator_may_return_jax_arrays():
    def plain(num_envs):
        return gymnasium.make_vec("CartPole-v1", num_envs)

    def in_jax(num_envs):
        return InJaxArrays(plain(num_envs))

    expected, found = (decisions(*parts("ppo", make, seed=0), 6) for make in (plain, in_jax))
    assert found == expected and any(row[5] for rows in found.values() for row in rows)


def test_a_run_on_ray_is_evaluated_resumed_and_loaded(tmp_path, local_ray):
    settings = small("ppo", envs_per_worker=5, eval__every_steps=200, eval__episodes=3)
    run = rollick.train("ppo", CARTPOLE, steps=200, workers=1, out=tmp_path, settings=settings)
    assert run.metrics["return_mean"] == run.metrics["length_mean"] > 8
    assert rollick.resume(tmp_path, steps=400, workers=0).metrics["steps"] >= 400
    assert rollick.evaluate(tmp_path, episodes=4)["return_mean"] > 7
    assert rollick.load(tmp_path).act(jnp.zeros(4))[0] in (0, 1)
