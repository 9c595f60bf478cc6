"""Brax, Jumanji, pgx and JaxMARL against their own stepping. Each is skipped unless installed."""

import numpy as np
import pytest

import rollick
from policies.errors import UsageError
from rollout.envs.jax import presented
from tests.helpers import decisions, only, parts, train


def library(name):
    return pytest.importorskip(name), pytest.importorskip("jax")


def inner_state(vector):
    """The library's own state of the first copy."""
    import jax

    episodes = jax.jit(vector._programs.episodes.unpack)(np.array(vector._episodes))
    return jax.tree.map(lambda leaf: np.array(leaf)[0], episodes.state)


def test_brax_keeps_its_time_limit_and_action_repeat_and_loses_its_resets_and_batch():
    envs, _ = library("brax.envs")
    created = envs.create("fast", episode_length=6, action_repeat=2, batch_size=7)
    for env in (created, envs.training.wrap(envs.get_environment("fast"), 6, 2)):
        vector = presented(env, 2)
        vector.reset(seed=0)
        for _ in range(2):
            steps = [vector.step(np.array([[1.0], [-1.0]], np.float32)) for _ in range(4)]
            obs, reward, terminated, truncated, _ = map(np.array, zip(*steps, strict=True))
            place = 0.02**2 * np.cumsum(np.arange(1, 7))  # each push adds 0.02 to the speed
            np.testing.assert_allclose(obs[2, 0].ravel()[0], place[-1], rtol=1e-5)
            assert truncated[:, 0].tolist() == [False, False, True, False]
            assert not (terminated.any() or obs[3].any() or reward[3].any() or reward[:, 1].any())


def test_braxs_pendulum_steps_and_falls_as_it_does_alone():
    envs, jax = library("brax.envs")
    vector = presented(envs.create("inverted_pendulum", backend="spring"), 1)
    step = jax.jit(envs.get_environment("inverted_pendulum", backend="spring").step)
    first, push, terminated = vector.reset(seed=0)[0], np.ones((1, 1), np.float32), [False]
    state = inner_state(vector)
    while not terminated[0]:
        state = step(state, push[0])
        obs, reward, terminated, truncated, _ = vector.step(push)
        np.testing.assert_allclose(obs[0], state.obs, atol=1e-3)
        assert (reward[0], terminated[0], truncated[0]) == (1, state.done, False)
    again = vector.step(push)[0]
    assert abs(obs[0, 1]) > 0.2 > 0.02 > np.abs(again).max() and (again != first).all()


def test_brax_without_a_time_limit_or_with_a_wrapper_of_a_batch_is_refused():
    envs, _ = library("brax.envs")
    with pytest.raises(UsageError, match="Fast has no time limit"):
        presented(envs.get_environment("fast"), 2)
    with pytest.raises(UsageError, match="expects a batch"):
        presented(envs.Wrapper(envs.create("fast", batch_size=2)), 2)


def test_jumanjis_joint_mask_is_one_choice_and_it_steps_as_it_does_alone():
    jumanji, jax = library("jumanji")
    from jumanji.environments.logic.minesweeper.generator import UniformSamplingGenerator
    from jumanji.wrappers import VmapAutoResetWrapper

    env = jumanji.make("Minesweeper-v0", generator=UniformSamplingGenerator(3, 4, 2))
    vector, step = presented(VmapAutoResetWrapper(env), 1), jax.jit(env.step)
    assert vector.single_action_space.n == 12
    vector.reset(seed=0)
    state = inner_state(vector)
    mines = state.flat_mine_locations.tolist()
    for cell in [cell for cell in range(12) if cell not in mines]:
        state, expected = step(state, np.array(divmod(cell, 4)))
        obs, reward, terminated, truncated, _ = vector.step(np.array([cell]))
        np.testing.assert_array_equal(obs["board"][0], expected.observation.board)
        assert (reward[0], terminated[0], truncated[0]) == (1, expected.last(), False)
    assert terminated[0] and np.flatnonzero(obs["action_mask"]).tolist() == sorted(mines)


@pytest.mark.parametrize("name", ["Maze-v0", "Minesweeper-v0"])
def test_an_agent_takes_jumanjis_own_observation_and_mask(name, tmp_path):
    jumanji, jax = library("jumanji")
    train(tmp_path, "ppo", lambda: jumanji.make(name))
    obs = jax.jit(jumanji.make(name).reset)(jax.random.PRNGKey(0))[1].observation
    mask = np.arange(obs.action_mask.size).reshape(obs.action_mask.shape) == 3
    assert rollick.load(tmp_path).act(obs._replace(action_mask=mask)._asdict())[0] == 3


def test_jumanjis_team_needs_one_reward_and_is_truncated_where_its_discount_says():
    jumanji, _ = library("jumanji")
    from jumanji.wrappers import MultiToSingleWrapper

    env = jumanji.make("LevelBasedForaging-v0", time_limit=3)
    with pytest.raises(UsageError, match="MultiToSingleWrapper"):
        presented(env, 2)
    worker, learner = parts("ppo", lambda: MultiToSingleWrapper(env))
    batch = only(worker.collect(learner.weights())[0])
    assert batch.obs["observation['step_count']"][:5, 0].ravel().tolist() == [0, 1, 2, 3, 0]
    assert batch.live[:4, 0].ravel().tolist() == [True, True, True, False]
    assert batch.mask.shape[-1] == 2 * 6 and not batch.terminated.any()


def test_pgxs_game_of_one_is_batched_with_its_mask():
    pgx, jax = library("pgx")
    env = pgx.make("2048")
    vector, terminated, total = presented(env, 1), [False], 0
    obs, info = vector.reset(seed=0)
    step = jax.jit(env.step)
    for _ in range(20):
        state, action = inner_state(vector), info["action_mask"].argmax(1)
        np.testing.assert_array_equal(obs[0], state.observation)
        np.testing.assert_array_equal(info["action_mask"][0], state.legal_action_mask)
        obs, reward, terminated, _, info = vector.step(action)
        assert reward[0] == step(state, action[0], jax.random.PRNGKey(0)).rewards[0]
        total += reward[0]
    assert total > 0 and not terminated[0]


def test_pgxs_players_take_turns_and_each_gets_its_own_view_and_reward():
    pgx, _ = library("pgx")
    game, other = (presented(pgx.make("tic_tac_toe"), 8) for _ in range(2))
    assert game._game._programs is other._game._programs
    starters = set()
    for seed in range(12):
        game.reset(seed=seed)
        starters.add(first := game.agent_selection)
        for turn, cell in enumerate(moves := [0, 3, 1, 4, 2]):
            _, reward, terminated, _, info = game.last()
            assert (game.agent_selection == first, reward, terminated) == (turn % 2 == 0, 0, False)
            assert np.flatnonzero(~info["action_mask"]).tolist() == sorted(moves[:turn])
            game.step(cell)
        for agent in game.agent_iter():
            view, reward, terminated, _, _ = game.last()
            own, won = np.flatnonzero(view[..., 0]).tolist(), agent == first
            assert terminated and (own, reward) == (([0, 1, 2], 1) if won else ([3, 4], -1))
            game.step(None)
    assert starters == {"player_0", "player_1"}


def test_pgx_trains_by_self_play(tmp_path):
    pgx, _ = library("pgx")
    train(tmp_path, "ppo", lambda: pgx.make("tic_tac_toe"), self_play=True, eval__episodes=4)
    obs, mask = {"player_0": np.zeros((3, 3, 2), bool)}, {"player_0": np.arange(9) == 7}
    assert rollick.load(tmp_path).act(obs, mask=mask)[0] == {"player_0": 7}


def test_jaxmarls_time_limit_is_a_truncation_and_its_other_ends_are_terminations():
    jaxmarl, _ = library("jaxmarl")
    env = jaxmarl.make("switch_riddle", num_agents=3)
    vector, tell = presented(env, 3), env.game_actions["TELL"]
    vector.reset(seed=0)
    for step in range(1, env.max_steps + 1):
        is_last = step == env.max_steps
        action = np.array([0, tell * is_last, tell * (step == 1)])
        _, _, terminated, truncated, _ = vector.step(dict.fromkeys(env.agents, action))
        assert terminated.tolist() == [False, is_last, step == 1]
        assert truncated.tolist() == [is_last, False, False]


def test_smax_gives_its_final_observations_masks_and_world_state():
    jaxmarl, jax = library("jaxmarl")
    env = jaxmarl.make("HeuristicEnemySMAX", num_allies=2, num_enemies=2, max_steps=2)
    vector = presented(env, 1)
    vector.reset(seed=0)
    for step in range(3):  # SMAX looks at the limit before it counts the step
        obs, _, terminated, truncated, info = vector.step(
            dict.fromkeys(env.agents, np.zeros(1, int))
        )
        assert (terminated[0], truncated[0]) == (False, step == 2)
    state = jax.tree.map(jax.numpy.asarray, inner_state(vector))
    assert state.state.step == 3 and list(obs) == env.agents
    np.testing.assert_allclose(vector.state()[0], env.get_world_state(state), atol=1e-6)
    for agent in env.agents:
        np.testing.assert_allclose(obs[agent][0], env.get_obs(state)[agent], atol=1e-6)
        assert (
            info["action_mask"][agent][0].tolist() == env.get_avail_actions(state)[agent].tolist()
        )


def test_jaxmarls_agents_each_have_a_column_and_its_wrappers_are_refused():
    jaxmarl, _ = library("jaxmarl")
    from jaxmarl.wrappers.baselines import LogWrapper

    env = jaxmarl.make("MPE_simple_spread_v3")
    assert len(decisions(*parts("ppo", lambda: env, envs_per_worker=4), 1)) == 4 * 3
    with pytest.raises(UsageError, match="without wrappers"):
        presented(LogWrapper(env), 2)
