"""The scores of a run are fair samples, and are compared only within one task."""

import os
import signal
from functools import partial
from statistics import fmean

import gymnasium
import pytest
from gymnasium import spaces

import rollick
from rollick.store import checkpoints
from rollick.training.recent_episodes import RecentEpisodes
from rollick.training.summary import info_means
from rollout.episodes import Episode, RolloutStats, UnderWay
from tests.envs import Counter
from tests.helpers import ENVS, metrics, parts, rounds, small, train

GAME = f"{ENVS}:Turns"
SIMULATOR = """
from tests.envs import Counter

def make():  # {comment}
    return Counter(reward={reward})
"""


class SlowLosses(gymnasium.Env):
    """Four episodes in five pay 1 at once, and the others lose 200 in 50 steps: -39.2."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 0 if self.np_random.random() < 0.8 else 50
        return 0, {}

    def step(self, action):
        self.left -= 1
        return 0, 1.0 if self.left < 0 else -4.0, self.left <= 0, False, {}


class Crashing(gymnasium.Env):
    """Each `every`th episode loses 100 and then raises. The others win 100 in two steps."""

    observation_space = action_space = spaces.Discrete(2)
    episodes = 0

    def __init__(self, every):
        self.every = every

    def reset(self, *, seed=None, options=None):
        Crashing.episodes += 1
        self.time, self.fails = 0, Crashing.episodes % self.every == 0
        return 0, {}

    def step(self, action):
        self.time += 1
        if self.fails and self.time == 2:
            raise OSError("it diverged")
        return 0, -100.0 if self.fails else 50.0, self.time == 2, False, {}


def test_episodes_that_end_first_are_not_favoured(tmp_path):
    more = {"envs_per_worker": 256, "unroll": 4, "minibatch": 1024, "epochs": 1, "stop_return": 0}
    result = train(tmp_path, "ppo", SlowLosses, steps=25_000, **more)
    means = [line["return_mean"] for line in metrics(tmp_path)]
    assert result.reason == "steps" and means[0] is None
    assert all(-70 < mean < -10 for mean in means if mean is not None)  # 3.6 standard errors
    assert means[-1] is not None


def rollout(worker, since, *episodes, stretch=0):
    played = [Episode(0, 1, (score,), began=began) for began, score in episodes]
    return RolloutStats(1, 0, played, {}, [], under_way=UnderWay(worker, (stretch,), since))


def test_a_long_episode_on_one_worker_holds_back_the_others():
    recent = RecentEpisodes()
    recent.add(rollout(0, 2, (0, 5.0)))
    recent.add(rollout(1, 9, (0, 1.0), (2, 2.0), (4, 3.0)))
    assert list(recent.returns) == [5, 1]
    recent.add(rollout(0, 9, (2, -200.0)))
    assert list(recent.returns) == [5, 1, -200, 2, 3]


def test_quick_episodes_beside_an_abandoned_one_are_left_out():
    recent = RecentEpisodes()
    recent.add(rollout(0, 2, (0, 5.0), (2, 1.0), (3, 1.0)))
    recent.add(rollout(0, 12, (10, 7.0), stretch=1))
    assert list(recent.returns) == [5, 7]


def test_a_worker_that_has_fallen_silent_is_not_waited_for():
    recent = RecentEpisodes()
    recent.add(rollout(0, 0))
    for time in range(20):
        recent.add(rollout(1, time + 1, (time, 1.0)))
    assert len(recent.returns) == 20


@pytest.mark.usefixtures("warm_starts")
def test_crashed_episodes_count_and_many_end_the_run(tmp_path):
    def run(name, every):
        settings = small("ppo", envs_per_worker=64)
        return rollick.train(
            "ppo",
            partial(Crashing, every),
            steps=4000,
            workers=1,
            out=tmp_path / name,
            settings=settings,
        )

    assert run("rare", 100).metrics["return_mean"] == pytest.approx(98, abs=2.1)
    lines = [line["return_mean"] for line in metrics(tmp_path / "rare")]
    assert fmean(lines) < 99.5
    with pytest.raises(rollick.RunError, match=r"(?s)exception in \d+ of the last .*it diverged"):
        run("half", 2)


def best_step(run):
    return checkpoints.best(run).learner["steps"]


def make_unbeatable(run):
    checkpoint = checkpoints.latest(run)
    checkpoint.counters["best"] = 1e9
    checkpoints.save(run, checkpoint, best=True)
    return checkpoint.learner["steps"]


@pytest.mark.parametrize("evaluated", [False, True])
@pytest.mark.parametrize("change", ["none", "other", "trained further"])
def test_another_opponent_sets_a_new_score_to_beat(tmp_path, change, evaluated):
    run, rival = tmp_path / "run", tmp_path / "rival"
    train(rival, "ppo", GAME, steps=10)
    more = {"eval.every_steps": 10**6 if evaluated else None, "eval.episodes": 2}
    train(run, "ppo", GAME, steps=50, opponents=[str(rival)], **more)
    before = make_unbeatable(run)
    if change == "trained further":
        rollick.resume(rival, steps=100)
    settings = {"opponents": ["random"]} if change == "other" else {}
    rollick.resume(run, steps=before + 50, settings=settings)
    assert (best_step(run) == before) == (change == "none")


@pytest.mark.parametrize("reward", [1.0, 0.5])
def test_an_edited_simulator_is_another_task_unless_only_comments_change(tmp_path, reward, caplog):
    for name, text in {"a": {"reward": 1.0}, "b": {"reward": reward}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "sim.py").write_text(SIMULATOR.format(comment=name, **text))
    run = tmp_path / "run"
    before = train(run, "dqn", f"{tmp_path}/a/sim.py:make", 120).metrics["steps"]
    last = rollick.resume(run, steps=before + 120, env=f"{tmp_path}/b/sim.py:make").metrics
    assert last["return_mean"] == 3 * reward
    assert checkpoints.best(run).counters["best"] == 3 * reward
    assert ("so it is refilled" in caplog.text) == (reward != 1)


def test_in_self_play_no_return_against_an_earlier_pool_is_the_one_to_beat(tmp_path):
    train(tmp_path, "ppo", GAME, steps=50, self_play=True, **{"eval.every_steps": None})
    last = rollick.resume(tmp_path, steps=make_unbeatable(tmp_path) + 50).metrics
    assert best_step(tmp_path) == last["steps"]


def interrupting(armed):
    if armed and os.path.exists(armed):
        os.remove(armed)
        signal.raise_signal(signal.SIGTERM)
    return gymnasium.make("CartPole-v1", max_episode_steps=3)


@pytest.mark.parametrize("end", [{"steps": 48}, {"steps": 10**6, "stop_return": 3}])
def test_a_run_ended_during_its_last_evaluation_is_evaluated_on_resume(tmp_path, end):
    armed, run = tmp_path / "armed", tmp_path / "run"
    evaluation = {"every_steps": 10**7, "episodes": 2, "env_args": {"armed": str(armed)}}
    settings = small("ppo", env_args={"armed": None}, eval=evaluation) | end
    again = partial(rollick.train, "ppo", interrupting, workers=0, out=run, settings=settings)
    with pytest.raises(KeyboardInterrupt):
        again(callback=lambda line: armed.touch())
    steps = checkpoints.latest(run).learner["steps"]
    last = again(resume=True).metrics
    assert (last["steps"], last["eval_return_mean"], best_step(run)) == (steps, 3, steps)
    lines = metrics(run)
    assert again(resume=True).metrics == {"steps": steps} and metrics(run) == lines


@pytest.mark.parametrize("how", ["steps", "error"])
def test_a_run_that_ends_keeps_its_replay(tmp_path, how):
    def fail(line):
        if how == "error" and line["steps"] > 60:
            raise ZeroDivisionError

    settings = small("dqn", replay_size=1000)
    try:
        rollick.train(
            "dqn",
            f"{ENVS}:Counter",
            steps=100,
            workers=0,
            out=tmp_path,
            settings=settings,
            callback=fail,
        )
    except ZeroDivisionError:
        assert how == "error"
    rollick.resume(tmp_path, steps=200)
    checkpoints.add_replay(tmp_path, checkpoint := checkpoints.latest(tmp_path))
    assert checkpoint.learner["algorithm"]["replay"]["steps"] == checkpoint.learner["steps"] >= 200


@pytest.mark.parametrize("prioritized", [False, True])
def test_values_are_those_of_the_present_stage(prioritized, tmp_path):
    stages = [{"env_args": {"reward": 5}, "until": {"steps": 400}}, {"env_args": {"reward": 1}}]
    settings = {"replay_size": 5000, "lr": 0.03, "prioritized": prioritized, "env_args.length": 1}
    settings |= {"updates_per_step": 1, "curriculum": stages}
    train(tmp_path, "dqn", f"{ENVS}:Counter", 1000, **settings)
    assert rollick.load(tmp_path).value([0]) == pytest.approx(1, abs=0.2)


def test_a_few_lucky_episodes_set_no_score_to_beat(tmp_path):
    settings = {"envs_per_worker": 1, "unroll": 4, "minibatch": 4, "checkpoint_every_steps": 4}
    train(tmp_path, "a2c", partial(Lucky, 3), 200, **settings)
    assert checkpoints.best(tmp_path).counters["best"] < 0.2


class Lucky(Counter):
    """Only its first episodes pay."""

    def __init__(self, lucky):
        super().__init__(1)
        self.lucky = lucky

    def step(self, action):
        self.reward, self.lucky = float(self.lucky > 0), self.lucky - 1
        return super().step(action)


def test_a_number_from_a_variable_belongs_to_the_task(tmp_path, monkeypatch):
    settings = {"env_args.reward": {"$env": "PAY"}, "eval.every_steps": 50}
    monkeypatch.setenv("PAY", "10")
    train(tmp_path, "ppo", f"{ENVS}:Counter", **settings)
    monkeypatch.setenv("PAY", "1")
    rollick.resume(tmp_path, steps=200)
    assert checkpoints.best(tmp_path).counters["best"] == 3


def test_a_number_that_some_episodes_lack_comes_with_their_share():
    infos = [{"crashes": 2, "won": 1}, {}, None, {"crashes": 4}]
    assert info_means(infos) == {"info_crashes": 3, "info_crashes_given": 0.5, "info_won": 0.25}


@pytest.mark.parametrize("size", [100, 5000])
def test_a_loops_replay_is_saved_and_goes_on_at_another_size(size, tmp_path, caplog):
    worker, learner = parts("dqn", f"{ENVS}:Counter")
    rounds(worker, learner, 20)
    settings = {"replay_size": size, "warmup": 100}
    last = rollick.resume(
        rollick.save(learner, tmp_path), steps=learner.steps + 20, settings=settings
    )
    assert last.metrics["updates"] > learner.updates and "The replay" not in caplog.text


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_run_that_ends_before_its_first_episodes_reports_them_all(algo, tmp_path):
    lengths = iter([2, 2, 2, 30, 2] * 9)  # the first is only looked at
    last = train(tmp_path, algo, lambda: Counter(next(lengths)), 15).metrics
    assert last["steps"] < 30 and last["return_mean"] > 3  # and 2 without the long one
