"""Curricula, callbacks that act, and evaluation beside training."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollick
from rollick.store import checkpoints
from rollick.tools.plot import curves
from tests.helpers import assert_same, metrics, small, train

LEVELS = f"{__file__}:Levels"


class Levels(gymnasium.Env):
    """An episode has five steps, and its return is `level + bonus`.

    In `folder`, a file `exit` ends one process, and level 99 does not step while `hold` is there.
    """

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, level, folder=".", bonus=0):
        self.level, self.folder, self.bonus = level, Path(folder), bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, action):
        while self.level == 99 and (self.folder / "hold").exists():
            (self.folder / "holding").touch()
            time.sleep(0.05)
        if self.time == 1 and (self.folder / "exit").exists():
            (self.folder / "exit").unlink()
            os._exit(1)
        self.time += 1
        over = self.time == 5
        return 0, over * (self.level + self.bonus), False, over, {"action": action}

    def add(self, bonus):
        self.bonus += bonus

    def where(self):
        return os.getpid(), self.level, self.bonus, self.time


def stages(*levels, metric="return_mean"):
    found = [{"env_args": {"level": n}, "until": {metric: n}, "min_episodes": 20} for n in levels]
    return [*found[:-1], {"env_args": {"level": levels[-1]}}]


def by_stage(run, key="return_mean"):
    found = {}
    for line in metrics(run):
        found.setdefault(line["stage"], set()).update({line.get(key)} - {None})
    return found


def follow(out, callback, algo="ppo", env=LEVELS, workers=0, steps=100_000, **settings):
    given = {"steps": steps, "workers": workers, "settings": small(algo, **settings)}
    return rollick.train(algo, env, out=out, callback=callback, **given)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_stage_ends_only_on_its_own_episodes_and_a_resume_stays_in_it(tmp_path, algo):
    """The episodes of level 9 would carry level 2 past its mark."""
    curriculum = stages(9, 2, 3)
    curriculum[1]["until"] = {"return_mean": 2.1}
    train(tmp_path, algo, LEVELS, 600, curriculum=curriculum, stop_return=1)
    rollick.resume(tmp_path, steps=900)
    assert by_stage(tmp_path) == {0: {9}, 1: {2}}
    assert checkpoints.latest(tmp_path).counters["stage"] == 1
    assert checkpoints.best(tmp_path).counters["stage"] == 1
    assert rollick.evaluate(tmp_path, 1)["return_mean"] == 3
    assert rollick.evaluate(tmp_path, 1, settings={"eval.env_args.level": 7})["return_mean"] == 7
    ((step, stage),) = curves([str(tmp_path)], "steps", "return_mean")[0].stages
    assert stage == 1 and 100 <= step < 200


def test_tracks_advance_independently_and_a_resume_keeps_each_ones_place(tmp_path):
    def track(name, values, until):
        first, second = ({"track": name, "env_args": {name: value}} for value in values)
        return [first | {"until": until, "min_episodes": 3}, second]

    curriculum = track("level", (1, 2), {"steps": 300})
    curriculum += track("bonus", (10, 20), {"return_mean": 11})
    train(tmp_path, "ppo", LEVELS, 200, curriculum=curriculum)
    rollick.resume(tmp_path, steps=500)
    assert by_stage(tmp_path) == {0: {11}, 1: {21}, 2: {22}}
    assert rollick.evaluate(tmp_path, 1)["return_mean"] == 22


def test_a_stage_that_waits_for_evaluation_is_evaluated_in_that_stage(tmp_path):
    curriculum = stages(1, 2, 50, metric="eval_return_mean")
    curriculum[1]["until"] = {"eval_return_mean": 3}
    train(tmp_path, "ppo", LEVELS, 400, curriculum=curriculum, eval__every_steps=50)
    assert by_stage(tmp_path, "stage_eval_return_mean") == {0: {1}, 1: {2}}
    assert by_stage(tmp_path, "eval_return_mean") == {0: {50}, 1: {50}}


@pytest.mark.parametrize(
    ("curriculum", "message"),
    [
        ([{"env_args": {"level": 1}}] * 2, "Stage 0 of `curriculum` never ends"),
        (stages(1, 2, metric="reward"), "cannot wait for `reward`"),
        (stages(1, 2, metric="eval_return_mean"), "Set `eval.every_steps`"),
        ([{"env_args": {"level": 1}, "untill": {}}], "curriculum.until"),
        ([*stages(1, 2)[:1], {"env_args": {"levl": 2}}], "do not fit"),
    ],
)
def test_mistakes_in_a_curriculum_are_refused(tmp_path, curriculum, message):
    with pytest.raises(rollick.UsageError, match=message):
        train(tmp_path, "ppo", LEVELS, curriculum=curriculum)


def test_a_metric_that_never_comes_gets_a_warning(tmp_path, caplog):
    train(tmp_path, "ppo", LEVELS, 300, curriculum=stages(1, 2, metric="info_acton"))
    assert caplog.text.count("waits for `info_acton`") == 1 and "`info_action`" in caplog.text


def test_only_a_callback_that_requires_a_second_argument_gets_the_run(tmp_path):
    seen = []
    callbacks = [
        lambda line, more=None: seen.append(more),
        lambda *args: seen.append(len(args)),
        lambda line, run: seen.append(type(run)),
    ]
    for number, callback in enumerate(callbacks):
        follow(tmp_path / str(number), callback, steps=20, env_args__level=1)
    assert seen == [None, 1, rollick.Run]


def test_what_the_last_callback_does_is_there_after_a_resume(tmp_path):
    def act(line, run):
        assert run.call_envs("add", 10) == [None] * 3
        run.call_envs("add", 100)
        run.set("env_args.level", 2)
        run.set("lr", 0.125)
        return True

    given = {"env_args__level": 1, "eval__every_steps": 200, "lr_schedule": "constant"}
    follow(tmp_path, act, steps=20, **given)
    last = rollick.resume(tmp_path, steps=300).metrics
    assert (last["return_mean"], last["eval_return_mean"], last["lr"]) == (112, 1, 0.125)
    last = rollick.resume(tmp_path, steps=400, settings={"lr": 0.5}).metrics
    assert (last["return_mean"], last["lr"]) == (112, 0.5)


@pytest.mark.parametrize("backend", ["torch", "compiled"])
@pytest.mark.parametrize(
    ("algo", "changes"),
    [
        ("ppo", {"entropy_weight": 0.5, "clip": 0.001, "epochs": 3, "lr": 0.02, "lam": 0.5}),
        ("dqn", {"updates_per_step": 0.5, "lr_final": 0.5}),
    ],
)
def test_a_setting_acts_as_if_the_run_had_been_given_it(tmp_path, algo, changes, backend):
    def change(trainer):
        for key, value in changes.items():
            rollick.Run(trainer).set(key, value)
        begin(trainer)

    from rollick.training.trainer import Trainer

    begin = Trainer._begin
    train(tmp_path / "given", algo, "CartPole-v1", 200, backend=backend, **changes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_begin", change)
        train(tmp_path / "set", algo, "CartPole-v1", 200, backend=backend)
    assert_same(*(checkpoints.latest(tmp_path / x).learner["model"] for x in ("given", "set")))


@pytest.mark.parametrize("algo", ["dqn", "pqn"])
def test_exploration_follows_a_setting_and_the_agent_is_the_live_policy(tmp_path, algo):
    agents = []

    def act(line, run):
        run.set("epsilon_start", 0)
        run.set("epsilon_end", 0)
        agents.append(run.agent())

    last = follow(tmp_path, act, algo, steps=1500, env_args__level=1, lr=1e-12, epsilon_end=1.0)
    assert last.metrics["info_action"] == agents[-1].act(0)[0]
    np.testing.assert_array_equal(agents[-1].logits(0), rollick.load(tmp_path).logits(0))


def test_a_change_that_does_nothing_is_warned_of_once(tmp_path, caplog):
    def act(line, run):
        run.set("value_weight", line["steps"] / 1000)
        run.set("lam", 0.5)

    follow(tmp_path, act, "pqn", steps=1500, env_args__level=1)
    assert caplog.text.count("`value_weight` does nothing without a critic.") == 1
    assert "`lam`" not in caplog.text


def test_mistakes_of_a_callback_are_named_and_change_nothing(tmp_path):
    def act(line, run):
        for message, mistake in {
            "`gamma` cannot change while a run trains": lambda: run.set("gamma", 0.5),
            "`lr`": lambda: run.set("lr", -1),
            "do not fit": lambda: run.set("env_args.levl", 2),
            "has no method 'ad'": lambda: run.call_envs("ad", 1),
            "cannot be stored": lambda: run.call_envs("add", object()),
        }.items():
            with pytest.raises(rollick.UsageError, match=message):
                mistake()

    follow(tmp_path, act, steps=20, env_args__level=1)
    assert rollick.resume(tmp_path, steps=100).metrics["return_mean"] == 1


@pytest.mark.usefixtures("local_ray")
class TestOnRay:
    @pytest.mark.cluster
    @pytest.mark.parametrize("algo", ["ppo", "appo"])
    def test_a_replaced_worker_gets_the_stage_and_the_calls(self, tmp_path, algo):
        before, after = [], []

        def act(line, run):
            if line["stage"] == 2 and line["return_mean"] and not before:
                before.extend(run.call_envs("where", keep=False))
                (tmp_path / "exit").touch()
                run.call_envs("add", 0.5)
            elif line["workers_lost"] and line["workers"] == 2:
                after[:] = run.call_envs("where", keep=False)
            return bool(after)

        given = {"curriculum": stages(1, 2, 3), "env_args__folder": str(tmp_path)}
        follow(tmp_path / "run", act, algo, workers=2, steps=10**7, **given)
        assert [one[1:3] for one in before] == [(3, 0)] * 6
        assert [one[1:3] for one in after] == [(3, 0.5)] * 6
        assert len({one[0] for one in before + after}) == 3
        returns = by_stage(tmp_path / "run")
        assert (returns[0], returns[1], min(returns[2])) == ({1}, {2}, 3)

    def test_training_goes_on_beside_an_evaluation_whose_own_policy_becomes_the_best(
        self, tmp_path
    ):
        (tmp_path / "hold").touch()
        held_at = []

        def act(line):
            if (tmp_path / "holding").exists():
                held_at.append(line["steps"])
            if held_at and line["steps"] > held_at[0] + 500:
                (tmp_path / "hold").unlink(missing_ok=True)
            if "eval_steps" in line:
                assert line["eval_return_mean"] == 99 and line["eval_steps"] < line["steps"] - 500
                assert checkpoints.best(tmp_path / "run").learner["steps"] == line["eval_steps"]
                return True

        given = {"env_args": {"level": 1, "folder": str(tmp_path)}, "eval__env_args__level": 99}
        given |= {"eval__parallel": True, "eval__every_steps": 200}
        done = follow(tmp_path / "run", act, workers=1, steps=10**7, **given)
        assert done.reason == "callback" and done.metrics["eval_return_mean"] == 99
