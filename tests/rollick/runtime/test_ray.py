"""Real Ray, in local mode."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import types
from functools import partial

import psutil
import pytest
import ray

import rollick
from rollick.store import checkpoints
from tests import warm
from tests.envs import Counter, Crowd, Faulty, Recorded
from tests.helpers import (
    ROLLICK,
    ROOT,
    assert_all_end,
    assert_same,
    metrics,
    small,
    wait_for,
)
from tests.quitters import Signed


@pytest.fixture(scope="class")
def users_ray(local_ray):
    yield
    assert ray.is_initialized()


@pytest.mark.usefixtures("users_ray")
class TestOnTheUsersRay:
    @pytest.mark.parametrize("algo", ["mappo", "a3c", "rainbow", "qmix", "sac"])
    def test_each_kind_of_algorithm_trains_on_workers_and_resumes_without(self, algo, tmp_path):
        env = partial(Crowd, "branches", "info", "nested")
        settings = small(algo, model__memory="gru")
        first = rollick.train(algo, env, steps=300, workers=1, out=tmp_path, settings=settings)
        last = rollick.resume(tmp_path, steps=500, workers=0, env=env).metrics
        assert 0 < first.metrics["updates"] < last["updates"] and last["steps"] >= 500
        assert first.metrics["workers"] == 1 and last["skipped_updates"] == 0

    @pytest.mark.cluster
    def test_a_run_and_its_replay_resume_with_any_number_of_learners(self, tmp_path, caplog):
        settings = small("apex", learners=2, save_replay=True, warmup=100)
        done = rollick.train("apex", Counter, steps=300, workers=1, out=tmp_path, settings=settings)
        for learners in (2, 3, 1):
            steps, before = done.metrics["steps"] + 48, done.metrics["updates"]
            done = rollick.resume(tmp_path, steps=steps, settings={"learners": learners})
            assert done.metrics["updates"] > before > 0  # sooner than a new warm-up would allow
        assert "The replay" not in caplog.text

    def test_a_seed_repeats_with_several_learners(self, tmp_path):
        for name in "ab":
            given = {"out": tmp_path / name, "settings": small("ppo", learners=2, minibatch=8)}
            rollick.train("ppo", "CartPole-v1", steps=300, workers=1, **given)
        assert_same(*(checkpoints.latest(tmp_path / name).learner["model"] for name in "ab"))

    def test_an_error_in_the_second_learner_ends_the_run_with_its_place(self, tmp_path):
        (tmp_path / "loss.py").write_text(
            textwrap.dedent("""
            import torch
            from rollick import extend
            class Second(extend.Loss):
                def forward(self, output, samples):
                    return output.scores.sum(1) * (1 / (1 - torch.distributed.get_rank()))
            """)
        )
        settings = small("ppo", learners=2, losses=[f"{tmp_path}/loss.py:Second"])
        with pytest.raises(rollick.UsageError, match=r"loss.py, line 6, in forward: ZeroDivision"):
            rollick.train("ppo", Counter, workers=1, out=tmp_path / "run", settings=settings)

    def test_a_seed_repeats_and_every_environment_is_closed(self, tmp_path):
        env = partial(Recorded, str(tmp_path))
        # Processes that start warm share the seed of Python's hashes, which must not matter.
        for name, starts in ("a", contextlib.nullcontext()), ("b", warm.paused()):
            out = tmp_path / name
            with starts:
                rollick.train("ppo", env, steps=1000, workers=2, out=out, settings=small("ppo"))
            assert metrics(out)[-1]["policy_lag"] <= 1
        assert_same(*(checkpoints.latest(tmp_path / name).learner["model"] for name in "ab"))
        assert len(list(tmp_path.glob("closed-*"))) == len(list(tmp_path.glob("opened-*"))) > 12

    def test_a_run_of_one_rollout_a_batch_resumes_on_two_workers_that_both_work(self, tmp_path):
        rollick.train("ppo", Signed, steps=48, workers=0, out=tmp_path / "a", settings=small("ppo"))
        shutil.copytree(tmp_path / "a", tmp_path / "b")
        for name in "ab":
            lines = []
            rollick.resume(
                tmp_path / name, steps=48 + 50 * 18, workers=2, env=Signed, callback=lines.append
            )
            shares = [x for key, x in lines[-1].items() if key.startswith("info_process")]
            assert len(shares) == 2 and len({line["steps"] for line in lines}) >= 50
        assert_same(*(checkpoints.latest(tmp_path / name).learner["model"] for name in "ab"))

    def test_without_overlap_workers_that_are_not_all_needed_take_turns(self, tmp_path, caplog):
        settings = small("appo", batch=24, overlap=False)
        rollick.train("appo", Signed, steps=200, workers=2, out=tmp_path, settings=settings)
        assert sum(key.startswith("info_process") for key in metrics(tmp_path)[-1]) == 2
        assert {line["policy_lag"] for line in metrics(tmp_path)} == {0}
        assert "The 2 workers take turns, 1 at a time" in caplog.text

    @pytest.mark.parametrize("overlap", [False, True])
    def test_in_rounds_the_lag_is_one_with_overlap_and_none_without(self, overlap, tmp_path):
        settings = small("ppo", overlap=overlap)
        rollick.train("ppo", Counter, steps=400, workers=2, out=tmp_path, settings=settings)
        lines = [line for line in metrics(tmp_path) if line["steps"]]
        lags = {line["policy_lag"] for line in lines if line["steps"] > lines[0]["steps"]}
        assert lines[0]["policy_lag"] == 0 and lags == {int(overlap)}

    @pytest.mark.parametrize("max_lag", [2, 10**6])
    def test_a_rollout_over_max_lag_is_dropped_and_not_counted(self, max_lag, tmp_path, caplog):
        class Late(Counter):
            """One worker holds its first rollout back. Only that has episodes marked `late`."""

            calls, late = 0, False

            def step(self, action):
                if not self.calls:
                    with contextlib.suppress(FileExistsError):
                        (tmp_path / "taken").touch(exist_ok=False)
                        self.late = wait_for((tmp_path / "go").exists)
                self.calls += 1
                *outcome, _ = super().step(action)
                return *outcome, {"late": 1} if self.late and self.calls == 3 else {}

        def listen(line):
            if line["steps"] > 200:
                (tmp_path / "go").touch()
            return "info_late" in line or "Raise `max_lag`" in caplog.text

        settings = small("appo", max_lag=max_lag, batch=24)
        options = {"steps": 10**5, "workers": 2, "out": tmp_path / "run", "settings": settings}
        last = rollick.train("appo", Late, callback=listen, **options).metrics
        counted = any("info_late" in line for line in metrics(tmp_path / "run"))
        assert counted == (max_lag > 2) == ("Raise `max_lag`" not in caplog.text)
        assert last["steps"] == 3 * last["episodes"]  # a rollout holds six whole episodes

    def test_a_module_that_exits_in_the_learner_is_named_and_the_run_saved(self, tmp_path):
        settings = small("ppo", model__network=f"{ROOT}/tests/quitters.py:Network")
        with pytest.raises(rollick.RunError, match=r"In the learner, .*called sys.exit\(0\)"):
            rollick.train("ppo", Counter, steps=2000, workers=1, out=tmp_path, settings=settings)
        assert checkpoints.latest(tmp_path).learner["steps"] == metrics(tmp_path)[-1]["steps"] > 0

    def test_a_file_that_sets_the_default_device_may_hold_a_network_too(self, tmp_path):
        (tmp_path / "sim.py").write_text(
            textwrap.dedent("""
            import os, torch
            from tests.envs import Counter
            if "RAY_JOB_ID" in os.environ:
                torch.set_default_device("meta")
            class Sim(Counter):
                def step(self, action):
                    self.reward = int(torch.zeros(1).is_meta)
                    return super().step(action)
            def network(inputs):
                return torch.nn.Linear(inputs, 4)
            """)
        )
        settings = small("ppo", model__network=f"{tmp_path}/sim.py:network", eval__every_steps=50)
        given = {"steps": 100, "workers": 1, "out": tmp_path / "run", "settings": settings}
        last = rollick.train("ppo", f"{tmp_path}/sim.py:Sim", **given).metrics
        assert last["updates"] and last["return_mean"] == last["eval_return_mean"] == 3

    def test_a_close_that_fails_in_a_worker_gets_a_warning(self, tmp_path, caplog):
        driver = os.getpid()

        class Stubborn(Counter):
            def close(self):
                assert os.getpid() == driver, "still busy"

        result = rollick.train("ppo", Stubborn, steps=9, workers=1, out=tmp_path)
        assert result.reason == "steps" and "could not be closed" in caplog.text

    def test_updates_per_step_is_held_with_more_workers_than_cpus(self, tmp_path):
        settings = small("dqn", updates_per_step=0.25, warmup=100)
        last = rollick.train(
            "dqn", "CartPole-v1", steps=3000, workers=4, out=tmp_path, settings=settings
        ).metrics
        assert last["workers"] == 4 and last["updates"] == (last["steps"] - 100) // 4

    def test_an_environments_exception_crosses_with_its_traceback(self, tmp_path):
        with pytest.raises(rollick.RunError, match=r'raise KeyError\("the simulator broke"\)'):
            rollick.train("ppo", partial(Faulty, "raise"), workers=1, out=tmp_path)

    def test_a_module_that_a_worker_lacks_is_named(self, tmp_path, monkeypatch):
        module = types.ModuleType("only_here")
        exec("from tests.envs import Counter\nclass Env(Counter): pass", vars(module))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        with pytest.raises(rollick.UsageError, match=r"node .* cannot import 'only_here'. Install"):
            rollick.train("ppo", module.Env, workers=1, out=tmp_path)


def test_workers_build_what_only_the_users_script_defines_also_without_sh(tmp_path):
    """Nor has Windows these signals. On Linux, Ray itself starts its actors through bash."""
    (tmp_path / "bash").symlink_to(shutil.which("bash"))
    (tmp_path / "beside.py").write_text("LENGTH = 7")
    script = """
        import signal
        del signal.SIGALRM, signal.SIGHUP
        import gymnasium, rollick, torch
        from gymnasium.envs.classic_control import PendulumEnv

        class Mine(PendulumEnv):
            def step(self, action):
                assert torch.get_num_threads() == 1
                return super().step(action)

        def make():
            import beside
            return gymnasium.make("Mine-v0", max_episode_steps=beside.LENGTH)

        gymnasium.register("Mine-v0", "__main__:Mine")
        print(rollick.train("ppo", lambda: make(), steps=1000, workers=1).metrics["length_mean"])
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    (tmp_path / "elsewhere").mkdir()
    command = [sys.executable, tmp_path / "script.py"]
    options = {"cwd": tmp_path / "elsewhere", "env": os.environ | {"PATH": str(tmp_path)}}
    assert subprocess.check_output(command, **options).split()[-1] == b"7.0"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_to_the_whole_group_saves_and_leaves_no_process(name, tmp_path):
    command = [*ROLLICK, "train", "ppo", "CartPole-v1", "--steps", "1e9", "--workers", "1"]
    driver = psutil.Popen(
        [*command, "--out", tmp_path],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # even under `nohup`
    )
    wait_for((tmp_path / "metrics.jsonl").exists)
    family = driver.children(recursive=True)
    os.killpg(driver.pid, signal.Signals[name])  # as a terminal or `timeout` does
    said = driver.communicate()[1]
    assert driver.returncode == 130 and "Traceback" not in said and "rollick resume" in said
    assert checkpoints.latest(tmp_path).learner["steps"] == metrics(tmp_path)[-1]["steps"] > 0
    assert len(family) > 3
    assert_all_end(family)
