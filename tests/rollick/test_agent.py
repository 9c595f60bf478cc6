"""`rollick.load` and the agent that it gives."""

import copy
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import rollick
from rollick import UsageError
from tests.envs import Counter, Relay, Strict
from tests.helpers import ROOT, small


def trained(out, algo, env, steps=100, **settings):
    rollick.train(algo, env, steps=steps, workers=0, out=out, settings=small(algo, **settings))
    return rollick.load(out)


def starts(env, count):
    observations, infos = zip(*(env.reset(seed=seed) for seed in range(count)), strict=True)
    return list(observations), [info.get("action_mask") for info in infos]


@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac"])
def test_batches_logits_and_values_agree_with_single_actions(algo, tmp_path):
    env = partial(Strict, "branches", "info", "nested")
    agent = trained(tmp_path, algo, env, model__memory="lstm")
    observations, masks = starts(env(), 7)
    _, states, _ = agent.act_batch(observations, masks=masks)
    actions, _, extras = agent.act_batch(observations, states, masks)
    assert set(extras) == {"value", "values"} | (
        {"log_prob", "entropy"} if algo != "dqn" else set()
    )
    for index, given in enumerate(zip(observations, states, masks, strict=True)):
        np.testing.assert_array_equal(agent.act(*given)[0], actions[index])
        assert agent.value(*given) == pytest.approx(extras["values"]["env"][index], abs=1e-4)
        logits = agent.logits(*given)
        np.testing.assert_array_equal(logits > -np.inf, np.concatenate(given[2]))
        branches = np.split(logits, [2, 6, 9])
        best = [branch.argmax() for branch in branches]
        np.testing.assert_array_equal(actions[index].ravel(), np.add(best, [0, 1, -1, 0]))
        if algo == "dqn":
            assert agent.value(*given) == pytest.approx(sum(map(max, branches)), abs=1e-5)
        else:
            log_prob = sum(branch.max() - np.logaddexp.reduce(branch) for branch in branches)
            assert extras["log_prob"][index] == pytest.approx(log_prob, abs=1e-5)


def test_an_agent_is_copied_and_pickled_with_its_code_and_its_mode(tmp_path):
    folder = shutil.copytree(ROOT / "examples", tmp_path / "code")
    own = {"model.encoder": f"{folder}/own_parts.py:Encoder"}
    live = []
    runs = [("ppo", {"model.memory": "gru"}), (f"{folder}/own_algorithm.py:DDPG", own)]
    for number, (algo, settings) in enumerate(runs):
        given = {"steps": 50, "workers": 0, "settings": small(algo, **settings)}
        note = lambda line, run: live.append(run.agent())  # noqa: E731
        rollick.train(algo, "Pendulum-v1", out=tmp_path / str(number), callback=note, **given)
        agent, obs = rollick.load(tmp_path / str(number)), np.array([1.0, 0.0, 0.5])
        for one in (agent, live[-1]):
            for twin in (copy.deepcopy(one), pickle.loads(pickle.dumps(one))):
                assert (twin.act(obs)[0], twin.value(obs)) == (one.act(obs)[0], one.value(obs))
    agent.greedy = False
    shutil.rmtree(folder)
    code = "import sys, pickle; a = pickle.load(sys.stdin.buffer); "
    code += f"print(a.greedy, a.value({obs.tolist()}))"
    done = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(agent), capture_output=True
    )
    assert done.stdout.split() == [b"False", str(agent.value(obs)).encode()], done.stderr


def test_a_value_is_in_the_environments_units(tmp_path):
    agent = trained(tmp_path, "ppo", partial(Counter, reward=1000.0), 1500, gamma=0.5, lr=0.01)
    values = [agent.value(np.array([time])) for time in (0.0, 1.0, 2.0)]
    assert values == pytest.approx([1750, 1500, 1000], rel=0.05)


def test_a_masked_policy_does_not_act_without_its_mask(tmp_path):
    agent = trained(tmp_path, "ppo", partial(Strict, mask="method"))
    with pytest.raises(UsageError, match=r"Pass mask=env.action_masks\(\)"):
        agent.act(np.zeros(3))
    with pytest.raises(UsageError, match="allows nothing"):
        agent.act(np.zeros(3), mask=[0, 0, 0])
    with pytest.raises(UsageError, match=r"has shape \(4,\), but its space says \(3,\)"):
        agent.act(np.zeros(4), mask=[1, 1, 1])


def test_a_quantity_that_the_policy_lacks_says_why(tmp_path):
    with pytest.raises(UsageError, match="all continuous, so it has no logits"):
        trained(tmp_path / "box", "sac", partial(Strict, "box")).logits(np.zeros(3))
    agent = trained(tmp_path / "team", "mappo", Relay)
    with pytest.raises(UsageError, match=r"global_state=env.state\(\)"):
        agent.value({"early": [0.0]})
    values = [agent.value({"early": [0.0]}, global_state=[x])["early"] for x in (0.0, 30.0)]
    assert values[0] != values[1]


def test_threads_share_an_agent(tmp_path):
    agent = trained(tmp_path, "ppo", partial(Strict, "box"), model__memory="gru")

    def episode(seed):
        state, actions = None, []
        for obs in np.random.default_rng(seed).normal(size=(30, 3)):
            action, state = agent.act(obs, state)
            actions.append(action)
        return actions

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(episode, range(8)))
    np.testing.assert_array_equal(together, [episode(seed) for seed in range(8)])


def test_loading_needs_neither_ray_nor_the_environment(tmp_path):
    expected = trained(tmp_path, "ppo", Strict).logits([0.5, 0, 1]).tolist()
    program = (
        "import sys; sys.modules.update(ray=None, gymnasium=None, tests=None); import rollick\n"
        "print(rollick.load('.').logits([0.5, 0, 1]).tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output.strip() == str(expected)


def test_the_callers_torch_modes_change_no_output(tmp_path):
    expected = trained(tmp_path, "ppo", Strict).logits([0.5, 0, 1])
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            found = rollick.load(tmp_path).logits([0.5, 0, 1])
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(found, expected)
