"""Estimates from logs with propensities, for runs, scripts and the logging policy."""

import json
import shutil
from functools import partial
from itertools import product

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

import rollick
from benchmarks import estimates as made_up
from policies.branches import ILLEGAL, Branches
from rollick.demos import fitting
from rollick.demos.observations import as_given
from rollick.estimation import doubly_robust, estimates
from rollick.store import checkpoints
from rollick.tools import compare_logs
from rollout.scripts import Script
from tests import rules
from tests.envs import Strict
from tests.helpers import cli, train


def imported(folder, name="data", **columns):
    return made_up.imported(pd.DataFrame(columns), folder / name)


@pytest.fixture
def unfitted(monkeypatch):
    """An estimate must be right with any fit, and this one takes no time."""
    monkeypatch.setattr(doubly_robust, "fit", lambda *_: lambda inputs: inputs[:, 0].sin())


@pytest.mark.parametrize("task", made_up.TASKS)
def test_intervals_hold_the_truth_however_poor_the_fit(task, unfitted, tmp_path):
    held = [made_up.trial(task, seed, tmp_path, size=300).holds for seed in range(20)]
    assert sum(held) >= 18


def test_the_fit_narrows_the_interval(tmp_path, request):
    fitted = made_up.trial("offers", 0, tmp_path / "a", size=1000)
    request.getfixturevalue("unfitted")
    assert fitted.holds and fitted.width < made_up.trial("offers", 0, tmp_path, 1000).width * 0.7


def test_the_weights_are_the_ratios_of_probabilities(unfitted, tmp_path):
    """`a` pays 1 and is logged a quarter of the time. `b` pays 3."""
    taken = np.tile(["a", "b", "b", "b"], 50)
    chance, reward = np.where(taken == "a", 0.25, 0.75), np.where(taken == "a", 1, 3)
    data = imported(tmp_path, x=0.5, action=taken, chance=chance, reward=reward)
    keys = "return_mean", "importance_sampling_mean", "effective_sample_size"
    for player, wanted in (lambda row: "a", (1, 1, 50)), ("random", (2, 2, 150)):
        found = rollick.evaluate(player, data=data)
        assert [found[key] for key in keys] == pytest.approx(wanted)
        assert found["method"] == "doubly_robust" and not found["doubts"]
    assert rollick.evaluate("logged", data=data)["return_mean"] == 2.5

    train(tmp_path / "run", "bc", None, 150, data=data, lr=0.03, minibatch=256)
    clone = rollick.evaluate(tmp_path / "run", data=data, sample=True)
    assert clone["effective_sample_size"] > 195 and "learned from these logs" in clone["doubts"][0]
    assert clone["return_mean"] == pytest.approx(2.5, abs=0.15)


def test_a_rule_gets_a_tables_numbers_as_they_were_written(unfitted, tmp_path):
    taken = np.arange(40) % 2
    data = imported(tmp_path, x=np.repeat([0.1, 0.7], 20), action=taken, chance=0.5, reward=taken)
    found = rollick.evaluate(lambda row: int(row["x"] <= 0.1 or row["x"] >= 0.7), data=data)
    assert found["importance_sampling_mean"] == 1


def test_logs_that_were_learned_from_are_known_by_their_content(unfitted, tmp_path):
    def offers(name, first, count):
        x = np.arange(first, first + count) / 7
        taken = np.arange(count) % 2
        return imported(tmp_path, name, x=x, action=taken, chance=0.5, reward=taken * 3)

    def is_doubted(data, run=tmp_path / "run"):
        doubts = rollick.evaluate(run, data=data, sample=True)["doubts"]
        return estimates.TRAINED_ON_THEM in doubts

    data = offers("data", 0, 100)
    train(tmp_path / "run", "cql", None, 2, data=data, reward_clip=1)
    assert is_doubted(shutil.copy(data, tmp_path / "copy")) and is_doubted(offers("more", 0, 150))
    assert not is_doubted(offers("other", 100, 100)) and not is_doubted(offers("few", 100, 50))

    older = checkpoints.latest(tmp_path / "run")
    del older.counters["learned_from"]
    checkpoints.save(tmp_path / "run", older, best=False)
    assert is_doubted(data) and not is_doubted(tmp_path / "copy")


def test_actions_that_the_logging_policy_never_takes_widen_the_interval(tmp_path):
    """Where x is 1, the logs always wait, and acting there would lose 5."""
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=1000)
    acts = (x == 0) & (rng.random(1000) < 0.5)
    reward = acts + np.where(rng.random(1000) < 0.01, -5, 0)
    data = imported(tmp_path, x=x, action=acts * 1, chance=np.where(x, 1, 0.5), reward=reward)
    found = rollick.evaluate(lambda row: 1, data=data)
    assert "never takes some of its actions" in found["doubts"][0]
    assert found["low"] < (1 - 5) / 2 < found["high"]


@pytest.mark.cluster
def test_long_episodes_fall_back_to_the_fit_and_so_do_their_rivals(tmp_path):
    taken = np.random.default_rng(0).integers(2, size=40 * 15)
    columns = {"episode": np.arange(600) // 15, "x": np.arange(600) % 15, "chance": 0.5}
    data = imported(tmp_path, action=taken, reward=taken, **columns)
    (tmp_path / "rule.py").write_text("def act(row):\n    return 1\n")
    rule, random, logged = compare_logs.compare([f"{tmp_path}/rule.py:act", "random"], data)
    assert [row["method"] for row in (rule, random)] == ["fitted_q"] * 2
    assert "propensities cannot correct" in rule["doubts"][-1] and rule["best"]
    assert {row["gamma"] for row in (rule, random, logged)} == {0.99}
    whole = (1 - 0.99**15) / 0.01
    assert rule["return_mean"] == pytest.approx(whole, rel=0.05)
    assert logged["return_mean"] == pytest.approx(whole * taken.mean(), rel=0.01)


def test_episodes_that_the_log_cuts_early_are_a_doubt(unfitted, tmp_path):
    lengths = np.tile([2, 2, 2, 1], 50)
    episode = np.arange(200).repeat(lengths)
    table = pd.DataFrame({"episode": episode, "x": 1, "action": episode % 2, "chance": 0.5})
    data = made_up.imported(table.assign(reward=1), tmp_path / "data", ends="cut")
    found = rollick.evaluate("random", data=data)
    assert found["return_mean"] == pytest.approx(1.75) and found["cut_episodes"] == 200
    assert found["doubts"] == ["25% of the episodes were cut early, and lack their later rewards."]


def test_compare_ranks_a_run_a_script_and_the_logging_policy(tmp_path):
    first, second = (
        made_up.imported(made_up.offers(np.random.default_rng(seed), 1500), tmp_path / str(seed))
        for seed in (0, 1)
    )
    train(tmp_path / "run", "cql", None, 300, data=first, lr=0.01, minibatch=128)
    (tmp_path / "rule.py").write_text("def act(row):\n    return {'action': 'none'}\n")
    names = tmp_path / "run", f"{tmp_path}/rule.py:act"
    run, rule, logged = json.loads(cli("compare", *names, "--data", second, "--json").stdout)
    assert run["best"] and logged["name"] == "logged" and rule["low"] < 0 < rule["high"]
    assert not any(row["doubts"] or row["within_noise"] for row in (run, rule, logged))
    assert run["return_mean"] == rollick.evaluate(names[0], data=second)["return_mean"]
    assert f"{names[0]} is better than logged." in compare_logs.as_text([run, rule, logged])
    assert "95% interval" in cli("eval", names[1], "--data", second).stdout


@pytest.mark.parametrize(
    ("answer", "message"), [({"action": "c", "y": 0.5}, "Give one of: a, b"), (["a", 9], "amounts")]
)
def test_a_script_s_action_that_the_table_lacks_is_refused(answer, message, tmp_path):
    table = pd.DataFrame({"x": [1.5, 2], "action": ["a", "b"], "y": [0.25, 0.75], "reward": 1})
    data = made_up.imported(table, tmp_path / "data", action="action,y", propensity=None)
    with pytest.raises(rollick.UsageError, match=f"not an action of the table.*{message}"):
        rollick.evaluate(lambda row: row[0] == row["x"] and answer, data=data)


@pytest.mark.parametrize("mask", ["info", "observation"])
def test_a_script_sees_logged_observations_as_the_environment_gave_them(mask, tmp_path):
    env = partial(Strict, "branches", mask, "nested")
    rollick.record("random", 2, tmp_path / "data", env=env)
    env_spec = fitting.spaces_of(str(tmp_path / "data"))
    spec, (demos,) = env_spec.spec_of(None), fitting.load(str(tmp_path / "data"), env_spec).values()
    given = as_given(spec, demos.obs, demos.mask)
    np.testing.assert_equal(spec.encode(given), demos.obs)
    real = env().reset(seed=0)[0]
    assert type(given[0]) is type(real) and set(given[0]) == set(real)


def test_a_script_answers_logged_boxes_as_it_did_when_it_played(tmp_path):
    data = str(tmp_path / "data")
    rollick.record(rules.by_id, 40, data, env=rules.Orders)
    env_spec = fitting.spaces_of(data)
    (demos,) = fitting.load(data, env_spec).values()
    given = as_given(env_spec.spec_of(None), demos.obs, None)
    answers = np.array(list(map(rules.by_id, given)))[demos.live]
    assert answers.tolist() == demos.discrete[demos.live, 0].tolist() and set(answers) == {0, 1, 2}


@pytest.mark.parametrize("combinations", [(), ((0, 0), (1, 2), (1, 1))])
def test_a_choice_s_probability_is_its_share_of_the_draws(combinations):
    branches, scores = Branches([2, 3], combinations), torch.tensor([[0.5, 0, 1, ILLEGAL, -1]])
    drawn = branches.argmax(scores.expand(20_000, -1), lambda x: -(-torch.rand_like(x).log()).log())
    for action in map(torch.tensor, product(range(2), range(3))):
        found = branches.probability(scores, action[None]).item()
        assert found == pytest.approx((drawn == action).all(1).float().mean().item(), abs=0.012)


def test_a_rule_that_saw_no_rare_reward_is_not_called_worse_for_it(unfitted, tmp_path):
    """Each of 30 offers is clicked once in a hundred times, so the true difference is 0."""
    rule, held = Script("rule", lambda row: "0"), 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        taken, clicks = rng.integers(30, size=1500), (rng.random(1500) < 0.01) * 1
        columns = {"x": 0.5, "action": taken, "chance": 1 / 30, "reward": clicks}
        data = made_up.imported(pd.DataFrame(columns), tmp_path / str(seed), categories="action")
        held += any(row["within_noise"] for row in estimates.compare({"rule": rule}, data, 0))
    assert held >= 18


def test_random_play_keeps_to_a_table_s_combinations(unfitted, tmp_path):
    """Only a with a, and b with b, were ever taken. They pay 1 and 3."""
    taken = np.tile(["a", "b"], 100)
    columns = {"x": 0.5, "action": taken, "y": taken, "chance": 0.5}
    table = pd.DataFrame(columns | {"reward": np.where(taken == "a", 1, 3)})
    data = made_up.imported(table, tmp_path / "data", action="action,y")
    found = rollick.evaluate("random", data=data)
    assert found["importance_sampling_mean"] == pytest.approx(2) and not found["doubts"]


@pytest.mark.cluster
def test_amounts_are_told_apart_however_wide_their_bounds(tmp_path):
    """The pump can give 30. The logs give up to 0.04, and are paid 25 for each unit."""

    class Pump(gymnasium.Env):
        observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(0, 30, (1,))

        def reset(self, *, seed=None, options=None):
            return np.zeros(1, np.float32), {}

    with rollick.DemoWriter(data := tmp_path / "data", Pump()) as writer:
        for dose in np.linspace(0, 0.04, 400):
            writer.add_episode([[0]], [[dose]], [25 * dose])
    found = rollick.evaluate(lambda obs: [0.01], data=data)
    assert found["return_mean"] == pytest.approx(0.25, abs=0.03) and not found["doubts"]
    assert found["agreement"] == pytest.approx(0.25, abs=0.01)
    assert "too few examples" in rollick.evaluate(lambda obs: [0.4], data=data)["doubts"][0]
