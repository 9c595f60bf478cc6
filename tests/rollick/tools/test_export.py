import dataclasses
import json
from functools import partial

import gymnasium
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces

import rollick
from policies.parts import follow
from rollick.agent import restore_model
from rollick.store import checkpoints
from rollick.tools.export import export
from rollick.tools.export_check import Session, refuse_difference
from rollick.tools.export_graph import INVALID
from tests.envs import Crowd, Strict
from tests.helpers import ROOT, cli, demonstrate, train

TYPES = {"float": np.float32, "int64": np.int64, "uint8": np.uint8, "bool": bool}
CUSTOM = {"model.encoder": f"{ROOT}/examples/own_parts.py:Encoder"}
CUSTOM |= {"model.network": f"{ROOT}/examples/own_parts.py:Residual"}


def at(value, name):
    return follow(value, [int(key) if key.isdigit() else key for key in name.split(".")[1:]])


def assert_marks_bad_rows(session, feed):
    """Each input in turn is spoiled in the first row of `feed`, and no other row changes."""
    wrong = {"float32": (np.nan, np.inf), "int64": (-9, 999), "bool": (False,), "uint8": ()}
    before = session.run(None, feed)
    for name, given in feed.items():
        for value in wrong[str(given.dtype)]:
            spoiled = given.copy()
            spoiled.reshape(len(given), -1)[0, slice(None) if value is False else -1] = value
            for was, now in zip(before, session.run(None, feed | {name: spoiled}), strict=True):
                np.testing.assert_array_equal(now[0], INVALID if now.dtype == int else np.nan)
                np.testing.assert_array_equal(now[1:], was[1:])


def assert_acts_alike(path, agent, envs, names):
    """Each of `envs` is played by the agent of that name, 20 steps and several episodes long."""
    session = onnxruntime.InferenceSession(path)
    agents = json.loads(session.get_modelmeta().custom_metadata_map["agents"])
    inputs = {one.name: one for one in session.get_inputs()}
    starts = [env.reset(seed=seed) for seed, env in enumerate(envs)]
    states = [None] * len(envs)
    state = np.zeros((len(envs), inputs["state"].shape[1])) if "state" in inputs else None
    for step in range(20):
        masks = [np.concatenate(env.mask) if env.where and env.mask else None for env in envs]
        feed = {"state": state, "action_mask": masks, "agent": list(map(agents.index, names))}
        feed = {k: feed[k] if k in feed else [at(obs, k) for obs, _ in starts] for k in inputs}
        feed = {k: np.array(x, TYPES[inputs[k].type[7:-1]]) for k, x in feed.items()}
        if step == 1:
            assert_marks_bad_rows(session, feed)
        given = zip(session.get_outputs(), session.run(None, feed), strict=True)
        outputs = {one.name: value for one, value in given}
        state = outputs.pop("next_state", None)
        for row, (env, name) in enumerate(zip(envs, names, strict=True)):
            obs, mask = ({name: x} if name else x for x in (starts[row][0], masks[row]))
            action, states[row] = agent.act(obs, states[row], mask, greedy=True)
            action = action[name] if name else action
            for output, values in outputs.items():
                assert values[row].shape == np.shape(at(action, output))
                np.testing.assert_allclose(values[row], at(action, output), atol=1e-5)
            obs, _, over, _, info = env.step(action)
            starts[row] = env.reset() if over else (obs, info)
            if over and state is not None:
                states[row], state[row] = None, 0


@pytest.mark.parametrize(
    ("algo", "action", "mask", "seen", "settings"),
    [
        ("ppo", "hybrid", "info", "nested", {"model.memory": "lstm"}),
        ("appo", spaces.Box(0, np.inf, (2,)), None, None, {"model.memory": "gru"}),
        ("impala", "binary", "observation", spaces.Box(0, 255, (2, 40, 40), np.uint8), {}),
        ("a3c", "discrete", "method", "nested", CUSTOM),
        ("dqn", "discrete", "info", spaces.Discrete(100, start=3), {}),
        ("r2d2", "branches", "info", None, {"dueling": False}),
        ("sac", "hybrid", "info", None, {"model.memory": "gru"}),
        ("bc", "box", None, spaces.Box(0, 255, (7, 7, 3), np.uint8), {}),
    ],
)
def test_onnx_chooses_as_the_agent_does(algo, action, mask, seen, settings, tmp_path):
    env = partial(Strict, action, mask, seen, 9)
    if algo == "bc":
        settings = {"bc.demos": demonstrate(tmp_path, env)}
    train(tmp_path / "run", algo, env, lr=0.02, **settings)
    (path,) = export(tmp_path / "run", tmp_path / "policy.onnx", greedy=True)
    assert str(ROOT).encode() not in path.read_bytes()
    model = onnx.load(path)
    assert model.ir_version == onnx.helper.find_min_ir_version_for(model.opset_import)
    for count in (1, 7):
        envs = [env() for _ in range(count)]
        assert_acts_alike(path, rollick.load(tmp_path / "run"), envs, [None] * count)


@pytest.mark.parametrize("algo", ["qmix", "mappo"])
def test_each_group_of_agents_gets_a_file(algo, tmp_path):
    train(tmp_path, algo, partial(Crowd, "discrete", "info"), lr=0.02)
    files = export(tmp_path, tmp_path / "team.onnx", greedy=True)
    assert [path.name for path in files] == ["team.group_0.onnx", "team.group_1.onnx"]
    for path, spec in zip(
        files, checkpoints.latest(tmp_path).env_spec.groups.values(), strict=True
    ):
        names = [*spec.agents] * 2
        envs = [Crowd("discrete", "info").envs[name] for name in names]
        assert_acts_alike(path, rollick.load(tmp_path), envs, names)


class Offer(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Dict(choice=spaces.Discrete(3), amount=spaces.Box(-np.inf, np.inf, (1,)))

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {"action_mask": [1, 1, 0]}

    def step(self, action):
        return np.zeros(2, np.float32), 0.0, True, False, {}


def test_a_run_that_is_played_by_sampling_samples_in_its_file(tmp_path):
    train(tmp_path, "ppo", Offer, 1)
    checkpoint = dataclasses.replace(checkpoints.latest(tmp_path), greedy=False)
    arrays = checkpoint.learner["model"]
    for name in [name for name in arrays if name.startswith("policy.group_0.head.")]:
        is_last_bias = arrays[name].shape == (4,)
        arrays[name] = np.float32([0, np.log(3), 9, 5]) if is_last_bias else 0 * arrays[name]
    arrays["policy.group_0.log_std"] = np.float32([np.log(2)])
    checkpoints.save(tmp_path, checkpoint, best=False)
    session = onnxruntime.InferenceSession(*export(tmp_path, tmp_path / "policy.onnx"))
    feed = {"observation": np.zeros((20_000, 2), np.float32)}
    feed["action_mask"] = np.tile([True, True, False], (20_000, 1))
    amount, choice = session.run(["action.amount", "action.choice"], feed)
    assert set(choice) == {0, 1} and choice.mean() == pytest.approx(0.75, abs=0.02)
    assert (amount.mean(), amount.std()) == pytest.approx((5, 2), abs=0.1)
    assert (session.run(["action.choice"], feed)[0] != choice).any()


def test_the_command_names_the_inputs_and_outputs(tmp_path):
    done = cli("export", ROOT / "tests/data/run-1/sac", "--out", "new/a b.onnx", cwd=tmp_path)
    assert done.stdout.endswith("a b.onnx, which takes observation; gives action.\n")
    assert (done.returncode, done.stderr) == (0, "")


def train_with_network(folder, expression):
    source = f"""
import torch
class Network(torch.nn.Linear):
    def __init__(self, inputs):
        super().__init__(inputs, 8)
    def forward(self, x):
        return super().forward({expression})
"""
    (folder / "network.py").write_text(source)
    env = partial(Strict, "hybrid")
    train(folder / "run", "ppo", env, lr=0.02, model__network=f"{folder}/network.py:Network")
    return env


def test_a_module_that_asks_for_the_length_of_its_batch_takes_any_batch(tmp_path):
    env = train_with_network(tmp_path, "x.reshape(len(x), -1)")
    (path,) = export(tmp_path / "run", tmp_path / "policy.onnx", greedy=True)
    envs = [env() for _ in range(5)]
    assert_acts_alike(path, rollick.load(tmp_path / "run"), envs, [None] * 5)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("x - x.mean(0)", "On a batch of 8, the file and `act` choose other actions"),
        ("x if x.sum() > 0 else -x", "torch says"),
    ],
)
def test_a_policy_that_exports_wrongly_leaves_no_file(expression, message, tmp_path, capfd):
    train_with_network(tmp_path, expression)
    capfd.readouterr()
    with pytest.raises(rollick.RunError, match=f"nothing was written. {message}"):
        export(tmp_path / "run", tmp_path / "policy.onnx")
    assert not list(tmp_path.glob("policy*")) and capfd.readouterr() == ("", "")


def test_another_choice_passes_the_check_only_in_a_near_tie(tmp_path):
    train(tmp_path, "ppo", Strict, model__memory="gru")
    content = next(iter(export(tmp_path, tmp_path / "policy.onnx", greedy=True))).read_bytes()
    model = restore_model(checkpoints.latest(tmp_path))
    (policy,) = model.policies.values()
    (bias,) = [array for array in policy.head.parameters() if array.shape == (3,)]
    for array in policy.head.parameters():
        array.zero_()
    bias.copy_(bias.new_tensor([1, 1, 1.00001]))
    refuse_difference(Session(content, policy.spec), rollick.Agent(model))
    for best in 0, 1, 2:
        bias.fill_(1)[best] = 2
        with pytest.raises(rollick.RunError, match="choose other actions"):
            refuse_difference(Session(content, policy.spec), rollick.Agent(model))
