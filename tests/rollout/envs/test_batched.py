"""Batched simulators, in each protocol."""

import os
from functools import partial

import pytest
from gymnasium.vector import AutoresetMode

import rollick
from rollick.loading.environments import find_env
from rollick.tools.check import EnvCheck
from tests.batched import Reach, Sb3Walks, Teams, Walk, gymnasium_walks, transitions
from tests.helpers import DISTINCT, ROOT, cli, only, parts, small, train

BATCHED = f"{ROOT}/tests/batched.py"
FORMS = {mode.value: partial(gymnasium_walks, mode=mode) for mode in AutoresetMode}
FORMS["sb3"] = Sb3Walks


@pytest.mark.parametrize("unroll", [1, 2, 5])
@pytest.mark.parametrize("form", FORMS)
def test_the_transitions_equal_those_of_separate_environments(form, unroll):
    found = transitions(FORMS[form], unroll=unroll, minibatch=3)
    assert found == transitions(Walk, unroll=unroll, minibatch=3) and len(found[0]) > 40


def test_many_episodes_that_end_together_are_counted_as_single_ones_are():
    def episodes(env):
        worker, learner = parts("ppo", env, envs_per_worker=60)
        stats = worker.collect(learner.weights())[1]
        return [(one.env, one.length, one.info["n"], int(one.score)) for one in stats.episodes]

    found = episodes(FORMS["NextStep"])
    assert found == episodes(Walk) and len(found) > 100
    assert all(n == length and score >= n * (n + 1) // 2 for _, length, n, score in found)


def test_masks_may_come_from_a_method_of_each_copy():
    env = partial(gymnasium_walks, mode="NextStep", mask="method")
    assert transitions(env) == transitions(Walk)


@pytest.mark.parametrize("algo", DISTINCT)
def test_every_algorithm_learns_from_a_batched_team(algo, tmp_path):
    env = partial(Teams, keyed=len(algo) % 2 == 0)
    last = train(tmp_path, algo, env, model__clock=algo != "rainbow").metrics
    assert last["updates"] and not last["skipped_updates"] and 2 <= last["length_mean"] <= 3


@pytest.mark.parametrize("keyed", [False, True])
def test_each_agent_gets_its_own_observation_and_reward(keyed):
    worker, learner = parts("ppo", partial(Teams, keyed=keyed))
    like, other = worker.collect(learner.weights())[0].rows.groups.values()
    assert like.obs["observation"][:5, 0, :, 0].tolist() == [[0, 1], [1, 2], [2, 3], [0, 1], [1, 2]]
    assert (like.reward == like.discrete[..., 0] * [1, 2] * like.live).all() and like.reward.any()
    assert (other.reward == other.discrete[..., 0] * 3 * other.live).all()


def test_a_final_observation_of_rsl_rl_is_taken():
    worker, learner = parts("ppo", partial(Reach, final=True))
    rollout, stats = worker.collect(learner.weights())
    assert only(rollout).obs["observation['critic']"][:7, 0, 0, 0].tolist() == [0, 1, 2, 3, 4, 5, 0]
    assert not stats.notices


def test_every_command_works_without_a_single_form(tmp_path):
    env, run = f"{BATCHED}:Reach", tmp_path / "run"
    assert not EnvCheck(find_env(env, {})).run().faults
    last = train(run, "sac", env, 200, eval__every_steps=70, eval__episodes=7).metrics
    assert last["eval_return_mean"] == last["return_mean"] == 5  # no partial episode counts
    assert rollick.record(run, 7, tmp_path / "demos")["returns"] == [5] * 7
    train(tmp_path / "clone", "bc", env, bc__demos=str(tmp_path / "demos"))
    assert rollick.evaluate(lambda obs: -obs["policy"], 2, env=env)["lengths"] == [5, 5]
    assert rollick.load(run).act({"policy": [0, 0]})[0].shape == (2,)
    assert rollick.resume(run, steps=300).metrics["steps"] >= 300


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.cluster)])
def test_a_simulator_is_made_once_in_a_process_and_never_in_the_driver(workers, tmp_path):
    log, script = tmp_path / "log", tmp_path / "stop.py"
    script.write_text(
        f"import os\ndef note(line): open({str(log)!r} + '.me', 'w').write(str(os.getpid()))"
    )
    settings = {"env_args.log": log, "eval.every_steps": 300, "callback": f"{script}:note"}
    options = [f"--set={key}={value}" for key, value in (settings | {"unroll": 4}).items()]
    options += ["--steps", 700, "--workers", workers, "--out", tmp_path / "run"]
    done = cli("train", "ppo", f"{BATCHED}:Reach", *options)
    assert done.returncode == 0, done.stderr
    made, driver = log.read_text().split(), (tmp_path / "log.me").read_text()
    assert (driver not in made and len(made) == 2) if workers else made == [driver]


def test_a_ready_made_simulator_trains_here_and_stays_open(tmp_path):
    env = gymnasium_walks(5, "SameStep")
    rollick.train("ppo", env, steps=100, out=tmp_path / "run", settings={"unroll": 4})
    assert rollick.evaluate(tmp_path / "run", 7, env=env)["episodes"] == 7 and not env.closed
    with pytest.raises(rollick.UsageError, match="Set `workers` to 0"):
        rollick.train("ppo", env, workers=1, out=tmp_path / "other")
    with pytest.raises(rollick.UsageError, match="is 3, and the simulator has 5 copies"):
        rollick.build("ppo", env, small("ppo"))


def test_a_default_of_num_envs_gives_way_only_for_a_batched_simulator():
    def batched(num_envs=7):
        return Sb3Walks(num_envs)

    def single(num_envs=7):
        return Walk(num_envs)

    assert rollick.build("ppo", batched)[0].config.envs_per_worker == 7
    assert parts("ppo", batched)[0].pool.envs[0].num_envs == 3
    assert [env.copy for env in parts("ppo", single)[0].pool.envs] == [7] * 3


def test_copies_that_are_open_together_get_different_indices(tmp_path):
    taken, seen = set(), set()

    class Port(Walk):
        def __init__(self, worker_index, env_index):
            super().__init__(env_index)
            self.port = worker_index, env_index, os.getpid()
            assert self.port not in taken
            taken.add(self.port)
            seen.add(self.port[:2])

        def close(self):
            taken.remove(self.port)

    train(tmp_path, "ppo", Port, eval__every_steps=50, eval__envs=3)
    assert seen == {(0, index) for index in range(6)}


def test_a_simulator_that_resets_sooner_than_it_says_is_refused(tmp_path):
    env = gymnasium_walks(3, "SameStep")
    env.metadata = {"autoreset_mode": "NextStep"}
    with pytest.raises(rollick.RunError, match="set metadata"):
        train(tmp_path, "ppo", env)
