"""Starting, replacing and ending builds, the Editor, and what they are sent."""

import itertools
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import grpc
import psutil
import pytest

import rollick
from policies.errors import RunError, UsageError
from rollick.tools.watch import watch
from rollout.envs.base import SimulatorLost
from rollout.envs.unity import side_channels
from rollout.envs.unity.build import find_executable
from rollout.envs.unity.messages import UnityMessage
from rollout.envs.unity.scene import UnityScene
from rollout.envs.unity.server import METHOD, Server
from tests.helpers import assert_all_end, cli, metrics, wait_for
from tests.unity.conftest import is_running

SMALL = {"unroll": 8, "minibatch": 8, "model.hidden": [16], "threads": 1}
DIRECT = [("grpc.enable_http_proxy", 0)]
THEIR_CHANNELS = """
import sys
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager

engine, parameters = EngineConfigurationChannel(), EnvironmentParametersChannel()
engine.set_configuration_parameters(640, 480, 3, 2.5, 30, 50)
parameters.set_float_parameter("a", 1.5)
parameters.set_float_parameter("b", 2)
parameters.set_uniform_sampler_parameters("c", 0, 4, 7)
parameters.set_gaussian_sampler_parameters("d", 3, 1, 8)
parameters.set_multirangeuniform_sampler_parameters("e", [(1, 2), (5, 6)], 9)
sys.stdout.buffer.write(SideChannelManager([engine, parameters]).generate_side_channel_messages())
"""


def sampler(kind, **parameters):
    return {"sampler_type": kind, "sampler_parameters": parameters}


def free_port():
    """Below those that the system hands out, which another test might get in the meantime."""
    for port in itertools.count(20_000 + os.getpid() % 10_000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@pytest.fixture
def patient(monkeypatch):
    """On a busy machine, Unity may be slow to hear that it should quit."""
    monkeypatch.setattr("rollout.envs.unity.server.LAST_ANSWER_S", 60)
    monkeypatch.setattr("rollout.envs.unity.connection.QUITTING_S", 60)


def test_the_side_channels_carry_the_bytes_that_ml_agents_sends(packages):
    environment = os.environ | {"PYTHONPATH": packages}
    theirs = subprocess.check_output([sys.executable, "-c", THEIR_CHANNELS], env=environment)
    rates = {"target_frame_rate": 30, "capture_frame_rate": 50}
    ours = side_channels.engine_settings(
        width=640, height=480, quality_level=3, time_scale=2.5, **rates
    )
    parameters = {
        "a": 1.5,
        "b": sampler("constant", value=2),
        "c": sampler("uniform", max_value=4, seed=7),
        "d": sampler("gaussian", mean=3, seed=8),
        "e": sampler("multirangeuniform", intervals=[[1, 2], [5, 6]], seed=9),
    }
    assert ours + side_channels.environment_parameters(parameters, 0) == theirs


@pytest.mark.parametrize(
    ("platform", "files", "named", "found"),
    [
        ("linux", ["game.x86_64", "game.x86"], "game", "game.x86_64"),
        ("linux", ["game.x86_64"], "game.exe", "game.x86_64"),
        ("linux", ["game-1.2"], "game-1.2", "game-1.2"),
        ("darwin", ["game.app/Contents/MacOS/Title"], "game", "game.app/Contents/MacOS/Title"),
        ("win32", ["game.exe"], "game", "game.exe"),
        ("win32", ["game/UnityCrashHandler64.exe", "game/Zoo.exe"], "game", "game/Zoo.exe"),
    ],
)
def test_a_build_is_found_by_its_name_on_each_platform(platform, files, named, found, tmp_path):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    assert find_executable([tmp_path / "elsewhere", tmp_path / named], platform) == tmp_path / found


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "no Unity build at .*nothing"),
        ({"env_args.time_scale": 0}, "`env_args.time_scale`"),
        ({"env_args.arguments": "--level 3"}, "`env_args.arguments`"),
        ({"env_args.timescale": 1}, "timescale"),
        ({"env_args.parameters.mass": sampler("uniform", min_value=2)}, "mass.* 2 is above 1"),
        ({"env_args.parameters.mass": sampler("normal")}, "the samplers are"),
        ({"wrappers": ["gymnasium.wrappers:FlattenObservation"]}, "no `wrappers`"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        rollick.train("ppo", f"unity:{tmp_path}/nothing", out=tmp_path / "run", settings=settings)


def test_a_build_gets_its_settings_over_loopback_and_is_told_to_quit(game, patient):
    how = {"no_graphics": True, "time_scale": 3.0, "num_areas": 2}
    scene = UnityScene([game.executable], 0, game.arguments("choosers"), **how)
    assert len(scene.reset(2**31 + 5).infos["Chooser?team=0"]) == 8
    (arguments,) = game.reported("arguments")
    port = int(arguments[arguments.index("--mlagents-port") + 1])
    sockets = [one for one in psutil.Process().net_connections() if one.status == "LISTEN"]
    addresses = {one.laddr.ip for one in sockets if one.laddr.port == port}
    scene.close()
    assert addresses in ({"127.0.0.1"}, {"::ffff:127.0.0.1"})
    assert {"-nographics", "-batchmode"} < set(arguments) and game.reported("seed") == [5]
    assert game.reported("engine") == [[0, 84, 84], [1, 5], [2, 3.0], [3, -1], [4, 60]]
    assert game.reported("quit") == game.reported("pid")


def test_the_server_takes_large_steps_and_outlasts_calls_that_are_not_unitys(patient):
    server, large = Server(0), UnityMessage(header={"message": "x" * 10**7})
    with grpc.insecure_channel(f"127.0.0.1:{server.port}", DIRECT) as channel:
        other = channel.unary_unary("/other/Method").future(b"")
        while not other.done():
            assert server.receive(0.01) is None
        assert other.code() == grpc.StatusCode.UNIMPLEMENTED
        exchange = channel.unary_unary(METHOD.decode(), None, UnityMessage.FromString)
        first = exchange.future(large.SerializeToString())
        assert server.receive(60) == large
        server.answer(UnityMessage())
        last = exchange.future(b"")
        assert server.receive(60) == UnityMessage()
        server.close()
        assert [one.result().header.status for one in (first, last)] == [200, 400]
    Server(server.port).close()  # the port is free again


def test_a_seed_repeats_a_run_and_another_does_not(game, tmp_path):
    def returns(name, seed):
        how = {"steps": 300, "workers": 0, "seed": seed, "out": tmp_path / name}
        rollick.train("ppo", game.env, **how, settings=SMALL | game.settings("reachers"))
        return metrics(tmp_path / name)[-1]["return_mean"]

    assert returns("a", 3) == returns("b", 3) != returns("c", 4)
    probe, first, _, again, _, other = game.reported("seed")
    assert first == again and len({probe, first, other}) == 3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["--fault", "crash"], RunError, "(?s)ended with status 3.*NullReferenceException"),
        (["--version", "0.15.0"], UsageError, "version '0.15.0'"),
    ],
)
def test_a_build_that_cannot_play_says_why(arguments, error, message, game):
    with pytest.raises(error, match=message):
        rollick.evaluate("random", env=game.env, settings=game.settings("clocks", *arguments))


def test_a_port_in_use_is_refused_by_name(game):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = game.settings("clocks", base_port=taken.getsockname()[1])
        with pytest.raises(UsageError, match=r"in use.*`env_args.base_port`"):
            rollick.evaluate("random", env=game.env, settings=settings)


def test_a_build_that_hangs_is_killed(game):
    scene = UnityScene([game.executable], 0, game.arguments("echoes", "--fault", "hang"))
    scene._connect(0)
    scene._connection._timeout_s = 0.3  # only now, as a busy machine is slow to start it
    with pytest.raises(SimulatorLost, match=r"silent for 0.3 s"):
        scene.reset(0)
    scene.close()
    assert not any(map(is_running, game.reported("pid")))


def test_no_build_outlives_a_run_that_is_killed(game):
    arguments = game.arguments("echoes", "--fault", "hang")
    program = (
        "import pathlib; from rollout.envs.unity.scene import UnityScene; "
        f"UnityScene([pathlib.Path({str(game.executable)!r})], 0, {arguments}).reset(0)"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as run:
        wait_for(lambda: game.reported("hangs"))
        children = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(signal.SIGKILL)
    assert game.reported("hangs")[0] in [child.pid for child in children]
    assert_all_end(children)


def test_workers_replace_builds_that_crash_and_the_run_resumes(game, tmp_path, warm_starts):
    crashing = game.settings("crowd", "--fault", "crash", "--fault-at", 150, probe_steps=200)
    settings, run = SMALL | crashing | {"unroll": 16}, tmp_path / "run"
    rollick.train("ppo", game.env, steps=2000, workers=2, out=run, settings=settings)
    last = metrics(run)[-1]
    assert (last["return_mean"], last["workers"]) == (3, 2) and last["env_failures"] >= 2
    resumed = cli("resume", run, "--steps", 2500, "--set", "workers=0")
    assert resumed.returncode == 0, resumed.stderr
    assert metrics(run)[-1]["steps"] >= 2500


@contextmanager
def playing(game, port, *arguments):
    """The Editor, which dials until somebody listens."""
    command = [game.executable, "--mlagents-port", str(port), *game.arguments(*arguments)]
    with subprocess.Popen(command) as editor:
        try:
            yield editor
        finally:
            editor.kill()


def test_the_editor_is_connected_to_once_for_a_whole_run(game, tmp_path, patient):
    port = free_port()
    stages = [
        {"env_args": {"parameters": {"pay": 1}}, "until": {"steps": 40}},
        {"env_args": {"parameters": {"pay": 2}}},
    ]
    settings = SMALL | {"env_args.base_port": port, "curriculum": stages, "eval.every_steps": 32}
    with playing(game, port, "echoes") as editor:
        rollick.train("ppo", "unity:editor", steps=100, out=tmp_path / "run", settings=settings)
        assert editor.wait(30) == 0
    last = metrics(tmp_path / "run")[-1]
    assert (last["stage"], last["return_mean"], last["eval_return_mean"]) == (1, 2, 2)


def test_leaving_play_mode_ends_the_run_with_a_checkpoint(game, tmp_path):
    port, run = free_port(), tmp_path / "run"
    settings = SMALL | {"env_args.base_port": port, "env_args.probe_steps": 5}
    with (
        playing(game, port, "echoes", "--fault", "leave", "--fault-at", 100),
        pytest.raises(RunError, match="The Unity Editor has left Play mode"),
    ):
        rollick.train("ppo", "unity:editor", out=run, settings=settings)
    actions, _ = rollick.load(run).act({"Echo_0": {"obs_0": [0.0]}})
    assert actions["Echo_0"]["continuous"].shape == (1,)


def test_a_strangers_run_does_not_start_its_build(game, tmp_path, monkeypatch):
    run, settings = tmp_path / "run", SMALL | game.settings("echoes")
    rollick.train("ppo", game.env, steps=10, workers=0, out=run, settings=settings)
    monkeypatch.setenv("HOME", str(tmp_path / "another"))
    started = len(game.reported("pid"))
    with pytest.raises(UsageError, match=r"unity:.*--trust"):
        rollick.evaluate(run)
    assert len(game.reported("pid")) == started
    assert rollick.evaluate(run, trust=True)["return_mean"] == -1


def test_watch_says_where_to_see_a_scene(game, tmp_path):
    with pytest.raises(UsageError, match="its own window"):
        watch("random", tmp_path / "a.gif", 1, 10, env=game.env, settings=game.settings("echoes"))


def test_check_describes_a_scene(game):
    arguments = ["--set", f"env_args.arguments={game.arguments('sensors')}"]
    checked = cli("check", game.env, *arguments, "--set", "env_args.probe_steps=12")
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert "with the behaviours Chooser, Watcher" in checked.stdout
