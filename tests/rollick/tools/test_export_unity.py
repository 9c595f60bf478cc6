"""`export --format unity`, for policies that were cloned from `.demo` files."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from PIL import Image

import rollick
from rollick.cli import cli
from rollick.tools.export import export
from rollick.tools.export_opset import OPERATORS
from tests.demo_files import record, sensor, write_demo
from tests.envs import Crowd
from tests.helpers import train

BRANCHES = [3, 2]


def camera(pixels):
    file = io.BytesIO()
    Image.fromarray(np.moveaxis(pixels, 0, 2)).save(file, "png")
    return {"shape": pixels.shape, "compression_type": 1, "compressed_data": file.getvalue()}


def observe(rng):
    items = rng.normal(size=(4, 2)) * (np.arange(4) < rng.integers(5))[:, None]
    return [rng.normal(size=3), rng.integers(256, size=(3, 20, 20), dtype=np.uint8), items]


def cloned(folder, **settings):
    rng, records = np.random.default_rng(0), []
    for _ in range(20):
        vector, pixels, items = observe(rng)
        action = {"continuous_actions": rng.uniform(-1, 1, 2)}
        action["discrete_actions"] = rng.integers(BRANCHES).tolist()
        seen = vector, camera(pixels), sensor(items, dimension_properties=[4, 1])
        records.append(record(seen, action))
    spaces = {"num_continuous_actions": 2, "discrete_branch_sizes": BRANCHES}
    data = write_demo(folder / "a.demo", records, action_spec=spaces)
    settings |= {"data": data, "minibatch": 8, "lr": 0.01, "model.hidden": [8], "precision": "fp32"}
    rollick.train("bc", steps=5, workers=0, out=folder / "run", settings=settings)
    return folder / "run"


def signature(values):
    return {one.name: (one.type[7:-1], one.shape) for one in values}


@pytest.mark.cluster
def test_every_sensor_and_memory_in_unitys_layout(tmp_path):
    memory = {"model.memory": "lstm", "model.memory_size": 4, "bc.sequence": 4}
    run, file = cloned(tmp_path, **memory, **{"model.layer_norm": True}), tmp_path / "a.onnx"
    export(run, file, layout="unity")
    model, session = onnx.load(file), onnxruntime.InferenceSession(file)
    assert [(one.domain, one.version) for one in model.opset_import] == [("", 15)]
    assert {node.op_type for node in model.graph.node} <= set(OPERATORS.split())
    size = 2 * (1 + 8 + 2 + 2)
    assert signature(session.get_inputs()) == {
        "obs_0": ("float", ["batch", 3]),
        "obs_1": ("float", ["batch", 3, 20, 20]),
        "obs_2": ("float", ["batch", 4, 2]),
        "action_masks": ("float", ["batch", 5]),
        "recurrent_in": ("float", ["batch", 1, size]),
    }
    assert signature(session.get_outputs()) == {
        "continuous_actions": ("float", ["batch", 2]),
        "discrete_actions": ("int64", ["batch", 2]),
        "deterministic_continuous_actions": ("float", ["batch", 2]),
        "deterministic_discrete_actions": ("int64", ["batch", 2]),
        "recurrent_out": ("float", ["batch", 1, size]),
        "version_number": ("float", [1]),
        "memory_size": ("float", [1]),
        "continuous_action_output_shape": ("float", [1]),
        "discrete_action_output_shape": ("float", [1, 2]),
    }

    agent, rng, state = rollick.load(run), np.random.default_rng(1), None
    memories, mask = np.zeros((4000, 1, size), np.float32), np.array([1, 0, 1, 1, 1])
    for step in range(4):
        seen = {f"obs_{at}": one for at, one in enumerate(observe(rng))}
        feed = seen | {"obs_1": seen["obs_1"] / 255, "action_masks": mask}
        feed = {k: np.repeat([x], len(memories), 0).astype(np.float32) for k, x in feed.items()}
        names = [one.name for one in session.get_outputs()]
        found = dict(zip(names, session.run(None, feed | {"recurrent_in": memories}), strict=True))
        if not step:
            logits = agent.logits({"Walker_0": seen}, None, {"Walker_0": mask})["Walker_0"]
            drawn = np.bincount(found["discrete_actions"][:, 0], minlength=3) / len(memories)
            assert drawn == pytest.approx(np.exp(logits[:3]) / np.exp(logits[:3]).sum(), abs=0.06)
            assert drawn[1] == 0 and found["continuous_actions"].std(0).min() > 0.3
            assert np.abs(found["continuous_actions"]).max() == 1
        actions, state = agent.act({"Walker_0": seen}, state, {"Walker_0": mask}, greedy=True)
        for kind, action in actions["Walker_0"].items():  # whatever was drawn beside them
            np.testing.assert_allclose(found[f"deterministic_{kind}_actions"][0], action, atol=1e-4)
        memories = found["recurrent_out"][:2]
        # The state of the drawn actions ends with the choices that Unity was given.
        assert (memories[:, 0, size // 2 - 2 : size // 2] == found["discrete_actions"][:2]).all()
    constants = "version_number", "memory_size", "continuous_action_output_shape"
    assert [found[name].item() for name in constants] == [3, size, 2]
    assert found["discrete_action_output_shape"].tolist() == [BRANCHES]


@pytest.mark.cluster
def test_the_command_writes_one_file_for_each_behaviour(tmp_path):
    for name, spaces, action in (
        ("Walker", {"num_continuous_actions": 1}, {"continuous_actions": [0.5]}),
        ("Picker", {"discrete_branch_sizes": [2]}, {"discrete_actions": [1]}),
    ):
        records = [record([[float(step)]], action) for step in range(4)]
        write_demo(tmp_path / f"{name}.demo", records, name, action_spec=spaces)
    settings = {"data": tmp_path, "model.memory": "gru", "bc.sequence": 2}
    rollick.train("bc", steps=1, workers=0, out=tmp_path / "run", settings=settings)
    command = "export", f"{tmp_path}/run", "--format", "unity", "--out", f"{tmp_path}/game.onnx"
    assert CliRunner().invoke(cli, command).exit_code == 0
    for name, inputs in ("Walker", []), ("Picker", ["action_masks"]):
        graph = onnx.load(tmp_path / f"game.{name}.onnx").graph
        assert [one.name for one in graph.input] == ["obs_0", *inputs, "recurrent_in"]


def test_q_values_from_another_environment_are_played_greedily(tmp_path):
    train(tmp_path / "run", "dqn", "CartPole-v1", steps=1)
    export(tmp_path / "run", tmp_path / "a.onnx", layout="unity")
    obs = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
    feed = {"obs_0": obs, "action_masks": np.ones((20, 2), np.float32)}
    (actions,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(["discrete_actions"], feed)
    agent = rollick.load(tmp_path / "run")
    assert actions[:, 0].tolist() == [agent.act(one, greedy=True)[0] for one in obs]


def test_a_policy_that_knows_its_agents_apart_is_refused(tmp_path):
    train(tmp_path / "run", "ppo", Crowd, steps=1)
    with pytest.raises(rollick.UsageError, match="which agent it acts for"):
        export(tmp_path / "run", tmp_path / "a.onnx", layout="unity")
